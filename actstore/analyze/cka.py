"""`similarity`: linear centred kernel alignment (CKA) between hooks, of one model or of two."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import pandas as pd

from actstore.analyze.scan import scan_rows
from actstore.analyze.subjects import frame, place, pooled, side_by_side, single_selection
from actstore.errors import UsageError, flag
from actstore.hooks import describe_hooks
from actstore.options import ANY_STORE, Address, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats
from actstore.store import Selection, in_step

_TASK_BYTES, _ALL_TASKS_BYTES = 1 << 29, 1 << 30  # of cross products; Dask-on-Ray holds every task's result at once
_CHUNK_ROWS, _FEWEST_CHUNKS, _MOST_TASKS = 1024, 4, 64

_Key = tuple[int, str]  # which of the selections, and a hook
_Pair = tuple[_Key, _Key]


@dataclass(frozen=True)
class _Products:
    """XᵀY of centred rows, for pairs of hooks."""

    count: int
    means: dict[_Key, Floats]
    products: dict[_Pair, Floats]

    def merge(self, other: Self) -> Self:
        count = self.count + other.count
        steps = {key: other.means[key] - mean for key, mean in self.means.items()}
        weight = self.count * other.count / count
        products = {
            (x, y): product + other.products[x, y] + np.outer(weight * steps[x], steps[y])
            for (x, y), product in self.products.items()
        }
        return type(self)(count, {key: self.means[key] + steps[key] * (other.count / count) for key in steps}, products)


@checked
def similarity(
    dataset: Selection,
    *,
    other: Annotated[Selection | None, ANY_STORE] = None,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Measure how similar the representations at two hooks are, for every pair of hooks, by linear CKA.

    CKA is 1 if one representation is a rotation or a multiple of the other, and 0 if they are unrelated. The rows must
    be the same tokens or, if they are pooled, the same texts. To compare models with different tokenizers, pool.

    It reads the activations once if a (width, width) matrix for each pair of hooks fits in 0.5 GB, and otherwise once
    for each 0.5 GB of them. Time grows with the square of the number of hooks.

    Args:
        dataset: The dataset whose hooks are compared.
        other: Compare with the hooks of this dataset, which may be of another model. On the command line, the options
            that pick hooks and rows apply to both datasets. Default: the first dataset itself.

    Examples:
        actstore analyze similarity acts stories --plot similarity.png
        actstore analyze similarity acts stories --other acts stories --pool mean --layers 0,6,11
    """
    selections = [single_selection(dataset)] if other is None else [single_selection(dataset), single_selection(other)]
    if not all(selection.per_token for selection in selections):
        selections = pooled(selections, "mean")
    count = _common_count(selections)
    ours, theirs = ([(side, hook) for hook in selections[side].hooks] for side in (0, len(selections) - 1))
    pairs = [*zip(ours, ours, strict=True), *zip(theirs, theirs, strict=True), *itertools.product(ours, theirs)]
    squares = _squared_norms(selections, sorted({_ordered(*pair) for pair in pairs}), count, Executor(workers, address))

    lines = []
    for x, y in itertools.product(ours, theirs):
        scale = np.sqrt(squares[x, x] * squares[y, y])
        described = {"dataset": selections[-1].name, **selections[-1].describe(y[1])}
        others = {f"other_{name}": value for name, value in described.items()}
        cka = squares[_ordered(x, y)] / scale if scale else np.nan
        lines.append({**place(selections[0], x[1], count), **others, "cka": cka})
    table, notes = frame(lines), []
    if constant := [key[1] for key in (*ours, *theirs) if not squares[key, key]]:
        notes.append(f"All rows are the same at {describe_hooks(constant)}, so CKA is not defined there.")
    if any(selection.includes_first and selection.per_token for selection in selections):
        notes.append("Position 0 is included. Its rows are often so long that they bring every CKA close to 1.")
    labelled = table.assign(other_hook=[describe_hooks([hook]) for hook in table["other_hook"]])
    digest = side_by_side(labelled, ["hook"], "other_hook", "cka").round(3) if table["cka"].notna().any() else None
    return Result(table, notes=notes, digest=digest, kind="similarity")


def _ordered(x: _Key, y: _Key) -> _Pair:
    return min(x, y), max(x, y)


def _common_count(selections: Sequence[Selection]) -> int:
    for selection in selections:
        selection.require_some()
    if len(selections[0]) != len(selections[-1]):
        raise _mismatch(selections, f"they have {len(selections[0]):,} and {len(selections[-1]):,} rows")
    if len(selections[0]) < 2:
        raise UsageError(f"CKA needs at least 2 rows, and {selections[0].name} has 1. Select more rows.")
    return len(selections[0])


def _mismatch(selections: Sequence[Selection], how: str) -> UsageError:
    names = " and ".join(f"{selection.name} of {selection.model.name}" for selection in selections)
    step = f" If the tokenizers differ, compare texts with {flag('pool', 'mean')}." if selections[0].per_token else ""
    return UsageError(
        f"CKA needs the same {'tokens' if selections[0].per_token else 'texts'} in {names}, but {how}. Extract the "
        f"same texts in the same order for both.{step}"
    )


def _squared_norms(
    selections: Sequence[Selection], pairs: list[_Pair], count: int, executor: Executor
) -> dict[_Pair, float]:
    """‖XᵀY‖² of each pair. Tasks take different rows if the products are small, or else different pairs."""
    sizes = [8 * selections[x[0]].width(x[1]) * selections[y[0]].width(y[1]) for x, y in pairs]
    tiles: dict[int, list[_Pair]] = {}
    for pair, end in zip(pairs, itertools.accumulate(sizes), strict=True):
        tiles.setdefault(end // _TASK_BYTES, []).append(pair)
    chunks = -(-count // _CHUNK_ROWS)
    tasks = max(min(_ALL_TASKS_BYTES // sum(sizes), chunks // _FEWEST_CHUNKS, _MOST_TASKS), 1) if len(tiles) == 1 else 1
    edges = [min(chunks * task // tasks * _CHUNK_ROWS, count) for task in range(tasks + 1)]
    spans = [range(*ends) for ends in itertools.pairwise(edges)]
    folds = [functools.partial(_products, selections, tile) for tile in tiles.values()]
    norms = scan_rows(selections, folds, _norms, spans, executor)
    return {pair: norm for some in norms for pair, norm in some.items()}


def _norms(products: _Products) -> dict[_Pair, float]:
    return {pair: float(np.vdot(product, product)) for pair, product in products.products.items()}


def _products(selections: Sequence[Selection], pairs: list[_Pair], rows: range) -> _Products:
    """Rows are taken relative to the first one, so that subtracting their mean at the end loses no digits."""
    keys = sorted({key for pair in pairs for key in pair})
    widths = {key: selections[key[0]].width(key[1]) for key in keys}
    products = {(x, y): np.zeros((widths[x], widths[y])) for x, y in pairs}
    sums, origins = {key: np.zeros(widths[key]) for key in keys}, dict[_Key, Floats]()
    identity = ["token" if selections[0].per_token else "text"] if len(selections) > 1 else []
    for chunk in in_step(selections, rows, _CHUNK_ROWS, identity):
        if identity:
            _require_same(
                selections,
                *(selection.frame(identity, some) for selection, some in zip(selections, chunk, strict=True)),
            )
        blocks: dict[_Key, list[Floats]] = {key: [] for key in keys}
        for side, (selection, pieces) in enumerate(zip(selections, chunk, strict=True)):
            hooks = [hook for owner, hook in keys if owner == side]
            for block in selection.blocks(hooks, pieces) if hooks else ():
                blocks[side, block.hook].append(block.rows)
        values = {key: np.concatenate(blocks.pop(key)) for key in keys}
        for key, some in values.items():
            some -= origins.setdefault(key, some[0].copy())
            sums[key] += some.sum(axis=0)
        for (x, y), product in products.items():
            product += values[x].T @ values[y]
    for (x, y), product in products.items():
        product -= np.outer(sums[x] / len(rows), sums[y])
    return _Products(len(rows), {key: origins[key] + sums[key] / len(rows) for key in keys}, products)


def _require_same(selections: Sequence[Selection], ours: pd.DataFrame, theirs: pd.DataFrame) -> None:
    """Imported rows may have no tokens or texts, and then only their order can be trusted."""
    one, another = (table.iloc[:, 0].astype(object) for table in (ours, theirs))
    if (differs := one.notna() & another.notna() & (one != another)).any():
        row = differs.idxmax()
        raise _mismatch(selections, f"one has {one[row]!r:.60} where the other has {another[row]!r:.60}")
