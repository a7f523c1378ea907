"""One hook's values: a sharded Zarr array whose every read is checked.

tensorstore writes the shards, but they are read here: the format fixes where each chunk lies, so a read needs no
codec pipeline, and no Zarr library can tell that a valid shard is in the wrong place.
"""

import base64
import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from actstore.errors import DamagedError
from actstore.stats import Integers
from actstore.store.layout import REPAIR, DatasetRecord, ExtractionRecord, Receipt
from actstore.store.storage import Storage

Values = NDArray[np.floating[Any]]

_SUMMED_COLUMNS = 4
_SUM_TOLERANCE = 2**-8  # of the summed magnitudes: a retried writer on other hardware rounds differently
_CRC_BYTES = 4
_CRC_OF_INTACT = 0x48674BC7  # the CRC-32C of any bytes followed by their own CRC-32C


@dataclass(frozen=True)
class HookArray:
    storage: Storage
    dataset: DatasetRecord
    extraction: ExtractionRecord
    hook: str
    receipt: Callable[[ExtractionRecord, int], Receipt]

    @property
    def width(self) -> int:
        return self.extraction.hooks[self.hook]

    @property
    def chunk_rows(self) -> int:
        return self.extraction.chunk_rows

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dataset.dtype).newbyteorder("<")

    @functools.cached_property
    def _chunk_bytes(self) -> int:
        return self.chunk_rows * self.width * self.dtype.itemsize + _CRC_BYTES

    def read(self, rows: Integers, out: Values | None = None) -> Values:
        """The given ascending rows, as stored or in the dtype of `out`. Only their chunks are fetched."""
        if out is None:
            out = np.empty((len(rows), self.width), self.dtype)
        if not len(rows):
            return out
        parts, inside = np.divmod(rows, self.dataset.shard_rows)
        chunks, within = np.divmod(inside, self.chunk_rows)
        groups = chunks // max(self.storage.request_bytes // self._chunk_bytes, 1)
        breaks = np.flatnonzero((np.diff(parts) != 0) | (np.diff(chunks) > 1) | (np.diff(groups) != 0)) + 1
        starts, stops = np.append(0, breaks), np.append(breaks, len(rows))
        firsts, counts = chunks[starts], chunks[stops - 1] - chunks[starts] + 1
        chunks -= np.repeat(firsts, stops - starts)
        requests = np.stack([parts[starts], firsts, counts, starts, stops], axis=1).tolist()

        for part, grouped in itertools.groupby(requests, key=lambda request: request[0]):
            runs = list(grouped)
            crcs = self._recorded(part, "crcs", _CRC_BYTES)
            index = _index(self.dataset.shard_rows // self.chunk_rows, len(crcs) // _CRC_BYTES, self._chunk_bytes)
            ranges = [(first * self._chunk_bytes, count * self._chunk_bytes) for _, first, count, _, _ in runs]
            key = self.extraction.shard_key(self.hook, part)
            contents = self.storage.read_ranges(key, [(-len(index), len(index)), *ranges])
            if (found := next(contents)) != index:
                raise self._damaged(part, "cut short or damaged" if found else "missing or empty")
            for (_, first, count, start, stop), content in zip(runs, contents, strict=True):
                values, found = self._decode(part, content, count)
                if found != crcs[first * _CRC_BYTES : (first + count) * _CRC_BYTES]:
                    self._require_alike(part, first, values)
                if stop - start == count * self.chunk_rows:
                    convert(values, out[start:stop].reshape(values.shape))
                else:
                    convert(values[chunks[start:stop], within[start:stop]], out[start:stop])
        return out

    def _decode(self, part: int, content: bytes, count: int) -> tuple[Values, bytes]:
        """Consecutive chunks as a (count, chunk_rows, width) view that steps over their CRCs, and those CRCs."""
        size, item = self._chunk_bytes, self.dtype.itemsize
        if len(content) != count * size:
            raise self._damaged(part, "cut short")
        chunks = np.frombuffer(content, np.uint8).reshape(count, size)
        for chunk in chunks:
            if google_crc32c.value(chunk) != _CRC_OF_INTACT:
                raise self._damaged(part, "corrupt: a chunk fails its CRC")
        shape, strides = (count, self.chunk_rows, self.width), (size, self.width * item, item)
        return np.ndarray(shape, self.dtype, content, strides=strides), chunks[:, -_CRC_BYTES:].tobytes()

    def _require_alike(self, part: int, first: int, values: Values) -> None:
        """Intact chunks that are not the receipt's pass only as the same values, computed again by another writer."""
        corner = np.nan_to_num(values[:, :, :_SUMMED_COLUMNS].astype(np.float64))  # the last chunk ends in NaN
        columns = corner.shape[2]
        sums = np.frombuffer(self._recorded(part, "sums", 4 * columns), "<f4").reshape(-1, columns)
        gaps = np.abs(corner.sum(axis=1) - sums[first : first + len(values)])
        if self.dataset.is_imported or (gaps > _SUM_TOLERANCE * np.abs(corner).sum(axis=1)).any():
            raise self._damaged(part, "not the shard that was written there")

    def _recorded(self, part: int, field: str, bytes_a_chunk: int) -> bytes:
        recorded = getattr(self.receipt(self.extraction, part), field)
        with contextlib.suppress(KeyError, ValueError):
            content = base64.b64decode(recorded[self.hook])
            if len(content) == -(-len(self.dataset.rows_of(part)) // self.chunk_rows) * bytes_a_chunk:
                return content
        raise DamagedError(f"{self.storage.url(self.extraction.receipt_key(part))} is damaged. {REPAIR}")

    def _damaged(self, part: int, how: str) -> DamagedError:
        return DamagedError(f"{self.storage.url(self.extraction.shard_key(self.hook, part))} is {how}. {REPAIR}")


@functools.lru_cache(maxsize=64)
def _index(slots: int, chunks: int, chunk_bytes: int) -> bytes:
    """The end of a shard whose first `chunks` chunks lie in order and without gaps."""
    entries = np.full((slots, 2), 2**64 - 1, "<u8")
    entries[:chunks, 0] = np.arange(chunks) * chunk_bytes
    entries[:chunks, 1] = chunk_bytes
    return entries.tobytes() + int(google_crc32c.value(entries.tobytes())).to_bytes(_CRC_BYTES, "little")


def chunk_crcs(shard: Values, chunk_rows: int) -> str:
    """What a receipt holds of a shard: the CRC of each chunk, the last one filled up as it is stored."""
    chunks = [shard[start : start + chunk_rows] for start in range(0, len(shard), chunk_rows)]
    chunks[-1] = np.pad(chunks[-1], ((0, -len(shard) % chunk_rows), (0, 0)), constant_values=np.nan)
    crcs = [google_crc32c.value(chunk.tobytes()) for chunk in chunks]
    return base64.b64encode(np.array(crcs, "<u4").tobytes()).decode()


def chunk_sums(shard: Values, chunk_rows: int) -> str:
    """For when the CRCs differ: the sums of the first few columns over each chunk."""
    corner = shard[:, :_SUMMED_COLUMNS].astype(np.float64)
    sums = np.add.reduceat(corner, np.arange(0, len(shard), chunk_rows))
    return base64.b64encode(sums.astype("<f4").tobytes()).decode()


def convert(source: Values, target: Values) -> None:
    """Copy finite values into `target`, exactly. From float16 this is three times as fast as NumPy's cast."""
    if source.dtype != np.float16 or target.dtype == np.float16:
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
