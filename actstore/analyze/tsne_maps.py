"""t-SNE maps of several datasets together."""

import functools
from typing import Annotated, Any

import numpy as np
from dask.delayed import delayed
from numpy.typing import NDArray
from pydantic import Field
from threadpoolctl import threadpool_limits

from actstore.analyze.points import FEWEST_POINTS, Color, MaxPoints, Points, Tokens
from actstore.options import Address, Number, Seed, Workers, checked, small_seed
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats
from actstore.store import Selections


def embed(rows: NDArray[Any], perplexity: float, seed: int) -> Floats:
    """Two coordinates for each row. Rows that are all the same lie at the origin."""
    from openTSNE import TSNE

    if (rows == rows[0]).all():
        return np.zeros((len(rows), 2))
    start = "pca" if rows.shape[1] > 1 else "random"
    method = TSNE(perplexity=perplexity, initialization=start, neighbors="exact", random_state=small_seed(seed))
    return np.array(method.fit(rows.astype(np.float64)))


@checked
def tsne(
    datasets: Selections,
    *,
    color: Color = None,
    tokens: Tokens = False,
    perplexity: Annotated[Number, Field(ge=1)] = 30,
    max_points: MaxPoints = 5000,
    seed: Seed = 0,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Map the rows to two dimensions with t-SNE, separately for each hook.

    Each point is one sequence, represented by its last token unless --pool or the dataset says otherwise. It reads
    the mapped rows once, and memory holds them for every hook.

    Args:
        datasets: One or more datasets, which are mapped together.
        perplexity: Roughly how many neighbours each point stays close to. It is lowered to a third of the number of
            points, if that is smaller.

    Examples:
        actstore analyze tsne acts stories --layers 6 --pool mean --color genre --plot map.html
    """
    points = Points.choose(datasets, color, tokens, max_points, seed, method="t-SNE", fewest=FEWEST_POINTS)
    perplexity, executor = min(perplexity, (len(points.table) - 1) / 3), Executor(workers, address)
    with executor.session():
        values = points.values(executor)
        tasks = [delayed(functools.partial(_embed_alone, rows, perplexity, seed))() for rows in values.values()]
        maps = executor.compute(tasks, tasks, label="t-SNE", check=lambda: None)
    return points.result(dict(zip(values, maps, strict=True)), "tsne")


def _embed_alone(rows: NDArray[Any], perplexity: float, seed: int) -> Floats:
    import openTSNE  # noqa: F401 (so that the limit finds its libraries)

    with threadpool_limits(1):  # t-SNE magnifies the rounding that differs between thread counts
        return embed(rows, perplexity, seed)
