"""The values of several hooks in one file, for someone who has no store. It is written a slab of rows at a time."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from actstore.results import VALUE_SUFFIXES, free_name
from actstore.store.format.arrays import Values
from actstore.store.read.pieces import Piece, joined
from actstore.version import __version__

if TYPE_CHECKING:
    from actstore.store.selection import Selection

EXPORT_SUFFIXES = (*VALUE_SUFFIXES, ".parquet")
SLAB_VALUES = 8 << 20  # over all hooks


@dataclass(frozen=True)
class Slab:
    """Some rows, with their values at all the hooks or at one."""

    values: dict[str, Values]
    table: pa.Table | None = None  # their columns, if those were asked for


@dataclass(frozen=True)
class Export:
    """Rows of a selection, in the order in which they are to be saved."""

    selection: Selection
    counts: Mapping[str, int]  # of the rows at each hook
    slabs: Callable[[bool], Iterator[Slab]]  # with their tables, or without
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, selection: Selection, dtype: np.dtype[Any]) -> Export:
        """All its rows, in their order."""
        selection.require_complete()

        def slabs(with_tables: bool) -> Iterator[Slab]:
            columns = listed_columns(selection) if with_tables else []
            for piece in slab_pieces(selection, columns):
                table = table_of(piece, columns) if with_tables else None
                yield Slab(values_of(selection, piece, dtype), table)

        return cls(selection, dict.fromkeys(selection.hooks, selection.require_some()), slabs, dtype)

    def write(self, path: Path, metadata: Mapping[bytes, bytes] | None = None) -> None:
        """Write the file that the path's suffix names. Only Parquet keeps `metadata`."""
        match path.suffix.lower():
            case ".npy":
                self._write_npy(path)
            case ".safetensors":
                self._write_safetensors(path)
            case _:
                self._write_parquet(path, metadata or {})

    def _shape(self, hook: str) -> tuple[int, int]:
        return self.counts[hook], self.selection.width(hook)

    def _identity(self) -> dict[str, str]:
        """Which model the values come from, without a path of this machine."""
        model = self.selection.model
        name = PurePosixPath(model.name).name if model.name.startswith("/") else model.pinned
        return {"model": name, "weights": model.weights or "", "actstore": __version__}

    def _write_npy(self, path: Path) -> None:
        hook = self.selection.only_hook()
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self._shape(hook)}
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for slab in self.slabs(False):
                file.write(slab.values[hook].data)

    def _write_safetensors(self, path: Path) -> None:
        """The library needs whole tensors in memory. The format is a header in JSON, and then each tensor's bytes."""
        header: dict[str, Any] = {"__metadata__": self._identity()}
        places = {}
        end = 0
        for hook in self.counts:
            rows, width = self._shape(hook)
            places[hook] = end
            end += rows * width * self.dtype.itemsize
            type_name = f"F{8 * self.dtype.itemsize}"
            header[hook] = {"dtype": type_name, "shape": [rows, width], "data_offsets": [places[hook], end]}
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)  # so that a reader can map the tensors
        with path.open("wb") as file:
            start = file.write(len(encoded).to_bytes(8, "little") + encoded)
            for slab in self.slabs(False):
                for hook, values in slab.values.items():
                    file.seek(start + places[hook])
                    places[hook] += file.write(values.data)

    def _write_parquet(self, path: Path, metadata: Mapping[bytes, bytes]) -> None:
        import pyarrow.parquet as pq

        tables = map(self._with_values, self.slabs(True))
        first = next(tables)
        labels = first.column_names[: -len(self.counts)]
        # Without Arrow's own schema, a text that many rows share is read back as a string like any other.
        how = {"store_schema": False, "use_dictionary": labels, "write_statistics": labels}
        with path.open("wb") as file, pq.ParquetWriter(file, first.schema, **how) as writer:
            writer.add_key_value_metadata({**metadata, b"actstore.model": json.dumps(self._identity())})
            for table in itertools.chain([first], tables):
                writer.write_table(table)

    def _with_values(self, slab: Slab) -> pa.Table:
        """A slab's table with a column of lists for each hook. It is NULL at a hook that the slab is not about."""
        assert slab.table is not None
        names = slab.table.column_names
        table = slab.table.rename_columns(
            [free_name(n, [*names, *self.counts]) if n in self.counts else n for n in names]
        )
        for hook in self.counts:
            if hook in slab.values:
                values = slab.values[hook]
                starts = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
                lists = pa.ListArray.from_arrays(starts, values.ravel())
            else:
                lists = pa.nulls(len(table), pa.list_(pa.from_numpy_dtype(self.dtype)))
            table = table.append_column(hook, lists)
        return table


def listed_columns(selection: Selection) -> list[str]:
    """A token's row leaves its sequence's text out, which would be repeated for every token."""
    return [name for name in selection.columns if name != "text" or not selection.per_token]


def slab_rows(selection: Selection) -> int:
    return max(SLAB_VALUES // sum(map(selection.width, selection.hooks)), 1)


def slab_pieces(selection: Selection, columns: Sequence[str]) -> Iterator[Piece]:
    most = slab_rows(selection)
    for piece in joined(selection.pieces(columns)):
        yield from (piece.take(slice(start, start + most)) for start in range(0, len(piece), most))


def table_of(piece: Piece, columns: Sequence[str]) -> pa.Table:
    """A long text that many tokens share is held once. Every piece of a selection gives the same schema."""
    table = piece.columns.table(columns, shared=piece.columns.texts_among(columns))
    texts = (pa.string(), pa.large_string())
    encoded = [column.dictionary_encode() if column.type in texts else column for column in table.columns]
    shared = pa.dictionary(pa.int32(), pa.large_string())
    return pa.table([c.cast(shared) if pa.types.is_dictionary(c.type) else c for c in encoded], table.column_names)


def values_of(selection: Selection, piece: Piece, dtype: np.dtype[Any]) -> dict[str, Values]:
    return selection.values_by_hook(selection.hooks, [piece], dtype)
