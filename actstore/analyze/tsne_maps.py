"""t-SNE maps of several datasets together."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd
from dask.delayed import delayed
from numpy.typing import NDArray
from pydantic import Field
from threadpoolctl import threadpool_limits

from actstore.analyze.scan import ROWS, scan
from actstore.analyze.subjects import PLACE, analysed, at_hooks_of, frame, pooled, unlike_rows
from actstore.errors import UsageError
from actstore.hooks import describe_hooks
from actstore.options import Address, Count, Number, Seed, Workers, checked, small_seed
from actstore.results import Result, with_columns
from actstore.runtime.executor import Executor
from actstore.stats import Floats
from actstore.store.selection import Selection, Selections, reader_of

FEWEST_POINTS = 5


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
    color: str | None = None,
    tokens: bool = False,
    perplexity: Annotated[Number, Field(ge=1)] = 30,
    max_points: Annotated[Count, Field(ge=FEWEST_POINTS)] = 5000,
    seed: Seed = 0,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Map the rows to two dimensions with t-SNE, separately for each hook.

    Each point is one sequence, represented by its last token unless --pool or the dataset says otherwise. It reads
    the mapped rows once, and memory holds them for every hook.

    Args:
        datasets: One or more datasets, which are mapped together.
        color: Colour the points by this column. Default: by dataset.
        tokens: Make a point for each token instead of each sequence.
        perplexity: Roughly how many neighbours each point stays close to. It is lowered to a third of the number of
            points, if that is smaller.
        max_points: If there are more rows than this, map a random sample of each dataset.

    Examples:
        actstore analyze tsne acts stories --layers 6 --pool mean --color genre --plot map.html
    """
    selections = analysed(datasets)
    is_default = not tokens and all(reader_of(selection).per_token for selection in selections)
    selections = at_hooks_of(selections[0], selections if tokens else pooled(selections, "last"))
    for selection in selections:
        reader_of(selection).require_rows()
    sizes, notes = [len(selection) for selection in selections], unlike_rows(selections)
    if is_default:
        notes.append("Each point is the last token of a sequence. For the mean over its tokens, use --pool mean.")
    if sum(sizes) < FEWEST_POINTS:
        raise UsageError(f"t-SNE needs {FEWEST_POINTS} rows or more, and {sum(sizes)} are selected. Select more rows.")
    if sum(sizes) > max_points:
        shares = fair_shares(sizes, max_points)
        selections = [s.select(sample=max(n, 1), seed=seed) for s, n in zip(selections, shares, strict=True)]
        notes.append(f"Sampled {sum(map(len, selections)):,} of {sum(sizes):,} rows. For more, raise --max-points.")
    points = pd.concat([_points(selection, color) for selection in selections], ignore_index=True)

    hooks, perplexity = selections[0].hooks, min(perplexity, (len(points) - 1) / 3)
    executor = Executor(workers, address)
    with executor.session():
        collected = scan(selections, [ROWS], executor)
        stacked = (np.concatenate([by_hook.pop(hook)[0].values for by_hook in collected]) for hook in hooks)
        tasks = [delayed(functools.partial(_embed_alone, rows, perplexity, seed))() for rows in stacked]
        maps = executor.compute(tasks, tasks, label="t-SNE", check=lambda: None)
    if flat := [hook for hook, xy in zip(hooks, maps, strict=True) if not xy.any()]:
        notes.append(f"All rows are the same at {describe_hooks(flat)}, so they lie on one point.")
    tables = [
        with_columns(points, **reader_of(selections[0]).describe(hook), rows=len(points), x=xy[:, 0], y=xy[:, 1])
        for hook, xy in zip(hooks, maps, strict=True)
    ]
    return Result(frame(tables), notes=notes, hidden=[*PLACE, "rows", "color"], kind="tsne")


def _embed_alone(rows: NDArray[Any], perplexity: float, seed: int) -> Floats:
    import openTSNE  # noqa: F401 (so that the limit finds its libraries)

    with threadpool_limits(1):  # t-SNE magnifies the rounding that differs between thread counts
        return embed(rows, perplexity, seed)


def fair_shares(sizes: Sequence[int], total: int) -> list[int]:
    """Equal shares of `total`, where what a small dataset cannot fill goes to the others."""
    shares = [0] * len(sizes)
    for done, index in enumerate(np.argsort(sizes, kind="stable")):
        shares[index] = min(sizes[index], (total - sum(shares)) // (len(sizes) - done))
    return shares


def _points(selection: Selection, color: str | None) -> pd.DataFrame:
    per_token, by_dataset = reader_of(selection).per_token, color in (None, "dataset")
    columns = ["sequence", "position", "text"] if per_token else ["sequence", "text"]
    if color is not None and not by_dataset:
        columns.append(color)
    points = reader_of(selection).frame(list(dict.fromkeys(columns)))
    if not by_dataset:
        points = with_columns(points, color=points[color])
    if per_token:
        points["text"] = [
            text for piece in reader_of(selection).pieces(["token", "text"]) for text in piece.in_context()
        ]
    points.insert(0, "dataset", selection.name)
    return points
