"""The files that a vector travels in: Parquet, safetensors, NumPy, and llama.cpp's control vectors in GGUF.

llama.cpp adds the tensor `direction.N` to the output of block N, counted from 0, and refuses `direction.0`. So
`direction.N` is `blocks.N.hook_resid_post`, and block 0's output cannot be steered there.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors
from numpy.typing import NDArray

from actstore.errors import UsageError, listing
from actstore.hooks import canonical, hook_name, layer_of
from actstore.stats import Floats

SUFFIXES = (".parquet", ".safetensors", ".npy", ".gguf")
ABOUT = "actstore.vector"  # the key of the metadata that holds the model and the terms, as JSON
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)

_UNREADABLE = (*MALFORMED, OSError, EOFError, RecursionError, safetensors.SafetensorError, pa.ArrowException)
_MOST_BYTES = 1 << 28
_MOST_GGUF_READS = 100_000


@dataclass(frozen=True)
class Contents:
    arrays: Mapping[str, NDArray[Any]]  # by hook, or by the names that another program gave them
    about: str | bytes | None = None  # None if actstore did not write the file
    hint: str | None = None  # the architecture that a control vector names
    means: Mapping[str, Floats] = field(default_factory=dict)  # by each hook's one name; only Parquet holds them


def write(path: Path, suffix: str, contents: Contents) -> None:
    """The file is read back, since NumPy and gguf write through `ndarray.tofile`, which hides a full disk."""
    singles = {hook: direction.astype(np.float32) for hook, direction in contents.arrays.items()}
    if suffix == ".gguf":
        _write_gguf(path, singles, str(contents.about), str(contents.hint))
    elif suffix == ".parquet":
        with path.open("wb") as file:
            pq.write_table(to_table(contents), file, write_page_checksum=True)
    elif suffix == ".safetensors":
        from safetensors.numpy import save

        path.write_bytes(save(singles, {ABOUT: str(contents.about)}))
    else:
        stacked = np.stack(list(singles.values()))
        with path.open("wb") as file:
            np.save(file, stacked if len(stacked) > 1 else stacked[0])
    try:
        _reader(suffix)(path)
    except _UNREADABLE:
        raise OSError(errno.ENOSPC, "only a part of it was written, so the disk may be full") from None


def read(path: Path) -> Contents:
    """A file with an unknown extension is read as Parquet."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise UsageError(f"{path} is larger than {_MOST_BYTES >> 20} MB, so it is not a vector. Is it a model?")
        return _reader(path.suffix.lower())(path)
    except UsageError:
        raise
    except _UNREADABLE as error:
        reason = getattr(error, "strerror", None) or "it does not hold a vector, or it is damaged"
        raise UsageError(f"Cannot read {path}: {reason}. Name a {listing(SUFFIXES[:-1])} or .gguf file.") from None


def _reader(suffix: str) -> Callable[[Path], Contents]:
    return {".safetensors": _read_safetensors, ".npy": _read_npy, ".gguf": _read_gguf}.get(suffix, _read_parquet)


def to_table(contents: Contents) -> pa.Table:
    columns: dict[str, list[Any]] = {"hook": list(contents.arrays), "direction": list(contents.arrays.values())}
    if contents.means:
        columns["mean"] = [contents.means.get(canonical(hook)) for hook in contents.arrays]
    return pa.table(columns, metadata={ABOUT: contents.about})


def from_table(table: pa.Table) -> Contents:
    def by_hook(column: str) -> dict[str, Floats]:
        lines = zip(table["hook"].to_pylist(), table[column], strict=True)
        return {hook: np.array(cell.values, np.float64) for hook, cell in lines if cell.is_valid}

    means = by_hook("mean") if "mean" in table.column_names else {}
    return Contents(by_hook("direction"), table.schema.metadata[ABOUT.encode()], means=means)


def _read_parquet(path: Path) -> Contents:
    with path.open("rb") as file:
        return from_table(pq.ParquetFile(file, page_checksum_verification=True).read())


def _read_safetensors(path: Path) -> Contents:
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)

    with safetensors.safe_open(path, "numpy") as tensors:
        names = tensors.keys()
        return Contents({name: tensors.get_tensor(name) for name in names}, (tensors.metadata() or {}).get(ABOUT))


def _read_npy(path: Path) -> Contents:
    return Contents({"the array": np.array(np.lib.format.open_memmap(path, "r"))})


def _write_gguf(path: Path, directions: Mapping[str, NDArray[np.float32]], about: str, architecture: str) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "controlvector")
    try:
        writer.add_string("controlvector.model_hint", architecture)
        writer.add_int32("controlvector.layer_count", len(directions))
        writer.add_string(ABOUT, about)
        for hook, direction in directions.items():
            writer.add_tensor(f"direction.{layer_of(hook)}", direction)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _read_gguf(path: Path) -> Contents:
    import gguf

    class Reader(gguf.GGUFReader):
        """The library reads past the end of a file, and on a damaged length it would fill the memory."""

        reads = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            self.reads += 1
            values = super()._get(offset, dtype, count, override_order)
            if len(values) < count or self.reads > _MOST_GGUF_READS:
                raise EOFError
            return values

    reader, arrays = Reader(path), {}
    for tensor in reader.tensors:
        if not (match := re.fullmatch(r"direction\.([1-9]\d{0,3})", tensor.name)):
            raise UsageError(
                f"{path} is not a control vector that llama.cpp reads: it has the tensor {tensor.name!r:.80}. Name a "
                "file whose tensors are called direction.1, direction.2 and so on."
            )
        if tensor.tensor_type.name not in ("F16", "F32", "F64"):
            raise UsageError(f"{tensor.name} in {path} has the type {tensor.tensor_type.name}. Save it as F32.")
        arrays[hook_name(int(match[1]), "resid_post")] = np.array(tensor.data)
    about, hint = (reader.get_field(key) for key in (ABOUT, "controlvector.model_hint"))
    return Contents(arrays, about and about.contents(), hint and str(hint.contents()))
