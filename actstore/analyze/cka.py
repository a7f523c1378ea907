"""`similarity`: linear centred kernel alignment (CKA) between hooks, of one model or of two."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from actstore.analyze.scan import require_narrow, scan_rows
from actstore.analyze.subjects import frame, place, pooled, side_by_side, single_selection
from actstore.errors import UsageError
from actstore.hooks import describe_hooks
from actstore.options import ANY_STORE, Address, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import MANY_PRODUCTS, Floats, Sum
from actstore.store import Pairing, Piece, Selection, note_left_out

_TASK_BYTES, _ALL_TASKS_BYTES = 1 << 29, 1 << 30  # of cross products; Dask-on-Ray holds every task's result at once
_MOST_CHUNK_ROWS = 4096
_MEDIAN_ROWS = 1 << 15
_CHUNK_ROWS, _FEWEST_CHUNKS, _MOST_TASKS = 1024, 4, 64

_Key = tuple[int, str]  # which of the selections, and a hook
_Pair = tuple[_Key, _Key]


class _Taken(NamedTuple):
    count: int  # type: ignore[assignment]
    squares: dict[_Pair, float]  # ‖XᵀY‖²
    dots: dict[_Pair, Floats]  # x·y of some rows as they are, where the widths agree


@dataclass(frozen=True)
class _Products:
    """XᵀY of centred rows, for pairs of hooks."""

    count: int
    means: dict[_Key, Floats]
    products: dict[_Pair, Floats]
    dots: dict[_Pair, Floats]

    def merge(self, other: Self) -> Self:
        count = self.count + other.count
        steps = {key: other.means[key] - mean for key, mean in self.means.items()}
        weight = self.count * other.count / max(count, 1)
        products = {
            (x, y): product + other.products[x, y] + np.outer(weight * steps[x], steps[y])
            for (x, y), product in self.products.items()
        }
        means = {key: self.means[key] + steps[key] * (other.count / max(count, 1)) for key in steps}
        return type(self)(count, means, products, _joined(self.dots, other.dots))

    def taken(self) -> _Taken:
        squares = {pair: float(np.vdot(product, product)) for pair, product in self.products.items()}
        return _Taken(self.count, squares, self.dots)


@dataclass(frozen=True)
class _Kernels:
    """XXᵀ of all the centred rows at each hook, which is smaller if there are fewer rows than columns."""

    count: int
    kernels: dict[_Key, Floats]
    pairs: list[_Pair]
    dots: dict[_Pair, Floats]

    def taken(self) -> _Taken:
        squares = {(x, y): float(np.vdot(self.kernels[x], self.kernels[y])) for x, y in self.pairs}
        return _Taken(self.count, squares, self.dots)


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
    be the same tokens after the same tokens or, if they are pooled, the same texts. To compare models with different
    tokenizers, pool.

    Where two hooks have the same width, `cosine` and `distance` are the medians over rows of the cosine and of
    ‖x − y‖ / ‖x‖. Above 32,768 rows, they come from evenly spaced ones.

    Each pair of hooks needs a square matrix, whose side is the smaller of the width and the number of rows. It reads
    the activations once for each 0.5 GB of those. Time grows with the square of the number of hooks.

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
    for selection in selections:
        require_narrow(selection, selection.hooks)
    pairing = Pairing(selections)
    ours, theirs = ([(side, hook) for hook in selections[side].hooks] for side in (0, len(selections) - 1))
    pairs = [*zip(ours, ours, strict=True), *zip(theirs, theirs, strict=True), *itertools.product(ours, theirs)]
    count, squares, dots = _squared_norms(
        pairing, sorted({_ordered(*pair) for pair in pairs}), Executor(workers, address)
    )
    if count < 2:
        raise UsageError(f"CKA needs at least 2 rows, and {selections[0].name} has {count}. Select more rows.")
    note_left_out(selections[0].name, {"": pairing.count - count})

    lines = []
    for x, y in itertools.product(ours, theirs):
        scale = np.sqrt(squares[x, x] * squares[y, y])
        described = {"dataset": selections[-1].name, **selections[-1].describe(y[1])}
        others = {f"other_{name}": value for name, value in described.items()}
        cka = squares[_ordered(x, y)] / scale if scale else np.nan
        lines.append({**place(selections[0], x[1], count), **others, "cka": cka, **_medians(dots, x, y)})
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


def _squared_norms(pairing: Pairing, pairs: list[_Pair], executor: Executor) -> _Taken:
    """Tasks take different rows if the products are small, or else different pairs."""
    count = pairing.count
    sizes = [8 * _width(pairing, x) * _width(pairing, y) for x, y in pairs]
    by_kernels = 8 * count**2 < min(sizes)
    if by_kernels:
        sizes = [8 * count * (count + (x == y) * _width(pairing, x)) for x, y in pairs]
    tiles: dict[int, list[_Pair]] = {}
    for pair, end in zip(pairs, itertools.accumulate(sizes), strict=True):
        tiles.setdefault(end // _TASK_BYTES, []).append(pair)
    chunks = -(-count // _CHUNK_ROWS)
    tasks = 1
    if len(tiles) == 1 and not by_kernels:
        tasks = max(min(_ALL_TASKS_BYTES // sum(sizes), chunks // _FEWEST_CHUNKS, _MOST_TASKS), 1)
    edges = [min(chunks * task // tasks * _CHUNK_ROWS, count) for task in range(tasks + 1)]
    spans = [range(*ends) for ends in itertools.pairwise(edges)]
    folds = [functools.partial(_kernels if by_kernels else _products, pairing, tile) for tile in tiles.values()]
    taken = scan_rows(pairing.selections, folds, operator.methodcaller("taken"), spans, executor)
    squares = {pair: square for some in taken for pair, square in some.squares.items()}
    return _Taken(taken[0].count, squares, {pair: dots for some in taken for pair, dots in some.dots.items()})


def _medians(dots: dict[_Pair, Floats], x: _Key, y: _Key) -> dict[str, float]:
    """Over rows, of the cosine and of ‖x − y‖ / ‖x‖. A row of zeros has neither."""
    if _ordered(x, y) not in dots:
        return {"cosine": np.nan, "distance": np.nan}
    xx, xy, yy = dots[x, x], dots[_ordered(x, y)], dots[y, y]
    with np.errstate(all="ignore"):
        values = {"cosine": xy / np.sqrt(xx * yy), "distance": np.sqrt((xx - 2 * xy + yy).clip(0) / xx)}
    finite = {name: some[np.isfinite(some)] for name, some in values.items()}
    return {name: float(np.median(some)) if len(some) else np.nan for name, some in finite.items()}


def _dots(values: dict[_Key, Floats], pairs: list[_Pair], stride: int) -> dict[_Pair, Floats]:
    alike = [(x, y) for x, y in pairs if values[x].shape == values[y].shape]
    some = {key: values[key][::stride].astype(np.float64, copy=False) for pair in alike for key in pair}
    return {(x, y): np.vecdot(some[x], some[y]) for x, y in alike}


def _width(pairing: Pairing, key: _Key) -> int:
    return pairing.selections[key[0]].width(key[1])


def _values(
    pairing: Pairing, keys: Sequence[_Key], chunk: Sequence[list[Piece]], dtype: DTypeLike
) -> dict[_Key, Floats]:
    values: dict[_Key, Any] = {}
    for side, (selection, pieces) in enumerate(zip(pairing.selections, chunk, strict=True)):
        hooks = [hook for owner, hook in keys if owner == side]
        values |= {(side, hook): rows for hook, rows in selection.values_by_hook(hooks, pieces, dtype).items()}
    return values


def _products(pairing: Pairing, pairs: list[_Pair], rows: range) -> _Products:
    """Rows are taken relative to the first one, so that subtracting their mean at the end loses no digits."""
    keys = sorted({key for pair in pairs for key in pair})
    products = {(x, y): np.zeros((_width(pairing, x), _width(pairing, y))) for x, y in pairs}
    sums = {key: np.zeros(_width(pairing, key)) for key in keys}
    origins: dict[_Key, Floats] = {}
    dots: dict[_Pair, Floats] = {}
    count = 0
    dtype = np.float32 if pairing.count * max(map(np.size, products.values())) > MANY_PRODUCTS else np.float64
    # Adding to a large product costs as much as taking it of some hundred rows.
    for chunk in pairing.chunks(rows, max(_CHUNK_ROWS, min(2 * min(map(len, sums.values())), _MOST_CHUNK_ROWS))):
        count += sum(map(len, chunk[0]))
        values = _values(pairing, keys, chunk, dtype)
        dots = _joined(dots, _dots(values, pairs, -(-pairing.count // _MEDIAN_ROWS)))
        for key, some in values.items():
            some -= origins.setdefault(key, some[0].copy())
            sums[key] += Sum.of(some).total
        for (x, y), product in products.items():
            product += values[x].T @ values[y]
    offsets = {key: total / max(count, 1) for key, total in sums.items()}
    for (x, y), product in products.items():
        product -= np.outer(offsets[x], sums[y])
    return _Products(count, {key: origins.get(key, 0) + offsets[key] for key in keys}, products, dots)


def _joined(dots: dict[_Pair, Floats], more: dict[_Pair, Floats]) -> dict[_Pair, Floats]:
    return {pair: np.append(dots.get(pair, []), more.get(pair, [])) for pair in dots | more}


def _kernels(pairing: Pairing, pairs: list[_Pair], rows: range) -> _Kernels:
    chunk = next(pairing.chunks(rows, len(rows)), None)
    if chunk is None:
        return _Kernels(0, {}, [], {})
    by_key = _values(pairing, sorted({key for pair in pairs for key in pair}), chunk, np.float64)
    dots = _dots(by_key, pairs, 1)
    kernels = {}
    for key, values in by_key.items():
        values -= values[0].copy()  # so that equal rows give exactly zero
        values -= values.mean(axis=0)
        kernels[key] = values @ values.T
    return _Kernels(len(values), kernels, pairs, dots)
