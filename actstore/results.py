"""The table that a command gives, and the files that it is saved to."""

from __future__ import annotations

import csv
import dataclasses
import functools
import html
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actstore.about import About, about_path, read_about, sha256_of, write_about
from actstore.drafts import local_path, replacing, require_whole
from actstore.errors import UsageError, flag, listing, worded

if TYPE_CHECKING:
    import pandas as pd

TABLE_SUFFIXES = (".csv", ".parquet", ".json")
VALUE_SUFFIXES = (".npy", ".safetensors")
FIGURE_SUFFIXES = (".png", ".svg", ".pdf", ".html")

# A spreadsheet would run a cell that starts like this. Leading apostrophes count, so that the guard can be undone.
FORMULA = r"'*(?:[ \t\r\n\f\v]*[=+\-@]|[\t\r])"
_GUARDED = f"^'({FORMULA})"

_KIND, _ABOUT = b"actstore.kind", b"actstore.about"  # in a Parquet file's metadata
_PRINTED_CHARACTERS = 200  # of a cell
_SLICE_CHARACTERS = 1 << 24


class Result:
    """A table, with notes on how to read it.

    Attributes:
        table: A pandas DataFrame.
        notes: Sentences that the command line prints under the table, such as that rows were sampled.
        details: Values that do not fit in the table, such as fitted components. `save` does not write them.
        hidden: Columns that the command line leaves out when it prints the table for people.
        digest: A shorter table that the command line prints for people instead, such as one row per layer.
        failed: Whether the command line exits non-zero, as `verify` does while a problem is left.
        kind: Which analysis made it, such as "cosine", or None. `plot` chooses the figure by it.
        made_by: The `command` and the `options` that made it, actstore's `version`, and where its `rows` came from.
    """

    def __init__(
        self,
        table: pd.DataFrame | list[dict[str, Any]],
        *,
        notes: Iterable[str] = (),
        details: Mapping[str, Any] | None = None,
        hidden: Iterable[str] = (),
        digest: pd.DataFrame | None = None,
        failed: bool = False,
        kind: str | None = None,
        save_values: Callable[[Path], None] | None = None,
    ) -> None:
        self._table = table
        self._save_values = save_values
        self.notes = [worded(note) for note in notes]
        self.details = dict(details or {})
        self.hidden = frozenset(hidden)
        self.digest = digest
        self.failed = failed
        self.kind = kind
        self.made_by: dict[str, Any] = {}

    def _finish(self, notes: Iterable[str], made_by: dict[str, Any]) -> None:
        """Take the notes that came up while a public function made this result, and the record of that call."""
        self.notes = list(dict.fromkeys([*self.notes, *map(worded, notes)]))
        self.made_by = made_by

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        import pandas as pd  # most of a second, which `info` does without

        return pd.DataFrame(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def records(self, most: int | None = None) -> list[dict[str, Any]]:
        """The table's first `most` rows as plain dicts, with None for what is missing."""
        if isinstance(self._table, list):
            return self._table[:most]
        cells = self._table.iloc[:most].astype(object)
        records: list[dict[str, Any]] = cells.where(cells.notna(), None).to_dict("records")
        return records

    def to_json(self) -> str:
        """The table as a JSON list, with one record per line. JSON has no infinity, so that is null."""
        return "".join(self._json_pieces())

    def _each_record(self) -> Iterator[dict[str, Any]]:
        return iter(self.records())

    def _json_pieces(self) -> Iterator[str]:
        yield "["
        for index, record in enumerate(self._each_record()):
            yield (",\n " if index else "") + _as_json(record)
        yield "]"

    def _shown(self, most: int) -> list[dict[str, Any]]:
        """The first records of the table that the command line prints for people."""
        if self.digest is not None:
            return Result(self.digest).records(most)
        return [{name: cell for name, cell in row.items() if name not in self.hidden} for row in self.records(most)]

    def save(self, path: str | Path) -> None:
        """Write the table as .csv, .parquet or .json; for a query, .npy and .safetensors hold its rows' values.

        The notes, `kind` and `made_by` are saved too: within a .parquet file, and otherwise beside the file, as
        .NAME.about. In CSV, a text that a spreadsheet would run as a formula gets an apostrophe in front.
        """
        suffix = check_suffix(path, (*TABLE_SUFFIXES, *VALUE_SUFFIXES) if self._save_values else TABLE_SUFFIXES)
        about = About(self.kind, self.notes, self.made_by)
        with replacing(path) as draft:
            if self._save_values and suffix not in TABLE_SUFFIXES:
                self._save_values(draft)
            elif suffix == ".json":
                with draft.open("w", encoding="utf-8") as file:
                    file.writelines(self._json_pieces())
                    file.write("\n")
            elif suffix == ".parquet":
                self._write_parquet(draft, {_KIND: (about.kind or "").encode(), _ABOUT: about.encode()})
            else:
                _write_csv(self.table, draft)
            has_side_file = suffix != ".parquet" and about != About()
            if has_side_file:
                require_whole(draft)
                write_about(path, dataclasses.replace(about, sha256=sha256_of(draft)))
        if not has_side_file:
            about_path(path).unlink(missing_ok=True)

    def _write_parquet(self, draft: Path, metadata: dict[bytes, bytes]) -> None:
        _write_parquet(self.table, metadata, draft)

    @classmethod
    def load(cls, path: str | Path) -> Result:
        """Read what `save` wrote."""
        import pandas as pd

        suffix = check_suffix(path, TABLE_SUFFIXES)
        try:
            if suffix == ".json":
                table = pd.DataFrame(json.loads(local_path(path).read_bytes()))
            elif suffix == ".parquet":
                table = pd.read_parquet(path)
            else:
                texts = dict.fromkeys(("dataset", "fit", "model", "text", "token"), "str")
                table = pd.read_csv(path, dtype=texts, keep_default_na=False, na_values=[""])
                table = table.replace(_GUARDED, r"\1", regex=True).rename(
                    columns=lambda name: re.sub(_GUARDED, r"\1", name)
                )
            about = _about_parquet(path) if suffix == ".parquet" else read_about(path)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"Cannot read {path}: {error}. Name a result that was saved with {flag('output')}."
            ) from None
        result = cls(table, notes=map(str, about.notes), kind=about.kind)
        result.made_by = about.made_by
        return result

    def __repr__(self) -> str:
        import pandas as pd

        with pd.option_context("display.max_columns", None, "display.max_colwidth", _PRINTED_CHARACTERS):
            return "\n".join([repr(self._for_people()), *self.notes])

    def _for_people(self) -> pd.DataFrame:
        return self.table.drop(columns=list(self.hidden), errors="ignore") if self.digest is None else self.digest

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"{self._for_people().to_html(max_rows=30, index=False, notebook=True)}{notes}"


def _as_json(record: dict[str, Any]) -> str:
    try:
        return json.dumps(record, default=_plain, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(record), default=_plain, allow_nan=False)


def _plain(value: Any) -> Any:
    """What JSON lacks: NumPy's numbers and arrays as Python's, and anything else as text."""
    return _finite(value.tolist()) if hasattr(value, "tolist") else str(value)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    """If a text got an apostrophe, the first name alone is put in quotes. By that, actstore knows to take it off."""
    texts = table.astype(dict.fromkeys(table.select_dtypes("category"), object))
    guarded = texts.replace(f"^({FORMULA})", r"'\1", regex=True)
    given = list(map(str, table.columns))
    names = [re.sub(f"^({FORMULA})", r"'\1", name) for name in given]
    with path.open("w", encoding="utf-8", newline="") as file:
        if names != given or not guarded.equals(texts):
            first = names.pop(0).replace('"', '""')
            file.write(f'"{first}",' if names else f'"{first}"')
        csv.writer(file).writerow(names)
        guarded.to_csv(file, header=False, index=False, lineterminator="\r\n")


def _write_parquet(table: pd.DataFrame, metadata: dict[bytes, bytes], path: Path) -> None:
    """A slice at a time: many rows may refer to one long Python string, which Arrow copies for each of them."""
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet as pq

    sizes, emptied = np.zeros(len(table), np.int64), table.copy(deep=False)
    for name, column in table.items():
        in_python = column.dtype == object or getattr(column.dtype, "storage", None) == "python"
        if in_python and pd.api.types.infer_dtype(column) == "string":
            sizes += column.str.len().fillna(0).to_numpy(np.int64)
            emptied[name] = pd.Series("", table.index, column.dtype)
    schema = pa.Schema.from_pandas(emptied, preserve_index=False)
    schema = schema.with_metadata({**schema.metadata, **metadata})
    cuts = (np.flatnonzero(np.diff(np.cumsum(sizes) // _SLICE_CHARACTERS)) + 1).tolist()
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for start, stop in zip([0, *cuts], [*cuts, len(table)], strict=True):
            rows = table.iloc[start:stop].rename(columns=str)
            writer.write_table(pa.Table.from_pandas(rows, schema, preserve_index=False))


def _about_parquet(path: str | Path) -> About:
    import pyarrow.parquet as pq

    if not local_path(path).is_file():
        return About()
    with local_path(path).open("rb") as content:
        metadata = pq.read_schema(content).metadata or {}
    return dataclasses.replace(About.decode(metadata.get(_ABOUT, b"")), kind=metadata.get(_KIND, b"").decode() or None)


def with_columns(rows: pd.DataFrame, /, **ours: Any) -> pd.DataFrame:
    """Rows with more columns. A user's column of the same name stays, as `input_NAME`."""
    taken = set(rows.columns) | set(ours)
    renamed = {name: free_name(name, taken) for name in ours if name in rows.columns}
    return rows.rename(columns=renamed).assign(**ours)


def free_name(name: str, taken: Iterable[str]) -> str:
    """`name`, with `input_` in front until it is not taken. Case is ignored, as it is in filters."""
    lowered = {other.lower() for other in taken}
    while name.lower() in lowered:
        name = f"input_{name}"
    return name


def check_suffix(path: str | Path, allowed: Iterable[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in allowed:
        raise UsageError(
            f"Cannot tell the format from the file name {str(path)!r:.300}. End it in one of {listing(allowed)}."
        )
    return suffix
