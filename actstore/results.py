"""The table that a command gives, and the files that it is saved to."""

from __future__ import annotations

import functools
import html
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actstore.errors import StorageError, UsageError, listing, spelled

if TYPE_CHECKING:
    import pandas as pd

TABLE_SUFFIXES = (".csv", ".parquet", ".json")
FIGURE_SUFFIXES = (".png", ".svg", ".pdf", ".html")

# A spreadsheet would run a cell that starts like this. Leading apostrophes count, so that the guard can be undone.
_FORMULA = r"'*(?:\s*[=+\-@]|[\t\r])"


class Result:
    """A table, with notes on how to read it.

    Attributes:
        table: A pandas DataFrame.
        notes: Sentences that the command line prints under the table, such as that rows were sampled.
        details: What the table has no room for, such as fitted components. `save` writes the table alone.
        hidden: Columns that the command line leaves out when it prints the table for people.
        digest: A shorter table that the command line prints for people instead, such as a row a layer.
        failed: Whether the command line exits non-zero, as `verify` does while a problem is left.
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
        save_values: Callable[[Path], None] | None = None,
    ) -> None:
        self._table = table
        self._save_values = save_values
        self.notes = [spelled(note) for note in notes]
        self.details = dict(details or {})
        self.hidden = frozenset(hidden)
        self.digest = digest
        self.failed = failed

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
        """A JSON list of records, one a line."""
        return "[" + ",\n ".join(json.dumps(record, default=str) for record in self.records()) + "]"

    def save(self, path: str | Path) -> None:
        """Write the table as .csv, .parquet or .json; for a query, .npy writes the values of its rows.

        In CSV, a text that a spreadsheet would run as a formula gets an apostrophe in front.
        """
        suffix = check_suffix(path, (*TABLE_SUFFIXES, ".npy") if self._save_values else TABLE_SUFFIXES)
        with replacing(path) as draft:
            if self._save_values and suffix == ".npy":
                self._save_values(draft)
            elif suffix == ".json":
                draft.write_text(self.to_json() + "\n", encoding="utf-8")
            elif suffix == ".parquet":
                self.table.to_parquet(draft, index=False)
            else:
                categories = dict.fromkeys(self.table.select_dtypes("category"), object)
                guarded = self.table.astype(categories).replace(f"^({_FORMULA})", r"'\1", regex=True)
                guarded.columns = guarded.columns.str.replace(f"^({_FORMULA})", r"'\1", regex=True)
                guarded.to_csv(draft, index=False, lineterminator="\r\n")

    @classmethod
    def load(cls, path: str | Path) -> Result:
        """Read a table that `save` wrote."""
        import pandas as pd

        suffix = check_suffix(path, TABLE_SUFFIXES)
        try:
            if suffix == ".json":
                return cls(pd.DataFrame(json.loads(Path(path).expanduser().read_bytes())))
            if suffix == ".parquet":
                return cls(pd.read_parquet(path))
            texts = dict.fromkeys(("dataset", "fit", "model", "text", "token"), "str")
            table = pd.read_csv(path, dtype=texts, keep_default_na=False, na_values=[""])
            return cls(table.replace(f"^'({_FORMULA})", r"\1", regex=True))
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read {path}: {error}. Name a result that was saved with -o.") from None

    def __repr__(self) -> str:
        return "\n".join([repr(self._for_people()), *self.notes])

    def _for_people(self) -> pd.DataFrame:
        return self.table.drop(columns=list(self.hidden), errors="ignore") if self.digest is None else self.digest

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"{self._for_people().to_html(max_rows=30, index=False, notebook=True)}{notes}"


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
        raise UsageError(f"Cannot tell a format from the name {str(path)!r}. End it in one of {listing(allowed)}.")
    return suffix


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """A draft file that takes the place of `path` once it is whole, so that a failure loses nothing."""
    if "://" in str(path):
        raise UsageError(f"Cannot write {path}: results and figures go to local files. Name one, then copy it.")
    target = Path(path).expanduser()
    draft = target.with_name(f".draft-{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. Name another file.") from None
