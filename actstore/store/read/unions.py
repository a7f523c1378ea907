"""Datasets of one store that are read as one, as in `week1+week2`. A single dataset is a union of one."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from actstore.errors import UsageError
from actstore.hooks import HookMenu, canonical, describe_hooks
from actstore.store.format.columns import BUILT_IN
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import DatasetRecord, fingerprint
from actstore.store.read.pieces import ALONE, Membership, Piece


@dataclass(frozen=True)
class Union:
    datasets: tuple[Dataset, ...]
    memberships: tuple[Membership, ...] = (ALONE,)

    @classmethod
    def of(cls, datasets: Sequence[Dataset]) -> Union:
        if len(datasets) == 1:
            return cls(tuple(datasets))
        for index, other in enumerate(datasets[1:], 1):
            _require_alike(datasets[:index], other)
        own = list(datasets[0].storage.map(_types_of, datasets))
        types, memberships, before = _common_types(own), [], (0, 0, 0)
        for dataset, its in zip(datasets, own, strict=True):
            memberships.append(Membership(*before, {name: t for name, t in types.items() if its.get(name) != t}))
            record = dataset.record
            before = before[0] + record.parts, before[1] + record.sequences, before[2] + _documents(dataset)
        union = cls(tuple(datasets), tuple(memberships))
        if not union.hooks and all(dataset.hooks for dataset in datasets):
            each = "; ".join(f"{dataset.name} has {describe_hooks(dataset.hooks)}" for dataset in datasets)
            raise UsageError(f"The datasets of {union.name} share no hook: {each}. Add one with extract --hooks.")
        return union

    def apart(self) -> list[Union]:
        """Each dataset by itself, but with the columns that it has here."""
        pairs = zip(self.datasets, self.memberships, strict=True)
        return [Union((dataset,), (Membership(types=membership.types),)) for dataset, membership in pairs]

    @property
    def first(self) -> Dataset:
        return self.datasets[0]

    @property
    def name(self) -> str:
        return "+".join(dataset.name for dataset in self.datasets)

    @property
    def parts(self) -> int:
        return self.memberships[-1].parts + self.datasets[-1].record.parts

    @functools.cached_property
    def record(self) -> DatasetRecord:
        """The first dataset's, with the counts of all. It does not say where anything is stored."""
        records = [dataset.record for dataset in self.datasets]
        if len(records) == 1:
            return records[0]
        counts = ("documents", "sequences", "tokens", "rows")
        changes = {
            "name": self.name,
            "fingerprint": fingerprint([record.fingerprint for record in records]),
            "keep": records[0].keep if all(record.has_rows for record in records) else "stats",
            "columns": list(dict.fromkeys(name for record in records for name in record.columns)),
            **{name: sum(getattr(record, name) for record in records) for name in counts},
        }
        return records[0].model_copy(update=changes)

    @functools.cached_property
    def hooks(self) -> list[str]:
        """Those that all the datasets have, by the first's names for them."""
        others = [set(map(canonical, dataset.hooks)) for dataset in self.datasets[1:]]
        return [hook for hook in self.first.hooks if all(canonical(hook) in offered for offered in others)]

    @functools.cached_property
    def columns(self) -> list[str]:
        own = [dataset.columns for dataset in self.datasets]
        kinds = [*(c.of_sequences for c in own), *(c.of_tokens for c in own), *(c.derived for c in own)]
        told_apart = ["dataset"] if len(self.datasets) > 1 else []
        names = [*told_apart, *BUILT_IN, *(name for kind in kinds for name in kind), *self.memberships[0].types]
        return list(dict.fromkeys(names))

    def menu(self, hooks: Sequence[str]) -> HookMenu:
        """The hooks to pick from: all, or those that an earlier selection left."""
        if list(hooks) != self.hooks:
            return HookMenu(f"This selection of {self.name!r}", hooks, self.first.layers)
        verb = "import" if self.first.record.is_imported else "extract"
        return HookMenu(repr(self.name), hooks, self.first.layers, f"Add it by running {verb} again with {{flag}}.")


def _require_alike(earlier: Sequence[Dataset], other: Dataset) -> None:
    """A store holds one model, so what can differ is the kind of row and, for imported arrays, the width."""
    for dataset in earlier:
        both = f"{dataset.name!r} and {other.name!r} cannot be joined"
        if dataset.name == other.name:
            raise UsageError(f"The union names {other.name!r} twice, so its rows would count twice. Name it once.")
        if _rows_are(dataset.record) != _rows_are(other.record):
            raise UsageError(
                f"{both}: the rows of the first are {_rows_are(dataset.record)}, and those of the second are "
                f"{_rows_are(other.record)}. Extract both with the same --keep, or name them as two datasets."
            )
        offered = set(map(canonical, other.hooks))
        for hook in dataset.hooks:
            if canonical(hook) in offered and dataset.width(hook) != other.width(hook):
                raise UsageError(
                    f"{both}: {hook} is {dataset.width(hook)} wide in the first and {other.width(hook)} in the second. "
                    "Check that both come from the same model."
                )
        for one, two in ((dataset, other), (other, dataset)):
            if clashing := (_built_in(one) - _built_in(two)) & set(two.columns.names):
                raise UsageError(
                    f"{both}: {min(clashing)!r} is a built-in column in {one.name!r}, and your own in {two.name!r}. "
                    "Extract that dataset with the column renamed, or name them as two datasets."
                )
        spellings = {name.lower(): name for name in dataset.columns.names}
        for name in other.columns.names:
            if spellings.get(name.lower(), name) != name:
                raise UsageError(
                    f"{both}: filters ignore case, so they cannot tell the columns {spellings[name.lower()]!r} and "
                    f"{name!r} apart. Extract them with one spelling, or name them as two datasets."
                )


def _built_in(dataset: Dataset) -> set[str]:
    """Those of its built-in columns that a user's column of the same name would have hidden."""
    turns = {"role", "turn"} & set(dataset.columns.of_tokens) if dataset.record.settings.get("chat") else set()
    return {*dataset.columns.derived, *turns}


def _rows_are(record: DatasetRecord) -> str:
    if record.pooling == "mean":
        return f"means {'with' if record.mean_has_first else 'without'} position 0"
    return {None: "tokens", "last": "last tokens"}.get(record.pooling, "imported with one row for each sequence")


def _documents(dataset: Dataset) -> int:
    """More than the number of its last document."""
    return max(dataset.record.documents, dataset.record.sequences)


def _types_of(dataset: Dataset) -> dict[str, pa.DataType]:
    names = [name for name in dataset.columns.names if name not in BUILT_IN]
    sequences = dataset.sequences(0, dataset.columns.fields(names))
    return {field.name: field.type for field in Piece.of(dataset, 0, sequences[:0]).table(names).schema}


def _common_types(own: Sequence[Mapping[str, pa.DataType]]) -> dict[str, pa.DataType]:
    names = dict.fromkeys(name for its in own for name in its)
    return {name: common_type([its[name] for its in own if name in its]) for name in names}


def common_type(types: Sequence[pa.DataType]) -> pa.DataType:
    """A type that holds the values of all of these: the wider of two kinds of number, or else text."""
    try:
        return pa.unify_schemas([pa.schema({"": kind}) for kind in types], promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()
