"""Labels for points of the map: what saving one would change, saving it, and taking that back."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from actstore.errors import UsageError
from actstore.options import checked
from actstore.pages.explorer.passages import Point
from actstore.pages.explorer.transcript import Transcript
from actstore.records import fingerprint
from actstore.store import BUILT_IN, Selection, as_sql, columns_of, syntax_tree, token_column

Label = str | int | float | bool | None
_KEYS = ("dataset", "sequence", "position")
_KINDS = [
    (pa.types.is_boolean, bool, "true or false"),
    (pa.types.is_integer, int, "whole numbers"),
    (pa.types.is_floating, float, "numbers"),
]


@dataclass(frozen=True)
class _Column:
    """A column that labels go into, whether or not the datasets have it yet."""

    whole: Selection
    name: str
    of_tokens: bool

    @classmethod
    def for_points(cls, whole: Selection, name: str, points: list[Point]) -> "_Column":
        if not points:
            raise UsageError("No point is selected. Select some on the map.")
        derived = [derived for dataset in whole.union.datasets for derived in dataset.columns.derived]
        if not name.isidentifier() or name.lower() in (*BUILT_IN, *derived, "dataset", "row"):
            raise UsageError(f"{name!r:.80} cannot name a label. Use a new name of letters, digits and underscores.")
        spelled = {known.lower(): known for known in whole.columns}.get(name.lower(), name)
        column = cls(whole, spelled, of_tokens=points[0][2] is not None)
        if column.exists and whole.union.is_token_column(spelled) != column.of_tokens:
            has, are = ("text", "tokens") if column.of_tokens else ("token", "texts")
            raise UsageError(f"{spelled} has a value for each {has}, and these points are {are}. Use another column.")
        return column

    @property
    def exists(self) -> bool:
        return self.name in self.whole.columns

    @property
    def unannotated(self) -> list[str]:
        """The datasets that lack it, or have it as it came with their texts."""
        return [one.name for one in self.whole.union.datasets if self.name not in map(token_column, one.annotated)]

    def typed(self, text: str | None) -> Label:
        """What was typed, as a value of the column's type. A new column holds text."""
        if text is None or not self.exists:
            return text
        stored = next(self.whole.pieces([self.name])).columns.column(self.name).type
        for is_of_kind, kind, words in _KINDS:
            if is_of_kind(stored):
                try:
                    return TypeAdapter[Label](kind).validate_python(text)
                except ValidationError:
                    raise UsageError(
                        f"{self.name} holds {words}, so it cannot take {text!r:.80}. Use another label or column."
                    ) from None
        return text

    def test(self, label: Label, comparison: str = "=") -> str:
        """A filter."""
        literal = "'" + label.replace("'", "''") + "'" if isinstance(label, str) else json.dumps(label)
        return f'"{self.name}" {comparison} {literal}'

    def values(self, where: str, sequences: list[int] | None = None) -> dict[Point, Label]:
        """Of the tokens or the texts that pass a filter, in all sequences or in those with these keys."""
        if not self.exists:
            return {}
        values: dict[Point, Label] = {}
        for piece in self.whole.select(where=where).pieces(["sequence", self.name]):
            rows = piece if self.of_tokens else piece.once_each()
            if sequences is not None:
                rows = rows.keep(np.isin(rows.sequence_numbers, sequences))
            table = rows.columns.table(["sequence", self.name]).to_pydict()
            positions = rows.positions.tolist() if self.of_tokens else [None] * len(rows)
            for sequence, position, value in zip(table["sequence"], positions, table[self.name], strict=True):
                values[piece.dataset.name, sequence, position] = value
        return values

    def values_at(self, points: list[Point]) -> dict[Point, Label]:
        sequences = {self.whole.union.sequence_key(dataset, sequence) for dataset, sequence, _ in points}
        known = self.values(f'"{self.name}" IS NOT NULL', list(sequences))
        return {point: known.get(point) for point in points}

    def holders(self, label: Label) -> list[Point]:
        return [] if label is None else list(self.values(self.test(label)))

    def table(self, labels: dict[Point, Label]) -> str:
        """As JSON Lines, for `annotate`."""
        keys = _KEYS if self.of_tokens else _KEYS[:2]
        rows = (dict(zip(keys, point, strict=False)) | {self.name: label} for point, label in labels.items())
        return "".join(f"{json.dumps(row, default=str)}\n" for row in rows)


def annotated_columns(whole: Selection) -> list[str]:
    """Those that `annotate` added or corrected."""
    return list(dict.fromkeys(token_column(field) for dataset in whole.union.datasets for field in dataset.annotated))


@checked
def label_effect(
    transcript: Transcript, *, dataset: str, points: Any, column: str, value: str | None = None
) -> dict[str, Any]:
    """What `label_points` would change. It writes nothing."""
    chosen = list(map(tuple, points))
    target = _Column.for_points(transcript.store[dataset], column, chosen)
    label = target.typed(value)
    replaced = sum(old not in (None, label) for old in target.values_at(chosen).values())
    if label is None and not replaced:
        raise UsageError(f"None of these points has a value in {target.name}, so there is nothing to take off.")
    return {"column": target.name, "replaced": replaced, "others": len(set(target.holders(label)) - set(chosen))}


@checked
def label_points(
    transcript: Transcript,
    *,
    dataset: str,
    points: Any,
    column: str,
    value: str | None = None,
    alone: bool = False,
    where: str | None = None,
) -> dict[str, Any]:
    """Give the points a label or, without a value, take theirs off. With `alone`, other rows lose that label.

    It also gives filters for the labelled rows and for the rest of a map that has the filter `where`.
    """
    chosen = list(map(tuple, points))
    target = _Column.for_points(transcript.store[dataset], column, chosen)
    label = target.typed(value)
    others = set(target.holders(label)) - set(chosen)
    labels: dict[Point, Label] = dict.fromkeys(sorted(others) if alone else ()) | dict.fromkeys(chosen, label)
    first_in = target.unannotated
    earlier = target.table(target.values_at([point for point in labels if point[0] not in first_in]))
    kept = _conditions_without(target, where)
    file = _annotate(transcript, dataset, target.name, target.table(labels), overwrite=target.exists)
    version = _version(transcript, dataset, target.name)
    return {
        "column": target.name,
        "holders": len(chosen) + (0 if alone else len(others)),
        "file": file,
        "undo": {
            "dataset": dataset,
            "column": target.name,
            "version": version,
            "table": earlier or None,
            "first_in": first_in or None,
        },
        "labelled": " AND ".join([*kept, target.test(label)]),
        "rest": " AND ".join([*([f"({where})"] if where else []), target.test(label, "IS DISTINCT FROM")]),
    }


def _conditions_without(column: _Column, where: str | None) -> list[str]:
    """The parts of a filter that a new label cannot change. The others may no longer hold for the labelled rows."""
    if where is None:
        return []
    known = [*column.whole.columns, "dataset"]
    if column.name not in columns_of(where, known):
        return [f"({where})"]
    tree = syntax_tree(where)
    parts = [as_sql([node]) for node in tree["children"]] if tree["type"] == "CONJUNCTION_AND" else []
    return [part for part in parts if column.name not in columns_of(part, known)]


def _annotate(transcript: Transcript, dataset: str, column: str, table: str, overwrite: bool) -> dict[str, str]:
    """It gives the file that the shown command names."""
    name = f"{column}.jsonl"
    on = ",".join(key for key in json.loads(table.partition("\n")[0]) if key != column)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, name)
        file.write_text(table, encoding="utf-8")
        transcript.run("annotate", {"table": name}, name=dataset, table=str(file), on=on, overwrite=overwrite)
    return {"name": name, "content": table}


def _version(transcript: Transcript, dataset: str, column: str) -> str:
    """It changes with the column's values."""
    datasets = transcript.store[dataset].union.datasets
    return fingerprint([[d for field, d in one.labels.items() if token_column(field) == column] for one in datasets])


@checked
def undo_label(
    transcript: Transcript, *, dataset: str, column: str, version: str, table: str | None = None, first_in: Any = None
) -> dict[str, Any]:
    """In the datasets `first_in`, the label was the column's first annotation. `table` has the others' values."""
    if version != _version(transcript, dataset, column):
        raise UsageError(f"{column} has changed again since, so nothing was undone. Label the points anew instead.")
    answer = {"file": _annotate(transcript, dataset, column, table, overwrite=True)} if table else {}
    if first_in:
        drop_column(transcript, dataset="+".join(first_in), column=column)
    return answer


@checked
def drop_column(transcript: Transcript, *, dataset: str, column: str) -> dict[str, Any]:
    transcript.run("annotate", name=dataset, drop=[column])
    return {}
