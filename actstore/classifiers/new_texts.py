"""Texts that are in no store, prepared and run as a vector's own texts were."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from actstore.classifiers.token_filters import MIXED, all_of, columns_in
from actstore.errors import UsageError, flag, message_of
from actstore.hooks import stored_hook
from actstore.inputs import USUAL_NAMES, Corpus
from actstore.store import Selection, open_store
from actstore.vectors import Vector, preparation_of

_SHAPING = ("template", "no_bos", "bos", "strip", "max_tokens", "chat", "system", "chat_template", "chat_option")
_COLUMNS = ("text_column", "reply_column", "system_column", "token_labels")
_NUMBERED_LATER = {"sequence", "dataset"}  # columns that texts have only once they are stored


@contextmanager
def temporary_dataset(
    inputs: Any, vector: Vector, tokens: str | None, selecting: Mapping[str, Any], running: Mapping[str, Any]
) -> Iterator[tuple[Selection, list[str]]]:
    """A selection of the texts in a temporary store, and notes on how they were read and prepared.

    Args:
        tokens: The token filter of the thresholds. Default: the one that the vector's texts were extracted with.
        selecting: The options of `select`, with the hooks and the pooling.
        running: The options of `extract` that say where the model runs.
    """
    from actstore.extract import extract_activations

    if running["address"] is not None:
        raise UsageError(f"New texts are scored on this machine. Leave out {flag('address')}, or extract them first.")
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs  # its first text is read twice
    settings = preparation_of(vector)
    if tokens in (None, MIXED):
        tokens = settings.get("where")
    options = _preparation(settings, inputs, bool(tokens))
    shown = {**options, "where": tokens} if tokens else options
    flags = " ".join(_as_flag(name, value) for name, value in shown.items())
    keeping, selecting = _division(tokens, selecting)
    with tempfile.TemporaryDirectory() as folder:
        if "chat_template" in options:
            template = Path(folder, "template.jinja")
            template.write_text(options["chat_template"], "utf-8")
            options["chat_template"] = template
        store = Path(folder, "store")
        try:
            summary = extract_activations(store, inputs, name="new", dtype="float32", **keeping, **options, **running)
        except UsageError as error:
            if shown.keys() <= set(_SHAPING):
                raise
            raise UsageError(
                f"{message_of(error)} (New texts are prepared as the vector's were, with {flags}. Give "
                f"{flag('inputs')} a file like the vector's, or of whole conversations, or extract the texts yourself "
                "and score that dataset.)"
            ) from None
        prepared = [f"The texts were prepared as the vector's were, with {flags}."] if flags else []
        notes = [*prepared, *(summary.details["counted"] if isinstance(inputs, pa.Array) else summary.notes)]
        yield open_store(store)["new"].select(**selecting, name="new"), notes


def _preparation(settings: Mapping[str, Any], inputs: Any, picks_tokens: bool) -> dict[str, Any]:
    """Options of `extract`. Columns are named where a text alone is not what the vector saw, if the input has them."""

    def given(*names: str) -> dict[str, Any]:
        return {name: settings[name] for name in names if settings.get(name) not in (None, False)}

    shaping = given(*_SHAPING)
    columns = given(*_COLUMNS) if settings.get("chat") or picks_tokens else {}
    if not picks_tokens:
        columns.pop("token_labels", None)
    if columns and _kind_of(inputs, columns) is None:
        columns = {}
    if _kind_of(inputs, columns) != "conversations":
        return shaping | columns
    if not settings.get("chat"):  # the vector knows plain texts, so those win over the conversations beside them
        names = filter(None, [settings.get("text_column"), *sorted(USUAL_NAMES)])
        plain = next((name for name in names if _kind_of(inputs, {"text_column": name}) == "texts"), None)
        return shaping | columns | ({} if plain is None else {"text_column": plain})
    shaping.pop("template", None)  # it made the user's turn out of a text
    return shaping | columns


def _kind_of(inputs: Any, columns: Mapping[str, Any]) -> str | None:
    """What the input holds when it is read by these columns. None if it cannot be read so."""
    try:
        with Corpus(inputs, limit=1, takes_chats=lambda: True, **columns) as corpus:
            corpus.read_batch()
            return corpus.kind
    except UsageError:
        return None


def _division(tokens: str | None, selecting: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of `extract` and of `select`. Where `extract` can filter and pool, no token's row is stored."""
    where = all_of([tokens, selecting["where"]]) or None
    stored = list(dict.fromkeys(map(stored_hook, selecting["hooks"])))
    pool = selecting["pool"]
    needs_tokens = pool == "max" or selecting["per"] not in (None, "document") or selecting["keep_massive"]
    needs_tokens = needs_tokens or (pool == "mean" and selecting["through"] is not None)
    if needs_tokens or (where and columns_in(where) & _NUMBERED_LATER):
        return {"hooks": stored, "keep": "all"}, {**selecting, "where": where}
    keeping = {"keep": pool, "keep_first": pool == "mean" and selecting["keep_first"], "where": where}
    return {"hooks": stored, **keeping}, {**selecting, "where": None}


def _as_flag(name: str, value: object) -> str:
    return flag(name, "FILE" if name == "chat_template" else value[:200] if isinstance(value, str) else value)
