"""`similarity`: linear centred kernel alignment (CKA) between hooks, of one model or of two."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import pandas as pd
from dask.delayed import delayed

from actstore.analyze.subjects import frame, only, place, pooled, side_by_side
from actstore.errors import UsageError
from actstore.hooks import describe_hooks
from actstore.options import ANY_STORE, Address, Workers, checked
from actstore.results import Result
from actstore.runtime.executor import Executor
from actstore.stats import Floats
from actstore.store.read.pieces import Piece
from actstore.store.read.stream import Reader
from actstore.store.selection import Selection, reader_of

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
    selections = [only(dataset)] if other is None else [only(dataset), only(other)]
    if not all(reader_of(selection).per_token for selection in selections):
        selections = pooled(selections, "mean")
    readers = [reader_of(selection) for selection in selections]
    count = _common_count(readers)
    ours, theirs = ([(side, hook) for hook in readers[side].hooks] for side in (0, len(readers) - 1))
    pairs = [*zip(ours, ours, strict=True), *zip(theirs, theirs, strict=True), *itertools.product(ours, theirs)]
    squares = _squared_norms(readers, sorted({_ordered(*pair) for pair in pairs}), count, Executor(workers, address))

    lines = []
    for x, y in itertools.product(ours, theirs):
        scale = np.sqrt(squares[x, x] * squares[y, y])
        described = {"dataset": selections[-1].name, **readers[-1].describe(y[1])}
        others = {f"other_{name}": value for name, value in described.items()}
        cka = squares[_ordered(x, y)] / scale if scale else np.nan
        lines.append({**place(selections[0], x[1], count), **others, "cka": cka})
    table, notes = frame(lines), []
    if constant := [key[1] for key in (*ours, *theirs) if not squares[key, key]]:
        notes.append(f"All rows are the same at {describe_hooks(constant)}, so CKA is not defined there.")
    if any(reader.includes_first and reader.per_token for reader in readers):
        notes.append("Position 0 is included. Its rows are often so long that they bring every CKA close to 1.")
    labelled = table.assign(other_hook=[describe_hooks([hook]) for hook in table["other_hook"]])
    digest = side_by_side(labelled, ["hook"], "other_hook", "cka").round(3) if table["cka"].notna().any() else None
    return Result(table, notes=notes, digest=digest, kind="similarity")


def _ordered(x: _Key, y: _Key) -> _Pair:
    return min(x, y), max(x, y)


def _common_count(readers: Sequence[Reader]) -> int:
    for reader in readers:
        reader.require_rows()
        if not len(reader):
            raise reader.empty_error()
    if len(readers[0]) != len(readers[-1]):
        raise _mismatch(readers, f"they have {len(readers[0]):,} and {len(readers[-1]):,} rows")
    if len(readers[0]) < 2:
        raise UsageError(f"CKA needs at least 2 rows, and {readers[0].name} has 1. Select more rows.")
    return len(readers[0])


def _mismatch(readers: Sequence[Reader], how: str) -> UsageError:
    names = " and ".join(f"{reader.name} of {reader.model.name}" for reader in readers)
    step = " If the tokenizers differ, compare texts with --pool mean." if readers[0].per_token else ""
    return UsageError(
        f"CKA needs the same {'tokens' if readers[0].per_token else 'texts'} in {names}, but {how}. Extract the same "
        f"texts in the same order for both.{step}"
    )


def _squared_norms(readers: Sequence[Reader], pairs: list[_Pair], count: int, executor: Executor) -> dict[_Pair, float]:
    """‖XᵀY‖² of each pair. Tasks take different rows if the products are small, or else different pairs."""
    sizes = [8 * readers[x[0]].width(x[1]) * readers[y[0]].width(y[1]) for x, y in pairs]
    tiles: dict[int, list[_Pair]] = {}
    for pair, end in zip(pairs, itertools.accumulate(sizes), strict=True):
        tiles.setdefault(end // _TASK_BYTES, []).append(pair)
    chunks = -(-count // _CHUNK_ROWS)
    tasks = max(min(_ALL_TASKS_BYTES // sum(sizes), chunks // _FEWEST_CHUNKS, _MOST_TASKS), 1) if len(tiles) == 1 else 1
    edges = [min(chunks * task // tasks * _CHUNK_ROWS, count) for task in range(tasks + 1)]
    spans = [range(*ends) for ends in itertools.pairwise(edges)]
    if tasks == 1:
        results = leaves = [delayed(functools.partial(_whole_tile, readers, tile, count))() for tile in tiles.values()]
    else:
        leaves = [delayed(functools.partial(_products, readers, pairs, rows))() for rows in spans]
        results = [delayed(_norms)(*leaves)]
    check = functools.partial(_require_visible, readers)
    return {k: v for part in executor.compute(results, leaves, label="Scanning", check=check) for k, v in part.items()}


def _require_visible(readers: Sequence[Reader]) -> None:
    for reader in readers:
        reader.require_visible()


def _whole_tile(readers: Sequence[Reader], pairs: list[_Pair], count: int) -> dict[_Pair, float]:
    return _norms(_products(readers, pairs, range(count)))


def _norms(*parts: _Products) -> dict[_Pair, float]:
    products = functools.reduce(_Products.merge, parts).products
    return {pair: float(np.vdot(product, product)) for pair, product in products.items()}


def _products(readers: Sequence[Reader], pairs: list[_Pair], rows: range) -> _Products:
    """Rows are taken relative to the first one, so that subtracting their mean at the end loses no digits."""
    keys = sorted({key for pair in pairs for key in pair})
    widths = {key: readers[key[0]].width(key[1]) for key in keys}
    products = {(x, y): np.zeros((widths[x], widths[y])) for x, y in pairs}
    sums, origins = {key: np.zeros(widths[key]) for key in keys}, dict[_Key, Floats]()
    identity = ["token" if readers[0].per_token else "text"] if len(readers) > 1 else []
    for chunk in zip(*(_chunks(reader, rows, identity) for reader in readers), strict=True):
        if identity:
            _require_same(readers, *(reader.frame(identity, some) for reader, some in zip(readers, chunk, strict=True)))
        blocks: dict[_Key, list[Floats]] = {key: [] for key in keys}
        for side, (reader, pieces) in enumerate(zip(readers, chunk, strict=True)):
            hooks = [hook for owner, hook in keys if owner == side]
            for block in reader.blocks(hooks, pieces) if hooks else ():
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


def _chunks(reader: Reader, rows: range, columns: Sequence[str]) -> Iterator[list[Piece]]:
    """These rows of the selection, `_CHUNK_ROWS` at a time, wherever its parts begin and end."""
    counts = reader.counts()
    starts = np.cumsum(counts) - counts
    parts = np.flatnonzero((counts > 0) & (starts < rows.stop) & (starts + counts > rows.start)).tolist()
    held, done = [], rows.start
    for part, piece in zip(parts, reader.pieces(columns, parts), strict=True):
        while done < (end := min(starts[part] + len(piece), rows.stop)):
            stop = min(end, done + _CHUNK_ROWS - done % _CHUNK_ROWS)
            held.append(piece.take(slice(done - starts[part], stop - starts[part])))
            done = stop
            if done % _CHUNK_ROWS == 0 or done == rows.stop:
                yield held
                held = []


def _require_same(readers: Sequence[Reader], ours: pd.DataFrame, theirs: pd.DataFrame) -> None:
    """Imported rows may have no tokens or texts, and then only their order can be trusted."""
    one, another = (table.iloc[:, 0].astype(object) for table in (ours, theirs))
    if (differs := one.notna() & another.notna() & (one != another)).any():
        row = differs.idxmax()
        raise _mismatch(readers, f"one has {one[row]!r:.60} where the other has {another[row]!r:.60}")
