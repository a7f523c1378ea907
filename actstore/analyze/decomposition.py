"""Each row as the sum of a mean, a vector for its position, one for its sequence, and a residual."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from actstore.analyze.scan import Measure, scan
from actstore.analyze.subjects import single_selection
from actstore.errors import UsageError, flag
from actstore.options import Address, Workers, checked
from actstore.runtime import Executor
from actstore.stats import Floats, GroupSums, Integers
from actstore.store import SEQUENCE_KEY, Selection

BY_POSITION = Measure(GroupSums, lambda block: GroupSums.of(block.rows, block.positions), ("by position",))
BY_SEQUENCE = Measure(GroupSums, lambda block: GroupSums.of(block.rows, block.sequences), ("by sequence",))


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition:
    """One hook's rows as h[c, t] = mean + position[t] + context[c] + residual[c, t], in float64.

    Attributes:
        mean: (width,), the mean of all rows.
        position: (positions, width), the mean at each position minus `mean`.
        context: (sequences, width), the mean of each sequence minus `mean`.
        positions: The position of each row of `position`.
        sequences: The number of the sequence of each row of `context`. In a union, it counts on through the datasets.
    """

    mean: Floats
    position: Floats
    context: Floats
    positions: Integers
    sequences: Integers
    _selection: Selection

    @classmethod
    def _of(cls, selection: Selection, hook: str, by_position: GroupSums, by_sequence: GroupSums) -> "Decomposition":
        position, context = by_position.means, by_sequence.means
        mean = position.mean(axis=0)
        position -= mean
        context -= mean
        return cls(mean, position, context, by_position.keys, by_sequence.keys, selection.at([hook]))

    def residual(self, where: str | None = None) -> Floats:
        """Read the rows and return their residuals, as (sequences, positions, width).

        A filter such as 'sequence < 8' picks some of the sequences.
        """
        selection = self._selection.select(where=where)
        if len(common_positions(selection)[0]) != len(self.positions):
            raise UsageError(f"{where!r} leaves out positions. Filter by sequence, and slice the result.")
        rows = selection.to_numpy("float64").reshape(-1, *self.position.shape)
        sequences = selection.frame([SEQUENCE_KEY])[SEQUENCE_KEY].unique()
        rows -= self.mean + self.position
        rows -= self.context[np.searchsorted(self.sequences, sequences), None]
        return rows  # type: ignore[return-value]

    def _sample_without_position(self, count: int) -> Floats:
        """h − mean − position for some random rows."""
        sample = self._selection.select(sample=count)
        at = np.searchsorted(self.positions, sample.frame(["position"])["position"])
        return np.asarray(sample.to_numpy("float64") - self.mean - self.position[at])

    def __repr__(self) -> str:
        size = f"{len(self.sequences):,} sequences of {len(self.positions):,} positions"
        return f"<Decomposition of {self._selection.name} at {self._selection.hooks[0]}: {size}>"


def require_tokens(selection: Selection) -> None:
    selection.union.require_rows()
    if not selection.per_token:
        step = (
            f"Leave out {flag('pool')}."
            if selection.record.per_token
            else f"Extract it with {flag('keep', 'all')} and {flag('window', 'T')}."
        )
        raise UsageError(f"{selection.name} is pooled, and this needs a row for every position. {step}")


def common_positions(selection: Selection) -> tuple[Integers, int]:
    """The positions that every sequence has, and the number of sequences. It reads the tables alone."""
    require_tokens(selection)
    if selection.view.sample:
        raise UsageError(
            f"{flag('sample')} picks single rows, but this needs whole windows. Use {flag('where', 'sequence < N')}."
        )
    positions, count = None, 0
    for piece in selection.pieces(["position"]):
        lengths = np.unique(piece.owners, return_counts=True)[1]
        positions = piece.positions[: lengths[0]] if positions is None else positions
        if (lengths != len(positions)).any() or (piece.positions.reshape(len(lengths), -1) != positions).any():
            other = next((n for n in lengths if n != len(positions)), None)
            how = f"have unequal lengths ({len(positions)} and {other} rows)" if other else "keep unequal positions"
            raise UsageError(
                f"The sequences of {selection.name} {how}. Extract equal windows with {flag('window', 'T')}, and "
                "filter only by sequence or by position."
            )
        count += len(lengths)
    if positions is None:
        raise selection.empty_error()
    return positions, count


def require_windows(selection: Selection, fewest_positions: int = 1) -> None:
    positions, count = common_positions(selection)
    if count < 2:
        raise UsageError(
            f"{selection.name} has one window, and separating position from context needs at least 2. "
            f"Extract more text, or use a shorter {flag('window')}."
        )
    if len(positions) < fewest_positions:
        raise UsageError(
            f"The windows of {selection.name} have {len(positions)} positions to analyse, and this needs at least "
            f"{fewest_positions}. Extract them with a longer {flag('window')}."
        )


@checked
def decompose(dataset: Selection, *, workers: Workers = None, address: Address = None) -> dict[str, Decomposition]:
    """Split the rows of equal windows into mean, position, context and residual, at each hook.

    It reads the activations once. Memory holds a vector for each position and each sequence.
    """
    selection = single_selection(dataset).with_massive()
    require_windows(selection)
    (sums,) = scan([selection], [BY_POSITION, BY_SEQUENCE], Executor(workers, address))
    return {hook: Decomposition._of(selection, hook, *sums.pop(hook)) for hook in selection.hooks}


def unit_rows(rows: Floats) -> Floats:
    """Each row at length 1. A row of zeros stays as it is."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(np.divide(rows, lengths, out=np.zeros_like(rows), where=lengths > 0))


def in_blocks(count: int, others: int) -> Sequence[slice]:
    """Slices of `count` rows, so that the cosines of each with `others` rows stay small."""
    step = max((1 << 22) // others, 1)
    return [slice(start, start + step) for start in range(0, count, step)]
