"""Datasets of one store that are read as one, as in `week1+week2`. A single dataset is a union of one."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from actstore.errors import UsageError, flag
from actstore.hooks import HookMenu, canonical, describe_hooks
from actstore.records import fingerprint
from actstore.stats import Integers
from actstore.storage import Storage
from actstore.store.format import index
from actstore.store.format.arrays import HookArray
from actstore.store.format.column_types import TypedColumn, common_type, described
from actstore.store.format.columns import BUILT_IN, OF_CHATS
from actstore.store.format.dataset import Dataset
from actstore.store.format.layout import DatasetRecord
from actstore.store.read.members import Member
from actstore.store.read.pieces import Piece


@dataclass(frozen=True)
class Union:
    members: tuple[Member, ...]
    clashes: Mapping[str, str] = field(default_factory=dict)  # for each column whose types cannot be joined, why not

    @classmethod
    def of(cls, datasets: Sequence[Dataset]) -> Union:
        if len(datasets) == 1:
            return cls((Member(datasets[0]),))
        for number, other in enumerate(datasets[1:], 1):
            _require_alike(datasets[:number], other)
        own_types = list(datasets[0].storage.map(_types_of, datasets))
        types, clashes = _common_types(datasets, own_types)
        members = []
        firsts = np.zeros(4, np.int64)
        for dataset, own in zip(datasets, own_types, strict=True):
            changed = {name: kind for name, kind in types.items() if own.get(name) != kind}
            part, row, sequence, document = firsts.tolist()
            members.append(Member(dataset, part, row, sequence, document, changed))
            firsts += dataset.record.parts, dataset.record.rows, dataset.record.sequences, _documents(dataset)
        union = cls(tuple(members), clashes)
        if not union.hooks and all(dataset.hooks for dataset in datasets):
            each = "; ".join(f"{dataset.name} has {describe_hooks(dataset.hooks)}" for dataset in datasets)
            raise UsageError(
                f"The datasets of {union.name} share no hook: {each}. Add one with extract {flag('hooks')}."
            )
        return union

    def apart(self) -> list[Union]:
        """Each dataset by itself, but with the columns that it has here."""
        return [Union((Member(member.dataset, types=member.types),), self.clashes) for member in self.members]

    @property
    def datasets(self) -> list[Dataset]:
        return [member.dataset for member in self.members]

    @property
    def has_several(self) -> bool:
        return len(self.members) > 1

    @property
    def is_complete(self) -> bool:
        return all(dataset.complete for dataset in self.datasets)

    @property
    def storage(self) -> Storage:
        return self.first.storage

    @property
    def first(self) -> Dataset:
        return self.datasets[0]

    @property
    def name(self) -> str:
        return "+".join(dataset.name for dataset in self.datasets)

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
        told_apart = ["dataset"] if self.has_several else []
        names = [*told_apart, *BUILT_IN, *(name for kind in kinds for name in kind), *self.members[0].types]
        return list(dict.fromkeys(names))

    @property
    def own_columns(self) -> list[str]:
        """The user's columns of sequences, whether they came with the texts or were annotated."""
        return list(dict.fromkeys(name for dataset in self.datasets for name in dataset.columns.of_sequences))

    @property
    def token_columns(self) -> list[str]:
        """The stored columns of tokens: their labels, and a conversation's `role` and `turn`."""
        return list(dict.fromkeys(name for dataset in self.datasets for name in dataset.columns.of_tokens))

    def is_token_column(self, name: str) -> bool:
        return any(dataset.columns.is_of_tokens(name) for dataset in self.datasets)

    def sequence_key(self, dataset: str | None, sequence: int) -> int:
        """A sequence's number in the union, from the columns of a row. A lone dataset need not be named."""
        return sequence + next((member.first_sequence for member in self.members if member.dataset.name == dataset), 0)

    def only_sequences(self, keys: Iterable[int]) -> str:
        """A filter for the sequences that have these numbers in the union."""
        wanted = np.unique(np.fromiter(keys, np.int64))
        tests = []
        for member in self.members:
            own = wanted - member.first_sequence
            own = own[(own >= 0) & (own < member.dataset.record.sequences)]
            if len(own):
                tests.append(f"dataset = '{member.dataset.name}' AND sequence IN ({', '.join(map(str, own))})")
        return " OR ".join(tests) or "false"

    def require_rows(self) -> None:
        """Refuse a dataset that holds statistics alone."""
        for dataset in self.datasets:
            if not dataset.record.has_rows:
                raise UsageError(
                    f"{dataset.name!r} was extracted with {flag('keep', 'stats')}, and this needs rows. It can give "
                    "the cosine bias, spectra and mean vectors of all its tokens; for more, extract with "
                    f"{flag('keep', 'all')}."
                )

    def require_visible(self) -> None:
        """On a worker: see that it finds the rows where the driver did."""
        for dataset in self.datasets:
            dataset.require_visible()

    def arrays(self, hook: str) -> dict[str, HookArray]:
        """The stored values of a hook, by dataset."""
        self.require_rows()
        return {dataset.name: dataset.array(hook) for dataset in self.datasets}

    def counts(self, without_first: bool = False, pooled: bool = False) -> Integers:
        """The rows in each part's piece, from the index."""
        return np.concatenate([index.row_counts(dataset, without_first, pooled) for dataset in self.datasets])

    def pieces(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[Piece]:
        """Every stored row of the sequences that start in each of these parts. Without columns, no table is read."""
        if clashing := [name for name in columns if name in self.clashes]:
            raise UsageError(self.clashes[clashing[0]])
        firsts = [member.first_part for member in self.members]
        for number, some in itertools.groupby(parts, lambda part: bisect.bisect_right(firsts, part) - 1):
            member = self.members[number]
            own = [part - member.first_part for part in some]
            yield from _with_tables(member, own, columns) if columns else _without_tables(member, own)

    def menu(self, hooks: Sequence[str]) -> HookMenu:
        """The hooks to pick from: all, or those that an earlier selection left."""
        breaks = self.first.model.breaks
        if list(hooks) != self.hooks:
            return HookMenu(f"This selection of {self.name!r}", hooks, self.first.layers, breaks=breaks)
        verb = "import" if self.first.record.is_imported else "extract"
        advice = f"Add it by running {verb} again with {{flag}}."
        return HookMenu(repr(self.name), hooks, self.first.layers, advice, breaks=breaks)


def _with_tables(member: Member, parts: Sequence[int], columns: Sequence[str]) -> Iterator[Piece]:
    dataset = member.dataset
    for part, table in zip(parts, dataset.tables(parts, dataset.columns.fields(columns)), strict=True):
        yield Piece.whole(member, member.first_part + part, table)


def _without_tables(member: Member, parts: Sequence[int]) -> Iterator[Piece]:
    starts = index.row_starts(member.dataset)
    return (Piece(member, member.first_part + part, np.arange(starts[part], starts[part + 1])) for part in parts)


def _require_alike(earlier: Sequence[Dataset], other: Dataset) -> None:
    """A store holds one model, so what can differ is the kind of row and, for imported arrays, the width."""
    for dataset in earlier:
        both = f"{dataset.name!r} and {other.name!r} cannot be joined"
        if dataset.name == other.name:
            raise UsageError(f"The union names {other.name!r} twice, so its rows would count twice. Name it once.")
        if _rows_are(dataset.record) != _rows_are(other.record):
            raise UsageError(
                f"{both}: the rows of the first are {_rows_are(dataset.record)}, and those of the second are "
                f"{_rows_are(other.record)}. Extract both with the same {flag('keep')}, or name them as two datasets."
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
    turns = set(OF_CHATS) & set(dataset.record.token_columns) if dataset.record.settings.get("chat") else set()
    return {*dataset.columns.derived, *(turns & set(dataset.columns.of_tokens))}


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
    empty = Piece(Member(dataset), 0, np.zeros(0, np.int64), sequences[:0])
    return {field.name: field.type for field in empty.columns.table(names).schema}


def _common_types(
    datasets: Sequence[Dataset], own: Sequence[Mapping[str, pa.DataType]]
) -> tuple[dict[str, pa.DataType], dict[str, str]]:
    """Each column's type in the union, and for those that can have none, the message for whoever reads them."""
    types: dict[str, pa.DataType] = {}
    clashes: dict[str, str] = {}
    for name in dict.fromkeys(name for its in own for name in its):
        holders = [(dataset, its[name]) for dataset, its in zip(datasets, own, strict=True) if name in its]
        columns = {dataset.name: TypedColumn.stored(dataset, name, kind) for dataset, kind in holders}
        if (kind := common_type(list(columns.values()))) is not None:
            types[name] = kind
            continue
        each = "; ".join(f"{holder} has {described(one)}" for holder, one in columns.items() if not one.is_empty)
        clashes[name] = (
            f"The datasets cannot be joined in the column {name!r}: {each}. Give it one type with `actstore annotate`, "
            f"{flag('overwrite', True)} and a value for every row, or name them as separate datasets."
        )
    return types, clashes
