"""The explorer's views for making: a label from points, a vector from a label, and what that vector does."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from actstore.errors import StorageError, UsageError, message_of
from actstore.options import checked
from actstore.pages.explorer.transcript import Transcript
from actstore.printing import visible_token


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise StorageError(
            "This could not be saved, perhaps because the store is read-only. To work in a store of your own, use "
            f"`actstore copy`. {message_of(error)}"
        ) from None


@checked
def label_points(
    transcript: Transcript,
    *,
    points: Any,
    column: str,
    value: Annotated[str, Field(min_length=1)],
    overwrite: bool = False,
) -> dict[str, Any]:
    """Gives the tables that it annotated with, and the filters for the labelled rows and for the rest."""
    if not column.isidentifier() or column.lower() in ("sequence", "position"):
        raise UsageError(f"{column!r:.80} cannot name a label. Use a new name of letters, digits and underscores.")
    tables: dict[str, list[dict[str, Any]]] = {}
    for dataset, sequence, position in points:
        key = {"sequence": sequence} if position is None else {"sequence": sequence, "position": position}
        tables.setdefault(dataset, []).append(key | {column: value})
    for dataset in tables:  # before any is written, so that a union is labelled whole or not at all
        if not overwrite and column.lower() in map(str.lower, transcript.store[dataset].columns):
            raise UsageError(
                f"{dataset} already has a column {column!r}. Choose another name, or tick "
                "“Write into an existing column”."
            )
    files = {}
    with tempfile.TemporaryDirectory() as folder, _writing():
        for dataset, rows in tables.items():
            file = Path(folder, f"{dataset}-{column}.jsonl")
            files[file.name] = "".join(f"{json.dumps(row)}\n" for row in rows)
            file.write_text(files[file.name], encoding="utf-8")
            on = ",".join(name for name in rows[0] if name != column)
            transcript.run("annotate", {"table": file.name}, name=dataset, table=str(file), on=on, overwrite=overwrite)
    quoted = "'" + value.replace("'", "''") + "'"
    return {"files": files, "labelled": f'"{column}" = {quoted}', "rest": f'"{column}" IS DISTINCT FROM {quoted}'}


@checked
def make_vector(
    transcript: Transcript,
    *,
    name: str,
    dataset: str,
    where: str | None = None,
    baseline: str | None = None,
    baseline_where: str | None = None,
    pool: Any = None,
    method: Any = "mean",
    overwrite: bool = False,
) -> dict[str, Any]:
    feature, others = _filtered(dataset, where), baseline and _filtered(baseline, baseline_where)
    with _writing():
        transcript.run(
            "vector make", name=name, dataset=feature, baseline=others, pool=pool, method=method, overwrite=overwrite
        )
    return {}


def _filtered(dataset: str, where: str | None) -> str:
    return dataset if where is None else f"{dataset}[{where}]"


@checked
def nearest_tokens(transcript: Transcript, *, vector: str, hook: str, cosine: bool = False) -> dict[str, Any]:
    ends = {}
    for end, lowest in (("highest", False), ("lowest", True)):
        result = transcript.run("vector tokens", vector=vector, hooks=hook, top=30, cosine=cosine, lowest=lowest)
        (tokens,) = result.details["tokens"].values()
        ends[end] = list(zip(map(visible_token, tokens), result.table["score"].tolist(), strict=True))
    return ends


def steer(transcript: Transcript, *, vector: str, prompt: str, hook: str, **options: Any) -> dict[str, Any]:
    """`options` are those of the command, except the ones that name files or another model."""
    allowed = ("coefficient", "mode", "relative", "max_new_tokens", "samples", "seed")
    chosen = {name: options.get(name) for name in allowed}
    return {"pairs": transcript.run("steer", vector=vector, prompts=[prompt], hooks=hook, **chosen).records()}
