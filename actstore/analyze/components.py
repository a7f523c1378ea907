"""`pca`: a map of rows on their top two principal components."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actstore.analyze.eigen import is_worth_iterating, leading, leading_of_rows
from actstore.analyze.points import Color, MaxPoints, Points, Tokens
from actstore.analyze.scan import MOMENTS, ROWS, Block, Measure, scan
from actstore.options import Address, Seed, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import MANY_PRODUCTS, Floats, Moments, Sum
from actstore.store import Selection, Selections

_CACHED_VALUES = 1 << 16
_HELD_VALUES = 1 << 25  # of one hook. For so few wide rows, iterating in memory is quicker than a Gram matrix


def _rough_moments(block: Block) -> Moments:
    """With the product taken at once, in float32, even of fewer rows than columns."""
    mean = Sum.of(block.rows).mean
    centred = block.rows - mean.astype(np.float32)
    return Moments(len(centred), mean, (centred.T @ centred).astype(np.float64))


_MOMENTS = dataclasses.replace(MOMENTS, alone=False)  # of the same rows at every hook, as the points are
_ROUGH_MOMENTS = Measure(Moments, _rough_moments, ("rough moments",), merges=True, dtype=np.float32)


class _Plane(NamedTuple):
    mean: Floats
    axes: Floats  # (2, width), with zeros for an axis that the rows lack
    shares: Floats  # of the variance


@checked
def pca(
    datasets: Selections,
    *,
    color: Color = None,
    tokens: Tokens = False,
    max_points: MaxPoints = 5000,
    seed: Seed = 0,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Map the rows to the plane of their top two principal components, separately for each hook.

    Each point is one sequence, represented by its last token unless --pool or the dataset says otherwise. The
    components come from all the selected rows of all the datasets, centred together, even if only a sample is mapped.
    `explained_x` and `explained_y` are the fractions of the variance that lie along the two axes.

    It reads the mapped rows and, if they are a sample, all the rows once. Memory then holds a Gram matrix for each
    hook too, or up to 128 MB of rows. In Python, `details["components"][hook]` is the (2, width) array of components,
    and `details["mean"][hook]` is the row that was subtracted.

    Args:
        datasets: One or more datasets, which are mapped together.

    Examples:
        actstore analyze pca acts stories --layers 6 --pool mean --color genre --plot map.html
    """
    points = Points.choose(datasets, color, tokens, max_points, seed, method="PCA", fewest=2)
    executor = Executor(workers, address)
    with executor.session():
        values = points.values(executor)
        is_whole = points.shown is points.whole
        planes = (
            {hook: _of_rows(rows) for hook, rows in values.items()} if is_whole else _scanned(points.whole, executor)
        )
    maps = {hook: _projected(rows, planes[hook]) for hook, rows in values.items()}
    explained = {
        hook: {"explained_x": plane.shares[0], "explained_y": plane.shares[1]} for hook, plane in planes.items()
    }
    result = points.result(maps, "pca", explained)
    result.details["components"] = {hook: plane.axes for hook, plane in planes.items()}
    result.details["mean"] = {hook: plane.mean for hook, plane in planes.items()}
    return result


def _projected(rows: NDArray[np.float32], plane: _Plane) -> Floats:
    blocks = np.array_split(rows, -(-rows.size // _CACHED_VALUES))
    return np.concatenate([(block - plane.mean) @ plane.axes.T for block in blocks])


def _scanned(selections: Sequence[Selection], executor: Executor) -> dict[str, _Plane]:
    hooks = selections[0].hooks
    count = sum(map(len, selections))
    width = max(map(selections[0].width, hooks))
    if count * width**2 <= MANY_PRODUCTS or count < width:
        measure = _MOMENTS
    elif count * width <= _HELD_VALUES and is_worth_iterating(width, 2):
        return {hook: _of_rows(_rows_at(hook, selections, executor)) for hook in hooks}
    else:
        measure = _ROUGH_MOMENTS
    scanned = scan(selections, [measure], executor)
    return {hook: _of_moments(functools.reduce(Moments.merge, [some[hook][0] for some in scanned])) for hook in hooks}


def _rows_at(hook: str, selections: Sequence[Selection], executor: Executor) -> NDArray[np.float32]:
    scanned = scan([selection.at([hook]) for selection in selections], [ROWS], executor)
    return np.concatenate([by_hook.pop(hook)[0].values for by_hook in scanned])


def _of_rows(rows: NDArray[np.float32]) -> _Plane:
    if not is_worth_iterating(min(rows.shape), 2) or (rows[1:] == rows[0]).all():
        return _of_moments(Moments.of(rows.astype(np.float64)))
    mean = rows.mean(axis=0, dtype=np.float64)
    centred = rows - mean.astype(np.float32)
    return _plane(mean, *leading_of_rows(centred, 2), float(np.vecdot(centred, centred).sum(dtype=np.float64)))


def _of_moments(moments: Moments) -> _Plane:
    return _plane(moments.mean, *leading(moments, subtract_mean=True, most=2), moments.total_square)


def _plane(mean: Floats, squares: Floats, axes: Floats, total_square: float) -> _Plane:
    lacking = 2 - len(axes)
    return _Plane(mean, np.pad(axes, ((0, lacking), (0, 0))), np.pad(squares, (0, lacking)) / (total_square or 1))
