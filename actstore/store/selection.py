"""A selection: some hooks of a union of datasets, and the steps that pick and change its rows."""

from __future__ import annotations

import dataclasses
import functools
import html
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from actstore.errors import UsageError, flag, listing, suggestion
from actstore.hooks import describe_hooks, head_of, stored_hook
from actstore.notes import note
from actstore.readouts import Readout
from actstore.records import ModelRecord
from actstore.results import Result
from actstore.stats import Floats
from actstore.store import reading
from actstore.store.format.columns import DOCUMENT_KEY, SEQUENCE_KEY, how_to_get
from actstore.store.format.layout import DatasetRecord
from actstore.store.format.summaries import massive_count
from actstore.store.read import steps
from actstore.store.read.frames import to_frame
from actstore.store.read.left_out import DropFirst, DropMassive, keeps_massive, note_left_out, subtrahend_of
from actstore.store.read.pieces import Piece
from actstore.store.read.pooling import Pooling
from actstore.store.read.stream import Stream
from actstore.store.read.through import Through
from actstore.store.read.views import view_of
from actstore.vectors import Origin, View

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Selection(Stream):
    """Rows and hooks of one dataset, or of a union of datasets. Nothing is read until it is asked for.

    Get one from a store, as `store["stories"]`, and narrow it with `select`.

    Attributes:
        name: What the `dataset` column of a result calls it.
        hooks: The full names of its hooks.
    """

    name: str
    hooks: tuple[str, ...]

    select = steps.select
    to_numpy = reading.to_numpy
    to_torch = reading.to_torch
    to_dask = reading.to_dask
    to_xarray = reading.to_xarray
    save = reading.save
    batches = reading.batches

    @property
    def columns(self) -> list[str]:
        """The columns of `rows`."""
        return list(self.union.columns)

    @functools.cached_property
    def rows(self) -> pd.DataFrame:
        """A DataFrame that describes each row of the values, in order. For tokens, `text` is categorical."""
        return self.frame(self.columns)

    def __repr__(self) -> str:
        shown = (step.options() for step in self.steps if not isinstance(step, steps.Filter | DropFirst | DropMassive))
        facts = [f"{name}={value!r}" for options in shown for name, value in options.items() if value]
        if self.per_token and self.record.has_position_zero and not (self.view.keep_first or self.view.drop_first):
            facts.append("position 0 is in arrays and rows, but not in analyses and batches")
        return f"<Selection {'; '.join([self.name, describe_hooks(self.hooks), *facts])}>"

    def _repr_html_(self) -> str:
        heading = f"<p><code>{html.escape(repr(self))}</code></p>"
        if not self.record.has_rows:
            return heading
        piece = next(self.pieces(self.columns), None)
        if piece is None:
            return f"{heading}<p>No rows.</p>"
        first = piece.take(slice(5)).columns.table(self.columns).to_pandas()
        return heading + Result(first, notes=["The first rows."])._repr_html_()

    # What follows is for the rest of the package. It is not in the manual, and may change between releases.

    @property
    def model(self) -> ModelRecord:
        return self.union.first.model

    @property
    def record(self) -> DatasetRecord:
        """How the stored rows were made, and how many there are before any filter. A union has its first's settings."""
        return self.union.record

    @functools.cached_property
    def view(self) -> View:
        return view_of(self.steps)

    @property
    def origin(self) -> Origin:
        return Origin(
            selection=self.name,
            dataset=self.record.name,
            fingerprint=self.record.fingerprint,
            view=self.view,
            annotations=[len(dataset.annotations) for dataset in self.union.datasets],
            labels=[dataset.labels for dataset in self.union.datasets],
            sources=[dataset.imported_values(list(map(stored_hook, self.hooks))) for dataset in self.union.datasets],
        )

    @property
    def pooling(self) -> str | None:
        """How a sequence became one row, here or in the store: 'last', 'mean', 'max' or, if unknown, 'pooled'."""
        return self.view.pool or self.record.pooling

    @property
    def per_token(self) -> bool:
        """Whether a row is one token's, and not a whole sequence's."""
        return self.pooling is None

    @property
    def is_averaged(self) -> bool:
        """Whether a row's values come from several stored rows."""
        return (self.record.per_token or self.moves_rows) and self.view.pool not in (None, "last")

    @property
    def has_tokens(self) -> bool:
        """Whether each row stands for one position, which a mean does not."""
        return not self.is_averaged and self.record.pooling in (None, "last")

    @property
    def includes_first(self) -> bool:
        """Whether an analysis of tokens, or a mean of them, takes position 0 in."""
        return self.view.keep_first or self.record.mean_has_first

    @property
    def has_all_hooks(self) -> bool:
        return list(self.hooks) == self.union.hooks

    def _recorded(self) -> tuple[str, list[dict[str, Any]]]:
        return self.name, [self.origin.model_dump()]

    def describe(self, hook: str) -> dict[str, Any]:
        """The columns of a result that say where in which model it was taken."""
        described = self.union.first.describe(stored_hook(hook)) | {"hook": hook}
        return described if head_of(hook) is None else described | {"head": head_of(hook)}

    def row_bytes(self, hook: str) -> int:
        """The size of a stored row."""
        dataset = self.union.first
        return dataset.record.row_bytes(*dataset.source(stored_hook(hook)))

    def at(self, hooks: Iterable[str]) -> Selection:
        """The same rows at these hooks, which need not be among its own."""
        return dataclasses.replace(self, hooks=tuple(hooks))

    def alone(self, *hooks: str) -> Selection:
        """At these hooks, with the rows that it would have if they alone were selected."""
        own = (step.at(hooks) if isinstance(step, DropMassive) else step for step in self.steps)
        return self.at(hooks).with_steps(own)

    def with_massive(self) -> Selection:
        """With the tokens whose rows are massive, which `as_analysed` left out."""
        return self.with_steps(step for step in self.steps if not isinstance(step, DropMassive))

    @property
    def readout(self) -> Readout | None:
        """What its values were last read through."""
        return next((step.through for step in reversed(self.steps) if isinstance(step, Through)), None)

    def labels(self, hook: str) -> Sequence[str] | None:
        """The name of each coordinate, if they have names, as logits do."""
        return self.readout.labels(hook) if self.readout else None

    def unpooled(self) -> Selection:
        """The tokens that it would pool and sample from, as analyses see them."""
        ends = next((place for place, step in enumerate(self.steps) if step.order >= Pooling.order), len(self.steps))
        return self.with_steps(self.steps[:ends]).as_analysed()

    def scored(self, score: Callable[[str, Floats], Floats]) -> Selection:
        """With a width of 1: `score(hook, rows)` of its rows or, under `pool="max"`, the largest over their tokens."""
        return self.then(steps.Scored(score))

    def whole(self, *filters: str) -> Selection:
        """Every stored row of its datasets, or those that pass these filters, without any of its steps."""
        return self.with_steps(map(steps.Filter, filters))

    def only(self, row_numbers: Iterable[int]) -> Selection:
        """Those of its rows that have these numbers, as `Piece.row_numbers` gives them."""
        return self.then(steps.Only(tuple(map(int, row_numbers))))

    def apart(self) -> list[Selection]:
        """The same rows, with a selection for each dataset of a union. A sample cannot be taken apart."""
        if not self.union.has_several or any(step.numbers_rows for step in self.steps):
            return [self]
        return [dataclasses.replace(self, union=one).with_steps(self.steps) for one in self.union.apart()]

    def as_analysed(self) -> Selection:
        """As analyses see it: known to be complete, and without position 0 and massive rows unless they are kept."""
        self.require_complete()
        for dataset in self.union.datasets:
            record = dataset.record
            if record.is_imported and record.has_position_zero and not self.view.keep_first:
                _note_first_rows(dataset.storage.url(record.folder), record.name, record.sequences)
        return self.then(DropFirst(), DropMassive(self.hooks, subtrahend_of(self.steps)))

    @property
    def keeps_massive(self) -> bool:
        return keeps_massive(self.steps)

    def note_massive(self, each_alone: bool = False) -> None:
        """Say how many massive rows are left out: at all its hooks together, or at each of them alone."""
        step = next((step for step in self.steps if isinstance(step, DropMassive)), None)
        if self.is_averaged:
            step = next(step.dropping for step in self.steps if isinstance(step, Pooling))
            each_alone = True
        if step is None:
            return
        if not self.record.has_rows:
            counts = {hook: sum(massive_count(one, hook) for one in self.union.datasets) for hook in self.hooks}
            note_left_out(self.name, counts)
        elif each_alone:
            step.massive.prepare(self.hooks)
            note_left_out(self.name, {hook: step.at([hook]).dropped() for hook in self.hooks})
        else:
            note_left_out(self.name, {"": step.dropped()})

    def require_complete(self) -> None:
        for dataset in self.union.datasets:
            dataset.require(list(dict.fromkeys(map(stored_hook, self.hooks))))

    def require_some(self) -> int:
        """Return the number of rows, and refuse a selection that has none."""
        self.union.require_rows()
        if not len(self):
            raise self.empty_error()
        return len(self)

    def empty_error(self) -> UsageError:
        ways = []
        if any(isinstance(step, steps.Filter) for step in self.steps):
            ways.append("loosen the filter")
        if self.view.drop_first and not (ways and self._filters_leave_nothing()):
            ways.append(f"keep position 0 with {flag('keep_first', True)}")
        return UsageError(f"No row of {self.name} is selected. To get some, {' or '.join(ways)}.")

    def _filters_leave_nothing(self) -> bool:
        return self.record.has_rows and not len(self.whole(*self.view.filters))

    def only_hook(self) -> str:
        self.union.require_rows()
        self.require_complete()
        if len(self.hooks) > 1:
            raise UsageError(
                f"This reads one hook, and {len(self.hooks)} are selected ({describe_hooks(self.hooks)}). "
                f"Pick one with {flag('layers')} and {flag('hooks')}, as in {flag('hooks', self.hooks[-1])}."
            )
        return self.hooks[0]

    def frame(self, columns: Sequence[str], pieces: Iterable[Piece] | None = None) -> pd.DataFrame:
        """The named columns of every row, or of the rows of some pieces. The user's own may be named in any case."""
        self.require_complete()
        spellings = {name.lower(): name for name in self.union.own_columns}
        spelled = [spellings.get(name.lower(), name) for name in columns]
        if spelled != list(columns):
            return self.frame(list(dict.fromkeys(spelled)), pieces)[spelled].set_axis(list(columns), axis=1)
        for name in columns:
            if name not in (*self.columns, "dataset", SEQUENCE_KEY, DOCUMENT_KEY):
                step = how_to_get(name) or suggestion(name, self.columns) or " Choose one of those."
                raise UsageError(f"{self.name} has no column {name!r}: it has {listing(self.columns, 30)}.{step}")
        count = self.__len__ if pieces is None else lambda: 0
        pieces = self.pieces(columns) if pieces is None else iter(pieces)
        first = next(pieces, None)
        if first is None:
            first = next(self.all_pieces(columns, [0])).take(slice(0))
        return to_frame(itertools.chain([first], pieces), columns, self.per_token, count)

    def texts(self) -> Iterator[pd.DataFrame]:
        """`sequence`, its key and `text` of each sequence with a selected row, a part at a time, even of statistics."""
        for piece in self.all_pieces(["text"], self.parts() or [0]):
            yield piece.once_each().columns.table(["sequence", SEQUENCE_KEY, "text"]).to_pandas()


Selections = Selection | Sequence[Selection]


@functools.cache
def _note_first_rows(url: str, name: str, count: int) -> None:
    """Once for each dataset: nothing shows whether an imported array began with a BOS."""
    note(
        f"The first row of each of the {count:,} sequences of {name!r} is left out, as position 0. If the array was "
        f"saved without position 0, use {flag('keep_first', True)}, or import it again with "
        f"{flag('first_position', 1)}."
    )


def as_list(selections: Selections) -> list[Selection]:
    found = [selections] if isinstance(selections, Selection | str) else list(selections)
    if not found or not all(isinstance(selection, Selection) for selection in found):
        raise UsageError(f"Expected a selection or a list of them, not {selections!r:.80}. Pass store['NAME'].")
    return found
