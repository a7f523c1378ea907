"""`import`: arrays that were made elsewhere become a dataset, a part at a time."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from actstore.background import map_ahead
from actstore.errors import UsageError, flag
from actstore.extract.limits import FirstPosition, check_shard_rows
from actstore.extract.plan.plans import make_plan
from actstore.extract.register import Work, describe, refuse_other_origin
from actstore.hooks import layer_of
from actstore.inputs import read_table
from actstore.models import find_model
from actstore.options import Count, Inputs, Location, checked
from actstore.records import ModelRecord
from actstore.results import Result
from actstore.runtime import progress
from actstore.stats import Integers
from actstore.storage import open_storage
from actstore.store import (
    Dataset,
    Dtype,
    ExtractionRecord,
    Standard,
    Stored,
    Values,
    check_model,
    check_name,
    damaged_parts,
    is_intact,
    stored_model,
    write_mark,
    write_part,
)

_BATCH = 16_384
_CHECKED_VALUES = 1 << 18
_SAMPLE_ROWS = 1024
_FIRST_ROWS = (
    "Each sequence's first row counts as position 0, which analyses leave out because it usually is the BOS token. "
    f"If the rows were saved without it, import them under another {flag('name')} with {flag('first_position', 1)}."
)


@checked
def import_activations(
    store: Location,
    array: Inputs,
    *,
    name: str,
    hook: str,
    model: Location,
    metadata: Inputs = None,
    lengths: Inputs = None,
    first_position: FirstPosition = 0,
    encoding: str = "utf-8",
    dtype: Dtype | None = None,
    shard_rows: Count | None = None,
) -> Result:
    """Store activations that were made elsewhere.

    The array is read twice, one part at a time: once to check it and once to write it. Repeating the command resumes
    it, or rewrites damaged parts. With another array and another hook, it adds that hook to the dataset.

    Args:
        store: A folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX. It is created if it does not exist.
        array: A .npy file of shape (rows, width) or (sequences, positions, width). In Python also an array.
        name: The dataset's name.
        hook: The TransformerLens name of the hook that the values come from, such as blocks.7.hook_resid_post.
        model: The model that computed the values. It is never downloaded.
        metadata: A table with one row per sequence. Its column `text`, if it has one, is the sequence's text.
        lengths: A .npy file with the number of rows of each sequence. In a 3-D array, any later rows are padding.
            Without it, each row of a 2-D array is a sequence of its own.
        first_position: The position of each sequence's first row. Give 1 if the rows were saved
            without position 0 (the BOS token), so that analyses do not leave out the first real token.
        encoding: The text encoding of the metadata.
        dtype: The type in which values are stored. Default: float16 for a float16 array, and otherwise float32.
            int8 takes one byte a value, and changes a row of the residual stream by about 0.6%.
        shard_rows: The number of rows in a shard. At most 2^28 for a multiple of 32. Default: chosen from the array's
            width.

    Examples:
        actstore import other rows.npy --name stories --hook blocks.3.hook_resid_post --model my-model
            --metadata stories.csv
    """
    check_name(name, "dataset")
    check_name(hook, "hook")
    if encoding != "utf-8" and not isinstance(metadata, str | Path):
        raise UsageError(f"{flag('encoding')} is that of a {flag('metadata')} file, and none is given. Leave it out.")
    storage = open_storage(store)
    stores_model = stored_model(storage)
    identity = _identify(str(model), hook)
    if stores_model:
        check_model(storage, stores_model, identity)
    stored = Dataset.load(storage, stores_model, name) if stores_model else None
    if stored:
        refuse_other_origin(stored.record, is_import=True)
    else:
        check_shard_rows(shard_rows)
    rows = _Arrays(array, lengths, dtype)
    if first_position and rows.counts is None:
        raise UsageError(
            f"{flag('first_position')} needs several rows per sequence. Give {flag('lengths')}, or leave it out."
        )
    with make_plan(_sequences(rows, metadata, encoding), rows.counts is not None) as plan:
        keep = "pooled" if rows.counts is None else "all"
        record = describe(
            plan,
            identity,
            name=name,
            keep=keep,
            mean_has_first=False,
            dtype=dtype or rows.dtype,
            precision="imported",
            documents=plan.sequences,
            shard_rows=shard_rows or (stored.record.shard_rows if stored else plan.shard_rows(rows.width, keep)),
            settings={"first_position": first_position} if first_position else {},
        )
        work = Work.find(storage, identity, plan, record, stored, {hook: rows.width}, rows.digest())
        work.require_room()
        work = work.with_standards(lambda extraction: {hook: rows.standard()})
        dataset = work.enter([])
    for extraction in work.extractions:
        _write(dataset, extraction, rows, sorted(set(range(record.parts)) - dataset.finished_parts(extraction)))
        write_mark(dataset, extraction)
    notes = [_FIRST_ROWS] if record.per_token and not first_position else []
    if not work.extractions:
        extraction, _ = dataset.source(hook)
        if damaged := _mend(dataset, extraction, rows):
            notes.append(f"Damaged parts that were written again: {damaged:,}.")
    return Result([{"dataset": name, "sequences": record.sequences, "rows": record.rows, "hook": hook}], notes=notes)


def _write(dataset: Dataset, extraction: ExtractionRecord, rows: "_Arrays", parts: list[int]) -> None:
    (hook,) = extraction.hooks
    with progress(f"Importing {dataset.name}", len(parts), "parts") as advance:
        for part in parts:
            values = rows.stored(dataset.record.rows_of(part), extraction.standards.get(hook))
            write_part(dataset, extraction, part, {hook: values})
            advance(1)


def _mend(dataset: Dataset, extraction: ExtractionRecord, rows: "_Arrays") -> int:
    """Write the damaged parts of a complete import again, and return their number."""
    record = dataset.record
    tables = (part for part in range(record.parts) if not is_intact(dataset.storage, record.table_key("rows", part)))
    damaged = sorted({*damaged_parts(dataset, extraction), *tables})
    _write(dataset, extraction, rows, damaged)
    return len(damaged)


def _identify(name: str, hook: str) -> ModelRecord:
    """The model's full identity if its files are at hand, else its name."""
    try:
        model = find_model(name, download=False)
    except UsageError:
        return ModelRecord(name=name)
    if (layer_of(hook) or 0) >= model.layers:
        raise UsageError(
            f"{name} has layers 0-{model.layers - 1}, so it has no {hook}. Check {flag('hook')} and {flag('model')}."
        )
    return model.record


def _open(source: Any) -> Any:
    """An array that can be sliced. A file is mapped anew each time, so that what was read does not stay in memory."""
    try:
        if isinstance(source, str | Path):
            return np.lib.format.open_memmap(Path(source).expanduser(), mode="r")
        return source if hasattr(source, "shape") else np.asarray(source)
    except FileNotFoundError:
        raise UsageError(f"There is no file {source}. Check the path.") from None
    except (OSError, ValueError, EOFError) as error:
        what = f"{source} as a .npy file" if isinstance(source, str | Path) else "that as an array"
        raise UsageError(f"Cannot read {what}: {error!s:.200}. Give one array, as numpy.save writes it.") from None


def _as_numpy(values: Any) -> np.ndarray[Any, Any]:
    if hasattr(values, "detach"):  # a torch tensor, which may be on a GPU or of a type that NumPy lacks
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    return np.asarray(values)


class _Arrays:
    """The rows of a 2-D array, or of a 3-D one without its padding."""

    def __init__(self, source: Any, lengths: Any, dtype: Dtype | None) -> None:
        self._source = source
        array = _open(self._source)
        self._shape = tuple(array.shape)
        if len(self._shape) not in (2, 3) or 0 in self._shape:
            raise UsageError(
                f"The array's shape is {self._shape}. Give (rows, width) or (sequences, positions, width)."
            )
        kind = _as_numpy(array[:1]).dtype
        if kind.kind != "f":
            raise UsageError(f"The array holds {kind}, and activations are floats. Check that it is the right one.")
        usual: Dtype = "float16" if kind.itemsize == 2 else "float32"
        self.dtype: Dtype = usual if dtype in (None, "int8") else dtype or usual  # in which it is read
        self.width: int = self._shape[-1]
        self.counts = self._counts(lengths)
        self.sequences: int = self._shape[0] if self.counts is None else len(self.counts)
        self._ends = np.arange(1, self.sequences + 1) if self.counts is None else np.cumsum(self.counts)

    def _counts(self, lengths: Any) -> Integers | None:
        if lengths is None:
            return np.full(self._shape[0], self._shape[1]) if len(self._shape) == 3 else None
        counts = _as_numpy(_open(lengths))
        if counts.ndim != 1 or counts.dtype.kind not in "iu" or not len(counts) or counts.min() < 1:
            raise UsageError(
                f"{flag('lengths')} must be a list of whole numbers of 1 or more. Give one for each sequence."
            )
        fits = counts.max() <= self._shape[0] and counts.sum() == self._shape[0]  # a sum of huge ones wraps around
        if len(self._shape) == 3:
            fits = len(counts) == self._shape[0] and counts.max() <= self._shape[1]
        if not fits:
            raise UsageError(
                f"{len(counts):,} lengths that sum to {counts.sum():,}, the longest {counts.max():,}, do not fit an "
                f"array of shape {self._shape}. Check that both files come from one run."
            )
        return counts.astype(np.int64)

    def read(self, rows: range) -> Values:
        array = _open(self._source)
        if self.counts is None or len(self._shape) == 2:
            values = _as_numpy(array[rows.start : rows.stop])
        else:
            numbers = np.arange(rows.start, rows.stop)
            owners = np.searchsorted(self._ends, numbers, side="right")
            positions = numbers - (self._ends[owners] - self.counts[owners])
            values = _as_numpy(array[owners[0] : owners[-1] + 1])[owners - owners[0], positions]
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(values, self.dtype)

    def standard(self) -> Standard:
        """Of rows from all over the array."""
        import torch

        from actstore.extract.run.quantising import Calibration

        starts = np.unique(np.linspace(0, self._ends[-1] - 1, _SAMPLE_ROWS).astype(int)).tolist()
        calibration = Calibration()
        calibration.add(torch.from_numpy(np.concatenate([self.read(range(row, row + 1)) for row in starts])))
        return calibration.standard()

    def stored(self, rows: range, standard: Standard | None) -> Stored:
        if standard is None:
            return self.read(rows)
        import torch

        from actstore.extract.run.quantising import Quantiser

        return Quantiser(standard, torch.device("cpu"))(torch.tensor(self.read(rows))).numpy()

    def digest(self) -> str:
        """Of the values as they will be stored. Refuses what cannot be."""
        digest = hashlib.sha256()
        every = range(int(self._ends[-1]))
        step = max(_CHECKED_VALUES // self.width, 1)
        with progress("Checking the array", len(every), "rows") as advance:
            for values in map_ahead(self._finite, (every[start : start + step] for start in every[::step]), 1):
                digest.update(values.data)
                advance(len(values))
        return digest.hexdigest()[:32]

    def _finite(self, rows: range) -> Values:
        values = self.read(rows)
        exponent = np.array(np.inf, values.dtype).view(f"u{values.itemsize}")  # quicker than isfinite of float16
        if (values.view(exponent.dtype) & exponent).max() == exponent:
            raise UsageError(
                f"Row {rows[np.isfinite(values).all(axis=1).argmin()]:,} has a value that {self.dtype} cannot hold: it "
                "is too large, or not a number. Correct the array or, if the value is only large, use "
                f"{flag('dtype', 'float32')}."
            )
        return values


def _sequences(rows: _Arrays, metadata: Any, encoding: str) -> Iterator[tuple[pa.Table, dict[str, Any]]]:
    blank = (pa.table({"text": pa.nulls(min(_BATCH, rows.sequences - n))}) for n in range(0, rows.sequences, _BATCH))
    done = 0
    for table in blank if metadata is None else read_table(metadata, encoding=encoding):
        numbers, done = np.arange(done, done + len(table)), done + len(table)
        if done > rows.sequences:
            continue  # only to count them
        theirs = dict(zip(table.column_names, table.columns, strict=True))
        text = next((name for name in theirs if name.lower() == "text"), None)
        ours = {
            "document": numbers,
            "token_offset": np.zeros_like(numbers),
            "token_count": np.ones_like(numbers) if rows.counts is None else rows.counts[numbers],
            "text": theirs.pop(text) if text else pa.nulls(len(table)),
            "token_ids": pa.nulls(len(table)),
        }
        yield pa.table(ours), theirs
    if done != rows.sequences:
        raise UsageError(
            f"The metadata has {done:,} rows, and the array has {rows.sequences:,} sequences. Give one row of "
            f"metadata per sequence. If a sequence has several rows in the array, pass {flag('lengths')}."
        )
