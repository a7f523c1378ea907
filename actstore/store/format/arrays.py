"""One hook's values: a sharded Zarr array whose every read is checked.

The format fixes where each chunk lies, so neither a read nor a write needs a codec pipeline. A Zarr library could not
do the reading: it cannot hold a chunk's CRC against the part's receipt, which shows a valid shard in the wrong place.
"""

import base64
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import google_crc32c
import numpy as np
from numpy.typing import DTypeLike, NDArray

from actstore.errors import DamagedError, UsageError, flag
from actstore.stats import Integers
from actstore.storage import Content, Range, Request, Storage
from actstore.store.format.layout import SCALE_BYTES, DatasetRecord, ExtractionRecord, Receipt

Values = NDArray[np.floating[Any]]
Stored = NDArray[Any]  # rows as they lie in a shard: floats, or int8 with each row's scale
T = TypeVar("T")

_SUMMED_COLUMNS = 4
_SUM_TOLERANCE = 2**-8  # of the summed magnitudes: a retried writer on other hardware rounds differently
_INT8_SUM_TOLERANCE = 2**-6  # and may then round a value to the next integer
_CACHED_VALUES = 1 << 19  # they stay in the processor's cache, and the GIL seldom changes hands
_CRC_BYTES = 4
_CRC_OF_INTACT = 0x48674BC7  # the CRC-32C of any bytes followed by their own CRC-32C
_KEPT_CRC_BYTES = 256 << 20  # two billion rows, so that a shuffled epoch reads each receipt once


@dataclass(frozen=True)
class Read(Generic[T]):
    """Ascending rows of an array. `into` is an array to fill, or the dtype of a new one; `tag` is the caller's own.

    As int8, the rows come as they are stored.
    """

    array: "HookArray"
    rows: Integers
    into: Values | DTypeLike
    tag: T


class _Run(NamedTuple):
    """Chunks of one shard that are checked and converted together, and the rows of a read that lie in them."""

    part: int
    chunks: Integers  # ascending
    ranges: list[Range]  # of the shard, one for each stretch of neighbouring chunks
    rows: slice  # of the read
    places: Integers  # of those rows, among all that the chunks hold
    opens: bool  # its shard is new to the array, so the receipt and the shard's index are fetched before it


def read_all(storage: Storage, reads: Iterable[Read[T]]) -> Iterator[tuple[T, Values]]:
    """The values of each read, in order. The requests of later reads overlap with those of earlier ones."""
    opened: set[tuple[int, int]] = set()
    plans, ahead = itertools.tee((read, read.array._plan(read.rows, opened)) for read in reads)
    answers = storage.read_many(request for read, runs in ahead for request in read.array._requests(runs))
    for read, runs in plans:
        array, into = read.array, read.into
        out = into if isinstance(into, np.ndarray) else array.empty(len(read.rows), into)
        for run in runs:
            if run.opens:
                array._open(run.part, next(answers), next(answers))
                opened.discard((id(array), run.part))
            contents = [next(answers) or b"" for _ in run.ranges]
            array._fill(run, contents[0] if len(contents) == 1 else b"".join(contents), out[run.rows])
        yield read.tag, out


@dataclass(frozen=True)
class HookArray:
    storage: Storage
    dataset: DatasetRecord
    extraction: ExtractionRecord
    hook: str
    _crcs: dict[int, bytes] = field(default_factory=dict, compare=False, repr=False)  # from the receipts, by part

    @functools.cached_property
    def width(self) -> int:
        return self.extraction.hooks[self.hook]

    @functools.cached_property
    def chunk_rows(self) -> int:
        return self.extraction.chunk_rows

    @functools.cached_property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dataset.dtype_of(self.extraction, self.hook)).newbyteorder("<")

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type of floats that holds the values."""
        return np.dtype(np.float32) if self._standard else self.stored_dtype

    @functools.cached_property
    def _standard(self) -> tuple[Values, Values] | None:
        standard = self.extraction.standards.get(self.hook)
        return None if standard is None else standard.arrays()

    def empty(self, rows: int, dtype: DTypeLike) -> Stored:
        return np.empty((rows, self.width + SCALE_BYTES * (np.dtype(dtype) == np.int8)), dtype)

    @functools.cached_property
    def _chunk_bytes(self) -> int:
        return self.chunk_rows * self.dataset.row_bytes(self.extraction, self.hook) + _CRC_BYTES

    def read(self, rows: Integers, out: Values | None = None) -> Values:
        """The given ascending rows, in `dtype` or in that of `out`. Only their chunks are fetched."""
        ((_, values),) = read_all(self.storage, [Read(self, rows, self.dtype if out is None else out, None)])
        return values

    def lengths(self, stored: Stored) -> NDArray[np.float32]:
        """The length of each of these rows, which are as they are stored."""
        if stored.dtype == np.float32:
            return np.asarray(np.sqrt(np.vecdot(stored, stored)))
        lengths = np.empty(len(stored), np.float32)
        values = np.empty((max(_CACHED_VALUES // self.width, 1), self.width), np.float32)
        for start in range(0, len(stored), len(values)):
            some = values[: len(stored) - start]
            self._convert(stored[start : start + len(some)], some)
            np.vecdot(some, some, out=lengths[start : start + len(some)])
        return np.sqrt(lengths)

    def part_lengths(self, part: int) -> NDArray[np.float32]:
        rows = self.dataset.rows_of(part)
        return self.lengths(self.read(np.arange(rows.start, rows.stop), self.empty(len(rows), self.stored_dtype)))

    def _plan(self, rows: Integers, opened: set[tuple[int, int]]) -> list[_Run]:
        """`opened` has the shards that earlier runs are about to open."""
        if not len(rows):
            return []
        of_rows, inside_chunk = np.divmod(rows, self.chunk_rows)
        is_new = np.diff(of_rows, prepend=-1) != 0
        starts = np.flatnonzero(is_new)  # of each chunk's rows
        places = (np.cumsum(is_new) - 1) * self.chunk_rows + inside_chunk
        parts, chunks = np.divmod(of_rows[starts], self.dataset.shard_rows // self.chunk_rows)
        rank_in_part = np.arange(len(parts)) - np.searchsorted(parts, parts)
        begins_run = rank_in_part % max(self.storage.request_bytes // self._chunk_bytes, 1) == 0
        stretches = np.flatnonzero(begins_run | (np.diff(chunks, prepend=-2) != 1))
        offsets = chunks[stretches] * self._chunk_bytes
        sizes = np.diff(stretches, append=len(chunks)) * self._chunk_bytes
        ranges = list(zip(offsets.tolist(), sizes.tolist(), strict=True))
        edges = np.append(np.flatnonzero(begins_run), len(chunks))
        bounds = np.stack([edges, np.searchsorted(stretches, edges), np.append(starts, len(rows))[edges]], axis=1)
        runs = []
        for (first, first_range, start), (last, last_range, stop) in itertools.pairwise(bounds.tolist()):
            part = int(parts[first])
            opens = part not in self._crcs and (id(self), part) not in opened
            if opens:
                opened.add((id(self), part))
            own = places[start:stop] - first * self.chunk_rows
            runs.append(_Run(part, chunks[first:last], ranges[first_range:last_range], slice(start, stop), own, opens))
        return runs

    def _requests(self, runs: Iterable[_Run]) -> Iterator[Request]:
        index_bytes = _index_bytes(self.dataset.shard_rows // self.chunk_rows)
        for run in runs:
            key = self.extraction.shard_key(self.hook, run.part)
            if run.opens:
                yield Request(self.extraction.receipt_key(run.part))
                yield Request(key, (-index_bytes, index_bytes))
            for span in run.ranges:
                yield Request(key, span)

    def _open(self, part: int, receipt: Content | None, index: Content | None) -> None:
        crcs, slots = self._recorded(part, receipt, "crcs", _CRC_BYTES), self.dataset.shard_rows // self.chunk_rows
        if not index:
            raise self._damaged(part, "missing or empty")
        if len(index) != _index_bytes(slots) or index != _index(slots, len(crcs) // _CRC_BYTES, self._chunk_bytes):
            raise self._damaged(part, "cut short or damaged")
        if len(self._crcs) * len(crcs) > _KEPT_CRC_BYTES:
            self._crcs.clear()
        self._crcs[part] = crcs

    def _fill(self, run: _Run, content: Content, target: Values) -> None:
        values, crcs = self._decode(run.part, content, len(run.chunks))
        expected = self._crcs.get(run.part) or self._recorded(run.part, self._receipt(run.part), "crcs", _CRC_BYTES)
        if crcs != np.frombuffer(expected, "<u4")[run.chunks].tobytes():
            self._require_alike(run.part, run.chunks, values)
        if len(target) == len(run.chunks) * self.chunk_rows:
            self._convert(values, target.reshape(*values.shape[:2], -1))
        else:
            self._convert(values[np.divmod(run.places, self.chunk_rows)], target)

    def _convert(self, stored: Stored, target: Stored) -> None:
        if self._standard is None or target.dtype == np.int8:
            convert(stored, target)
            return
        mean, deviation = self._standard
        values = target if target.dtype == np.float32 else np.empty(target.shape, np.float32)
        values[...] = stored[..., :-SCALE_BYTES]
        values *= stored[..., -SCALE_BYTES:].copy().view("<f4")
        values *= deviation
        values += mean
        if values is not target:
            convert(values, target)

    def _decode(self, part: int, content: Content, count: int) -> tuple[Values, bytes]:
        """Consecutive chunks as a (count, chunk_rows, width) view that steps over their CRCs, and those CRCs."""
        size, item = self._chunk_bytes, self.stored_dtype.itemsize
        if len(content) != count * size:
            raise self._damaged(part, "cut short")
        chunks = np.frombuffer(content, np.uint8).reshape(count, size)
        for chunk in chunks:
            if google_crc32c.value(chunk) != _CRC_OF_INTACT:
                raise self._damaged(part, "corrupt: a chunk fails its CRC")
        width = self.extraction.stored_width(self.hook)
        values = np.ndarray((count, self.chunk_rows, width), self.stored_dtype, content, 0, (size, width * item, item))
        return values, chunks[:, -_CRC_BYTES:].tobytes()

    def _require_alike(self, part: int, chunks: Integers, values: Values) -> None:
        """Intact chunks that are not the receipt's pass only as the same values, computed again by another writer."""
        corner = np.nan_to_num(values[:, :, : min(self.width, _SUMMED_COLUMNS)].astype(np.float64))  # NaN pads it
        columns = corner.shape[2]
        sums = np.frombuffer(self._recorded(part, self._receipt(part), "sums", 4 * columns), "<f4").reshape(-1, columns)
        gaps = np.abs(corner.sum(axis=1) - sums[chunks])
        tolerance = _INT8_SUM_TOLERANCE if self._standard else _SUM_TOLERANCE
        if self.dataset.is_imported or not (gaps <= tolerance * np.abs(corner).sum(axis=1)).all():
            raise self._damaged(part, "not the shard that was written there")

    def _receipt(self, part: int) -> bytes | None:
        return self.storage.read(self.extraction.receipt_key(part))

    def _recorded(self, part: int, receipt: Content | None, field: str, bytes_a_chunk: int) -> bytes:
        key, advice = self.extraction.receipt_key(part), self.dataset.repair_advice
        recorded = getattr(
            Receipt.of_part(self.storage, key, None if receipt is None else bytes(receipt), part, advice), field
        )
        with contextlib.suppress(KeyError, ValueError):
            content = base64.b64decode(recorded[self.hook])
            if len(content) == -(-len(self.dataset.rows_of(part)) // self.chunk_rows) * bytes_a_chunk:
                return content
        raise DamagedError(f"{self.storage.url(key)} is damaged. {advice}")

    def _damaged(self, part: int, how: str) -> DamagedError:
        url = self.storage.url(self.extraction.shard_key(self.hook, part))
        return DamagedError(f"{url} is {how}. {self.dataset.repair_advice}")


def _index_bytes(slots: int) -> int:
    return 16 * slots + _CRC_BYTES


@functools.lru_cache(maxsize=64)
def _index(slots: int, chunks: int, chunk_bytes: int) -> bytes:
    """The end of a shard whose first `chunks` chunks lie in order and without gaps."""
    entries = np.full((slots, 2), 2**64 - 1, "<u8")
    entries[:chunks, 0] = np.arange(chunks) * chunk_bytes
    entries[:chunks, 1] = chunk_bytes
    return entries.tobytes() + int(google_crc32c.value(entries.tobytes())).to_bytes(_CRC_BYTES, "little")


def encode_shard(values: Stored, shard_rows: int, chunk_rows: int, crcs: bytearray) -> Iterator[Content]:
    """Yield a shard in pieces, and add each chunk's CRC to `crcs`.

    A CRC holds the GIL. So each is taken only when its chunk is about to be written, which lets go of it again.
    """
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    filler = 0 if values.dtype == np.int8 else np.nan
    for start in range(0, len(values), chunk_rows):
        chunk = values[start : start + chunk_rows]
        if len(chunk) < chunk_rows:
            chunk = np.pad(chunk, ((0, chunk_rows - len(chunk)), (0, 0)), constant_values=filler)
        content = chunk.reshape(-1).view(np.uint8)
        crc = int(google_crc32c.value(content)).to_bytes(_CRC_BYTES, "little")
        crcs += crc
        yield content.data
        yield crc
    yield _index(shard_rows // chunk_rows, len(crcs) // _CRC_BYTES, chunk_rows * values[0].nbytes + _CRC_BYTES)


def chunk_sums(shard: Stored, chunk_rows: int) -> str:
    """For when the CRCs differ: the sums of the first few columns over each chunk."""
    corner = shard[:, :_SUMMED_COLUMNS].astype(np.float64)
    sums = np.add.reduceat(corner, np.arange(0, len(shard), chunk_rows))
    return base64.b64encode(sums.astype("<f4").tobytes()).decode()


@contextlib.contextmanager
def refusing_overflow() -> Iterator[None]:
    """Around a cast, which would turn a value that float16 cannot hold into infinity."""
    try:
        with np.errstate(over="raise"):
            yield
    except FloatingPointError:
        raise UsageError(f"A value is too large for float16. Read with {flag('dtype', 'float32')}.") from None


def convert(source: Values, target: Values) -> None:
    """Copy finite values into `target`, exactly. From float16 this is three times as fast as NumPy's cast."""
    if source.dtype != np.float16 or target.dtype == np.float16:
        with refusing_overflow():
            target[...] = source
        return
    # Put the sign, exponent and fraction where a float32 has them; the product then corrects the exponent's bias.
    bits = target.view(np.int32) if target.dtype == np.float32 else np.empty(source.shape, np.int32)
    bits[...] = source.view(np.int16)
    bits <<= 13
    bits &= ~0x70000000
    widened = bits.view(np.float32)
    widened *= np.float32(2.0**112)
    if target.dtype != np.float32:
        target[...] = widened
