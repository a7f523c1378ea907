"""The rows that a view picks from a union, a piece at a time. Parts are numbered through all its datasets."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from actstore.errors import UsageError, message_of
from actstore.stats import Integers
from actstore.store.members import Member
from actstore.store.read.pieces import Piece
from actstore.store.read.steps import Pool as Pool
from actstore.store.read.steps import View as View
from actstore.store.read.unions import Union


@dataclass(frozen=True)
class RowSet:
    union: Union
    view: View = dataclasses.field(default_factory=View)

    def __post_init__(self) -> None:
        for member in self.members:
            member.check()

    @functools.cached_property
    def members(self) -> list[Member]:
        filters = {predicate: self._columns_of(predicate) for predicate in self.view.filters}
        pairs = zip(self.union.datasets, self.union.memberships, strict=True)
        return [Member(dataset, membership, self.view, filters) for dataset, membership in pairs]

    def _columns_of(self, predicate: str) -> list[str]:
        from actstore.store.read.filters import columns_of  # DuckDB is slow to import

        try:
            return columns_of(predicate, list(dict.fromkeys([*self.union.columns, "dataset"])))
        except UsageError as error:
            raise UsageError(f"{self.union.name}: {message_of(error)}") from None

    def require_rows(self) -> None:
        for member in self.members:
            member.require_rows()

    @property
    def per_token(self) -> bool:
        return self.union.record.per_token and self.view.pool is None

    @property
    def is_averaged(self) -> bool:
        """Whether a row is a mean of stored rows."""
        return self.union.record.per_token and self.view.pool == "mean"

    @functools.cached_property
    def _starts(self) -> Integers:
        """Where each piece starts among the rows before sampling, and then their number."""
        return np.cumsum(np.concatenate([[0], *(member.counts() for member in self.members)]), dtype=np.int64)

    @property
    def _is_everything(self) -> bool:
        """Whether, before sampling, these are just the stored rows, so that not even the index need be read."""
        return not (self.view.filters or self.view.drops_first or self.view.pool)

    @property
    def _unsampled(self) -> int:
        return self.union.record.rows if self._is_everything else int(self._starts[-1])

    @functools.cached_property
    def _sampled(self) -> Integers | None:
        if self.view.sample is None or self.view.sample >= self._unsampled:
            return None
        random = np.random.default_rng(self.view.seed)
        return np.sort(random.choice(self._unsampled, self.view.sample, replace=False, shuffle=False))

    @property
    def is_sampled(self) -> bool:
        return self._sampled is not None

    def __len__(self) -> int:
        return self._unsampled if self._sampled is None else len(self._sampled)

    def counts(self) -> Integers:
        """The rows in each piece."""
        return np.diff(self._starts if self._sampled is None else np.searchsorted(self._sampled, self._starts))

    def parts(self) -> list[int]:
        """The parts whose pieces may hold rows. It reads no table unless it must, or already has."""
        if self._sampled is not None or "_starts" in self.__dict__:
            return [int(part) for part in np.flatnonzero(self.counts())]
        return [int(part) for part in np.flatnonzero(np.concatenate([member.may_pass for member in self.members]))]

    def located(self, columns: Sequence[str], parts: Sequence[int]) -> Iterator[Piece]:
        """The piece of each of these parts, empty or not, able to give the named columns."""
        firsts = [membership.parts for membership in self.union.memberships]
        for number, some in itertools.groupby(parts, lambda part: bisect.bisect_right(firsts, part) - 1):
            member, own = self.members[number], [part - firsts[number] for part in some]
            for part, table in zip(own, member.tables(own, columns), strict=True):
                yield member.piece(part, table, self._picks(part + firsts[number]))

    def _picks(self, part: int) -> Integers | None:
        if self._sampled is None:
            return None
        first, last = np.searchsorted(self._sampled, self._starts[part : part + 2])
        return np.asarray(self._sampled[first:last] - self._starts[part])

    def pieces(self, columns: Sequence[str] = (), parts: Sequence[int] | None = None) -> Iterator[Piece]:
        """The pieces that hold rows, in order."""
        self.require_rows()
        return filter(len, self.located(columns, self.parts() if parts is None else parts))

    def stored_sample(self) -> Integers | None:
        """The stored rows themselves, if they are known without a table: those of a sample of one whole dataset."""
        is_plain = self._is_everything and not self.view.center_rows and len(self.members) == 1
        return self._sampled if is_plain else None
