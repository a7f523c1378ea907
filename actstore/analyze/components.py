"""Principal components, and `pca`: a map of rows on the top two."""

import functools

import numpy as np

from actstore.analyze.massive_rows import scan_moments
from actstore.analyze.points import Color, MaxPoints, Points, Tokens
from actstore.options import Address, Seed, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats, Moments
from actstore.store import Selections


def principal_axes(moments: Moments, subtract_mean: bool) -> Floats:
    """The right singular vectors as rows, as many as the rank, each with its largest coordinate positive."""
    squares, vectors = np.linalg.eigh(moments.scatter if subtract_mean else moments.gram)
    rounding = len(squares) * np.finfo(float).eps
    # Subtracting the mean leaves its rounding error behind, even where all rows are the same.
    floor = max(squares[-1] * rounding, moments.count * (moments.mean @ moments.mean) * rounding**2)
    axes = vectors.T[squares > floor][::-1]
    largest = np.take_along_axis(axes, np.abs(axes).argmax(axis=1, keepdims=True), axis=1)
    return np.asarray(axes * np.sign(largest))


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

    It reads all the rows once, and then the mapped rows. Memory holds the mapped rows and a Gram matrix for each
    hook. In Python, `details["components"][hook]` is the (2, width) array of components, and `details["mean"][hook]`
    is the row that was subtracted.

    Args:
        datasets: One or more datasets, which are mapped together.

    Examples:
        actstore analyze pca acts stories --layers 6 --pool mean --color genre --plot map.html
    """
    points = Points.choose(datasets, color, tokens, max_points, seed, method="PCA", fewest=2)
    executor = Executor(workers, address)
    with executor.session():
        (moments, warnings), values = scan_moments(points.whole, executor), points.values(executor)
    maps, explained, planes, means = {}, {}, {}, {}
    for hook, rows in values.items():
        together = functools.reduce(Moments.merge, [by_hook[hook] for by_hook in moments])
        axes = principal_axes(together, subtract_mean=True)[:2]
        plane = planes[hook] = np.vstack([axes, np.zeros((2 - len(axes), len(together.mean)))])
        maps[hook], means[hook] = (rows - together.mean) @ plane.T, together.mean
        shares = np.vecdot(plane @ together.scatter, plane) / (np.trace(together.scatter) or 1)
        explained[hook] = {"explained_x": shares[0], "explained_y": shares[1]}
    points.notes.extend(warnings)
    result = points.result(maps, "pca", explained)
    result.details |= {"components": planes, "mean": means}
    return result
