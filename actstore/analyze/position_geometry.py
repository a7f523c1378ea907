"""Song and Zhong's measures of the position vectors: few dimensions, low frequencies, and apart from context."""

import numpy as np

from actstore.analyze.decomposition import (
    BY_POSITION,
    BY_SEQUENCE,
    Decomposition,
    in_blocks,
    require_windows,
    unit_rows,
)
from actstore.analyze.eigen import singular_values
from actstore.analyze.scan import MOMENTS, scan
from actstore.analyze.subjects import PLACE, frame, place, single_selection
from actstore.errors import UsageError
from actstore.options import Address, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats
from actstore.store import Selection

RANK_BOUND = 20
LOW_FREQUENCIES = 10


def rank_bound(position: Floats) -> int:
    """ScreeNOT estimates the noise from the singular values past twice the bound, so some must be left."""
    return min(RANK_BOUND, int(min(position.shape) - 2) // 2)


def rank(position: Floats) -> int:
    from screenot import adaptiveHardThresholding

    # Its search for the threshold stops at an absolute tolerance, which would be coarse for very small values.
    scaled = position / min(float(np.linalg.norm(position, 2)), 1.0)
    return int(adaptiveHardThresholding(scaled, rank_bound(position), strategy="i")[2])


def frequencies(position: Floats) -> Floats:
    """The orthonormal 2-D DCT-II of the Gram matrix of the unit position vectors."""
    from scipy.fft import dctn

    units = unit_rows(position)
    return np.asarray(dctn(units @ units.T, norm="ortho"))


def low_frequency_share(position: Floats) -> float:
    energy = np.square(frequencies(position))
    return float(energy[:LOW_FREQUENCIES, :LOW_FREQUENCIES].sum() / energy.sum())


def incoherence(position: Floats, context: Floats) -> tuple[float, float]:
    """The mean and the largest absolute cosine between a position vector and a context vector."""
    units, total, largest = unit_rows(position), 0.0, 0.0
    for block in in_blocks(len(context), len(position)):
        cosines = np.abs(unit_rows(context[block]) @ units.T)
        total, largest = total + cosines.sum(), max(largest, cosines.max())
    return float(total / len(position) / len(context)), float(largest)


@checked
def geometry(dataset: Selection, *, workers: Workers = None, address: Address = None) -> Result:
    """Measure the position vectors at each hook: their rank, norm, smoothness, and overlap with the context vectors.

    A position vector is the mean row at one position minus the mean of all rows. A context vector is the mean row of
    one window minus the same mean.

    It reads the activations once. Memory holds a Gram matrix, and a vector for each position and each window. In
    Python, `details["parts"][hook]` is the `Decomposition`.

    Args:
        dataset: A dataset that was extracted with --window.

    Examples:
        actstore extract acts web.csv --name windows --window 32 --layers 6
        actstore analyze geometry acts windows --plot spiral.png
    """
    selection = single_selection(dataset).with_massive()
    require_windows(selection, fewest_positions=4)
    (sums,) = scan([selection], [BY_POSITION, BY_SEQUENCE, MOMENTS], Executor(workers, address))
    lines, by_hook = [], {}
    for hook in selection.hooks:
        by_position, by_sequence, moments = sums.pop(hook)
        parts = by_hook[hook] = Decomposition._of(selection, hook, by_position, by_sequence)
        values = np.linalg.svd(parts.position, compute_uv=False)
        if not values[0] or rank_bound(parts.position) < 1:
            raise UsageError(
                f"{hook} has too few dimensions, or has the same mean at every position. Choose other hooks."
            )
        mean_cosine, largest_cosine = incoherence(parts.position, parts.context)
        lines.append(
            {
                **place(selection, hook, moments.count),
                "rank": rank(parts.position),
                "stable_rank": np.square(values / values[0]).sum(),
                "relative_norm": values[0] * np.sqrt(len(parts.context)) / singular_values(moments, False)[0],
                "low_frequency": low_frequency_share(parts.position),
                "incoherence": mean_cosine,
                "max_incoherence": largest_cosine,
            }
        )
    notes = [f"There are {len(parts.context):,} windows of {len(parts.position):,} positions."]
    if (bound := rank_bound(parts.position)) < RANK_BOUND:
        notes.append(f"With so few positions or dimensions, rank is searched up to {bound} instead of {RANK_BOUND}.")
    if len(parts.context) < 100:
        notes.append("With so few windows, sampling noise raises the stable rank of late layers.")
    return Result(
        frame(lines), notes=notes, hidden=[*PLACE, "dataset", "rows"], details={"parts": by_hook}, kind="geometry"
    )
