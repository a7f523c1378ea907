"""Texts that are in no store, prepared and run as a vector's own texts were."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from actstore.errors import UsageError, flag, message_of
from actstore.store import Keep, Selection, open_store
from actstore.vectors import Vector, preparation_of

_SHAPING = ("template", "no_bos", "strip", "max_tokens", "chat", "system", "chat_template", "where")


@contextmanager
def temporary_dataset(
    inputs: Any, vector: Vector, hooks: list[str], view: dict[str, Any], running: dict[str, Any], *, has_columns: bool
) -> Iterator[tuple[Selection, list[str]]]:
    """A selection with one row for each text, in a temporary store, and notes on how the texts were prepared."""
    from actstore.extract import extract_activations

    if running["address"] is not None:
        raise UsageError(f"New texts are scored on this machine. Leave out {flag('address')}, or extract them first.")
    keep, options = view["pool"] or "mean", _options(preparation_of(vector), has_columns)
    flags = " ".join(_as_flag(name, value) for name, value in options.items())
    notes = [f"The texts were prepared as the vector's were, with {flags}."] if flags else []
    with tempfile.TemporaryDirectory() as folder:
        if "chat_template" in options:
            (file := Path(folder, "template.jinja")).write_text(options["chat_template"], "utf-8")
            options["chat_template"] = file
        store, keep_first = Path(folder, "store"), keep == "mean" and view["keep_first"]
        try:
            summary = extract_activations(
                store,
                inputs,
                name="new",
                hooks=hooks,
                keep=cast(Keep, keep),
                keep_first=keep_first,
                dtype="float32",
                **options,
                **running,
            )
        except UsageError as error:
            if options.keys() <= set(_SHAPING) - {"where"}:
                raise
            raise UsageError(
                f"{message_of(error)} (New texts are prepared as the vector's were, with {flags}. Give "
                f"{flag('inputs')} a file like the vector's, or extract the texts yourself and score that dataset.)"
            ) from None
        notes += summary.notes if has_columns else summary.details["counted"]
        yield open_store(store)["new"].select(**view), notes


def _options(settings: Mapping[str, Any], has_columns: bool) -> dict[str, Any]:
    """Those of `extract`. The columns are named too where a text alone would not be what the vector saw."""
    names = list(_SHAPING)
    if has_columns and (settings.get("chat") or settings.get("where")):
        names += ["text_column", "reply_column", *(["token_labels"] if settings.get("where") else [])]
    return {name: value for name in names if (value := settings.get(name)) is not None and value is not False}


def _as_flag(name: str, value: object) -> str:
    return flag(name, "FILE" if name == "chat_template" else value[:200] if isinstance(value, str) else value)
