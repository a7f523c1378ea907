"""`annotate`: columns from a table, for a dataset that is already stored."""

import itertools
from collections.abc import Sequence

import pyarrow as pa

from actstore.errors import UsageError, flag, listing, suggestion
from actstore.inputs import read_table
from actstore.options import Inputs, Location, Names, checked, split_names
from actstore.results import Result
from actstore.runtime import progress
from actstore.store import BUILT_IN, SEQUENCE_FIELDS, Dataset, Store, matches, open_store, token_field, write_annotation

_FIXED = {*BUILT_IN, *SEQUENCE_FIELDS.names, "row", "dataset"}


@checked
def annotate(
    store: Location,
    name: str,
    table: Inputs,
    *,
    on: Names,
    columns: Names | None = None,
    overwrite: bool = False,
    encoding: str = "utf-8",
) -> Result:
    """Add columns to a dataset from a table, or correct them. It needs no model.

    All the columns change at once or, if the command is stopped, none does. A row that the table does not name keeps
    the value that it has, or is NULL in a new column. `matched` and `unmatched` count the table's keys.

    Args:
        store: The store: a folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.
        name: The dataset to annotate.
        table: A CSV, TSV, JSON, JSON Lines or Parquet file. In Python, it can also be a DataFrame.
        on: The columns that say which texts each row of the table is about: one of your own columns, document or
            sequence. To label tokens, use sequence,position.
        columns: Take only these columns of the table. Default: all but the keys.
        overwrite: Replace the values of columns that the dataset already has.
        encoding: The encoding of the table.

    Examples:
        actstore annotate acts stories ratings.csv --on document
        actstore annotate acts stories ratings.csv --on document --overwrite
    """
    dataset = _annotatable(open_store(store), name)
    notes: list[str] = []
    batches = read_table(table, encoding=encoding, texts=_text_keys(dataset, split_names(on)), notes=notes)
    first = next(batches)
    spellings = {known.lower(): known for known in dataset.columns.names}
    names = [spellings.get(given.lower(), given) for given in first.column_names]
    keys = _keys(dataset, split_names(on), names)
    chosen = names if columns is None else [_among(given, names, "The table") for given in split_names(columns)]
    left_out = [column for column in chosen if column not in keys and _is_fixed(dataset, column)]
    values = [column for column in dict.fromkeys(chosen) if column not in (*keys, *left_out)]
    of_tokens = "position" in keys
    _check_values(dataset, values, left_out, of_tokens, overwrite)

    renamed = (batch.rename_columns(names) for batch in itertools.chain([first], batches))
    with (
        matches(dataset, renamed, keys, values, first.rename_columns(names).schema) as matched,
        progress(f"Annotating {dataset.name}", dataset.record.parts, "parts") as advance,
    ):
        write_annotation(dataset, values, of_tokens, matched, advance)

    if left_out:
        notes.append(f"These columns are built in, so they were left out: {listing(left_out)}.")
    if matched.unmatched:
        more = "; and others" if matched.unmatched > len(matched.examples) else ""
        notes.append(f"These keys of the table are not in {dataset.name}: {'; '.join(matched.examples)}{more}.")
    total, unit = (dataset.record.tokens, "tokens") if of_tokens else (dataset.record.sequences, "sequences")
    if matched.reached < total:
        notes.append(
            f"The table has values for {matched.reached:,} of the {total:,} {unit}. The others keep the values that "
            "they had, and are NULL in a new column."
        )
    lines = [{"column": column, "matched": matched.matched, "unmatched": matched.unmatched} for column in values]
    return Result(lines, notes=notes)


def _annotatable(store: Store, name: str) -> Dataset:
    dataset = store._dataset(name)
    if not dataset.record.has_rows:
        raise UsageError(
            f"{name!r} was extracted with {flag('keep', 'stats')}, so it has no rows for a column to describe. Extract "
            f"it under another name with {flag('keep', 'all')}."
        )
    return dataset


def _text_keys(dataset: Dataset, on: Sequence[str]) -> list[str]:
    """The keys that the dataset holds as text. Read as a number, the table's 1.10 would match the dataset's 1.1."""
    own = [name for name in ("text", *dataset.columns.of_sequences) if name.lower() in map(str.lower, on)]
    return [field.name for field in dataset.sequences(0, own).schema if field.type in (pa.string(), pa.large_string())]


def _is_fixed(dataset: Dataset, column: str) -> bool:
    return column.lower() in (*_FIXED, *dataset.columns.derived) or column.startswith(token_field(""))


def _among(name: str, known: Sequence[str], owner: str) -> str:
    if (spelled := {other.lower(): other for other in known}.get(name.lower())) is None:
        step = suggestion(name, known) or " Choose among those."
        raise UsageError(f"{owner} has no column {name!r:.80}: it has {listing(known, 30)}.{step}")
    return spelled


def _keys(dataset: Dataset, on: Sequence[str], given: Sequence[str]) -> list[str]:
    """As the dataset spells them, with `position` last."""
    keys = [_among(_among(name, dataset.columns.names, repr(dataset.name)), given, "The table") for name in on]
    own = [name for name in dict.fromkeys(keys) if name != "position"]
    if not own or any(map(dataset.columns.is_of_tokens, own)):
        raise UsageError(
            f"The keys {listing(keys)} do not say which text a row is about. Use {flag('on')} with one of your own "
            f"columns, document or sequence or, for tokens, {flag('on', 'sequence,position')}."
        )
    if "position" in keys and dataset.record.pooling not in (None, "last"):
        raise UsageError(
            f"{dataset.name!r} has one row for each sequence, and no tokens. Leave position out of {flag('on')}."
        )
    return [*own, "position"] if "position" in keys else own


def _check_values(
    dataset: Dataset, values: Sequence[str], left_out: Sequence[str], of_tokens: bool, overwrite: bool
) -> None:
    if not values:
        but = f" but {listing(left_out)}, which cannot be changed" if left_out else ""
        raise UsageError(f"The table has no column besides its keys{but}. Give it a column for each label.")
    other_level = dataset.columns.of_sequences if of_tokens else dataset.columns.of_tokens
    if clashing := [name for name in values if name in other_level]:
        has, gives = ("sequence", "token") if of_tokens else ("token", "sequence")
        raise UsageError(
            f"In {dataset.name!r}, {listing(clashing)} has a value for each {has}, and the table gives one for each "
            f"{gives}. Rename it in the table, or choose the other columns with {flag('columns')}."
        )
    if not overwrite and (existing := [name for name in values if name in dataset.columns.names]):
        raise UsageError(
            f"{dataset.name!r} already has {listing(existing)}. Pass {flag('overwrite', True)} to replace the values, "
            f"or choose the other columns with {flag('columns')}."
        )
