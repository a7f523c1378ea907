"""`annotate`: columns from a table, for datasets that are already stored."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actstore.errors import UsageError, flag, listing, suggestion
from actstore.inputs import read_table
from actstore.options import Inputs, Location, Names, checked, split_names
from actstore.results import Result, free_name
from actstore.runtime import progress
from actstore.store import (
    BUILT_IN,
    INPUT_ROW_KEY,
    SEQUENCE_FIELDS,
    Dataset,
    Labelling,
    Matcher,
    Store,
    drop_annotations,
    key_field,
    open_store,
    stored_keys,
    token_column,
    write_annotations,
)

_FIXED = {*BUILT_IN, "dataset"}
_TAKEN = {*SEQUENCE_FIELDS.names, "row"} - _FIXED  # no columns, but fields of the store's tables
_OUR_PREFIXES = ("tokens:", "actstore.")
_NUMBERS = ("sequence", "document", INPUT_ROW_KEY)  # each dataset counts these from 0


@checked
def annotate(
    store: Location,
    name: str,
    table: Inputs = None,
    *,
    on: Names | None = None,
    columns: Names | None = None,
    overwrite: bool = False,
    encoding: str = "utf-8",
    drop: Names | None = None,
) -> Result:
    """Add columns to a dataset from a table, correct them, or drop them again. It needs no model.

    All the columns change at once, in every dataset of a union, or none does. A row that the table does not name keeps
    the value that it has, or is NULL in a new column. `matched` and `unmatched` count the table's keys. Memory grows
    with the table, and not with the dataset.

    Args:
        store: The store: a folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.
        name: The dataset to annotate, or a union such as week1+week2.
        table: A CSV, TSV, JSON, JSON Lines or Parquet file. In Python, it can also be a DataFrame. If it has a column
            `dataset`, each row is about that dataset alone.
        on: The columns that say which texts each row of the table is about: one of your own columns, text,
            input_row (the text's row in its input, from 0), document or sequence. To label tokens, use
            sequence,position.
        columns: Take only these columns of the table. Default: all but the keys.
        overwrite: Replace the values of columns that the dataset already has. An empty cell then erases a value.
        encoding: The encoding of the table.
        drop: Instead of reading a table, remove these columns that annotate added. A column that came with the texts
            gets its first values back.

    Examples:
        actstore annotate acts stories ratings.csv --on input_row
        actstore annotate acts stories ratings.csv --on input_row --overwrite
        actstore annotate acts stories --drop rating
    """
    opened = open_store(store)
    datasets = _annotatable(opened, name)
    if drop is not None:
        given = {"on": on, "columns": columns, "overwrite": overwrite, "encoding": encoding != "utf-8"}
        if unused := ["the table"] * (table is not None) + [flag(option) for option in given if given[option]]:
            raise UsageError(f"{flag('drop')} reads no table. Leave out {listing(unused)}, or run annotate twice.")
        return _dropped(datasets, split_names(drop))
    if table is None or on is None:
        raise UsageError(
            f"annotate needs a table, and {flag('on')} with the columns that say which texts its rows are about. To "
            f"remove a column, use {flag('drop')}."
        )
    notes: list[str] = []
    keys = _keys(datasets, split_names(on))
    texts = [key for key in keys if any(column.kind == "text" for column in stored_keys(datasets, key))]
    batches = read_table(table, encoding=encoding, texts=[*texts, "dataset"], notes=notes)
    rows, keys = _with_dataset_key(_spelled_as_stored(pa.concat_tables(batches), datasets), keys, datasets, opened)
    chosen = [_among(given, rows.column_names, "The table") for given in split_names(columns or [])]
    chosen = [column for column in dict.fromkeys(chosen or rows.column_names) if column not in keys]
    left_out = [column for column in chosen if _is_fixed(datasets, column)]
    values = [column for column in chosen if column not in left_out]
    if left_out and columns:
        raise UsageError(f"{listing(left_out)} is built in, and cannot be changed. Leave it out of {flag('columns')}.")
    _check_values(datasets, values, left_out, "position" in keys, overwrite)
    if left_out:
        notes.append(f"These columns are built in, so they were left out: {listing(left_out)}.")
    return _annotated(datasets, Matcher(rows.select([*keys, *values]), keys, datasets), values, notes)


def _annotated(datasets: Sequence[Dataset], matcher: Matcher, values: list[str], notes: list[str]) -> Result:
    name = _name(datasets)
    matcher.keep_distinct(values)
    if matcher.of_tokens and "sequence" not in matcher.keys:
        matcher.require_one_sequence_a_key(datasets)
    labellings = [Labelling(dataset, matcher, values) for dataset in datasets]
    is_used = np.logical_or.reduce([labelling.used_rows for labelling in labellings])
    unmatched = matcher.rows[~is_used[matcher.rows]]
    if not is_used.any():
        raise UsageError(
            f"No key of the table is in {name!r}. The table has {matcher.examples(unmatched)}. The dataset has "
            f"{matcher.examples_in(datasets[0])}. Check {flag('on')} and the table."
        )
    _refuse_rows_as_documents(datasets, matcher)
    with progress(f"Annotating {name}", sum(dataset.record.parts for dataset in datasets), "parts") as advance:
        write_annotations(labellings, advance)

    if len(unmatched):
        notes.append(f"These keys of the table are not in {name}: {matcher.examples(unmatched)}.")
    reached = sum(labelling.reached for labelling in labellings)
    total = sum(labelling.total for labelling in labellings)
    if reached < total:
        notes.append(
            f"The table has values for {reached:,} of the {total:,} {'tokens' if matcher.of_tokens else 'sequences'}. "
            "The others keep the values that they had, and are NULL in a new column."
        )
    counts = {"matched": int(is_used.sum()), "unmatched": len(unmatched)}
    return Result([{"column": column, **counts} for column in values], notes=notes)


def _dropped(datasets: Sequence[Dataset], given: Sequence[str]) -> Result:
    annotated = list(dict.fromkeys(token_column(field) for dataset in datasets for field in dataset.annotated))
    spellings = {column.lower(): column for column in annotated}
    for column in given or [""]:
        if column.lower() not in spellings:
            step = suggestion(column, annotated) or " A column that came with the texts cannot be dropped."
            raise UsageError(
                f"annotate has not added or corrected {column!r:.80} in {_name(datasets)!r}. The columns that it has "
                f"written are: {listing(annotated, 30)}.{step}"
            )
    names = list(dict.fromkeys(spellings[column.lower()] for column in given))
    drop_annotations(datasets, names)
    originals = {name for dataset in datasets for name in (*dataset.record.columns, *dataset.record.token_columns)}
    return Result([{"column": name, "now": "as it came" if name in originals else "removed"} for name in names])


def _name(datasets: Sequence[Dataset]) -> str:
    return "+".join(dataset.name for dataset in datasets)


def _annotatable(store: Store, name: str) -> list[Dataset]:
    if "[" in name:
        raise UsageError(f"annotate takes no filter, as in {name!r:.100}. Name the dataset: the table picks the rows.")
    datasets = [store._dataset(one) for one in dict.fromkeys(part.strip() for part in name.split("+"))]
    for dataset in datasets:
        if not dataset.record.has_rows:
            raise UsageError(
                f"{dataset.name!r} was extracted with {flag('keep', 'stats')}, so it has no rows for a column to "
                f"describe. Extract it under another name with {flag('keep', 'all')}."
            )
    return datasets


def _known(datasets: Sequence[Dataset]) -> list[str]:
    """The datasets' columns, and the keys that are not among them."""
    names = [name for dataset in datasets for name in dataset.columns.names]
    others = [name for name in ("dataset", INPUT_ROW_KEY) if name not in map(str.lower, names)]
    return list(dict.fromkeys([*names, *others]))


def _spelled_as_stored(table: pa.Table, datasets: Sequence[Dataset]) -> pa.Table:
    """A name that the store uses itself gets a prefix, as it does in an input."""
    spellings = {known.lower(): known for known in _known(datasets)}
    names = [
        free_name(name, [name, *table.column_names])
        if name.lower() in _TAKEN or name.startswith(_OUR_PREFIXES)
        else name
        for name in table.column_names
    ]
    return table.rename_columns([spellings.get(name.lower(), name) for name in names]).combine_chunks()


def _is_fixed(datasets: Sequence[Dataset], column: str) -> bool:
    derived = [name for dataset in datasets for name in dataset.columns.derived]
    is_input_row = column == INPUT_ROW_KEY and all(column not in dataset.columns.names for dataset in datasets)
    return column.lower() in (*_FIXED, *derived) or is_input_row


def _among(name: str, known: Sequence[str], owner: str) -> str:
    if (spelled := {other.lower(): other for other in known}.get(name.lower())) is None:
        step = suggestion(name, known) or " Choose among those."
        raise UsageError(f"{owner} has no column {name!r:.80}: it has {listing(known, 30)}.{step}")
    return spelled


def _keys(datasets: Sequence[Dataset], on: Sequence[str]) -> list[str]:
    """As the datasets spell them."""
    keys = list(dict.fromkeys(_among(name, _known(datasets), repr(_name(datasets))) for name in on))
    own = [name for name in keys if name != "position"]
    for dataset in datasets:
        if not own or any(map(dataset.columns.is_of_tokens, own)):
            raise UsageError(
                f"The keys {listing(keys)} do not say which text a row is about. Use {flag('on')} with one of your own "
                f"columns, input_row or sequence or, for tokens, {flag('on', 'sequence,position')}."
            )
        if "position" in keys and dataset.record.pooling not in (None, "last"):
            raise UsageError(
                f"{dataset.name!r} has one row for each sequence, and no tokens. Leave position out of {flag('on')}."
            )
        if INPUT_ROW_KEY in keys and key_field(dataset, INPUT_ROW_KEY) is None:
            raise UsageError(
                f"{dataset.name!r} does not record its texts' rows in their input: it is from an earlier release, or "
                f"from several inputs. Use {flag('on', 'text')}, or one of your own columns."
            )
    return keys


def _with_dataset_key(
    table: pa.Table, keys: list[str], datasets: Sequence[Dataset], store: Store
) -> tuple[pa.Table, list[str]]:
    """The table's column `dataset` is a key, unless it is the user's own and names no dataset of the store."""
    for key in keys:
        _among(key, table.column_names, "The table")
    numbered = [key for key in keys if key in _NUMBERS and key not in datasets[0].columns.of_sequences]
    if "dataset" not in table.column_names:
        has_own = any("input_document" in map(str.lower, dataset.columns.of_sequences) for dataset in datasets)
        if "document" in keys and has_own and "input_document" not in map(str.lower, table.column_names):
            raise UsageError(
                f"The input of {_name(datasets)} had its own column document, which is stored as input_document. "
                f"If the table means that one, rename it so, and use {flag('on', 'input_document')}. If it means the "
                "numbers that actstore gave, add a column `dataset` with the dataset's name."
            )
        if numbered and len(datasets) > 1:
            raise UsageError(
                f"Each dataset of {_name(datasets)} counts {numbered[0]} from 0. Give the table a column `dataset` "
                "that says which one each row is about."
            )
        return table, keys
    names = pc.replace_substring_regex(table["dataset"], r"(?s)\s*\[.*", "")  # results add the filter to the name
    if "dataset" in keys or numbered or set(names.unique().to_pylist()) & set(store):
        return table.drop_columns("dataset").append_column("dataset", names), list(dict.fromkeys(["dataset", *keys]))
    return table, keys


def _refuse_rows_as_documents(datasets: Sequence[Dataset], matcher: Matcher) -> None:
    """Blank rows of an input are no documents, so a table that counts them would label the wrong texts."""
    table = matcher.table
    if "document" not in matcher.keys or not pa.types.is_integer(table["document"].type):
        return
    for dataset in datasets:
        record = dataset.record
        own = table.filter(pc.equal(table["dataset"], dataset.name)) if "dataset" in matcher.keys else table
        beyond = [last for last in [pc.max(own["document"]).as_py() or 0] if last >= record.documents]
        if beyond and (record.input_rows or 0) > record.documents:
            raise UsageError(
                f"The table names document {beyond[0]}, and {dataset.name!r} has {record.documents:,} documents, from "
                f"{record.input_rows:,} rows of input. If the table counts those rows, call its key input_row and use "
                f"{flag('on', INPUT_ROW_KEY)}. Otherwise, remove the keys that are too large."
            )


def _check_values(
    datasets: Sequence[Dataset], values: Sequence[str], left_out: Sequence[str], of_tokens: bool, overwrite: bool
) -> None:
    if not values:
        but = f" but {listing(left_out)}, which cannot be changed" if left_out else ""
        raise UsageError(f"The table has no column besides its keys{but}. Give it a column for each label.")
    for dataset in datasets:
        other_level = dataset.columns.of_sequences if of_tokens else dataset.columns.of_tokens
        if clashing := [name for name in values if name in other_level]:
            has, gives = ("sequence", "token") if of_tokens else ("token", "sequence")
            raise UsageError(
                f"In {dataset.name!r}, {listing(clashing)} has a value for each {has}, and the table gives one for "
                f"each {gives}. Rename it in the table, or choose the other columns with {flag('columns')}."
            )
        spellings = {name.lower(): name for name in dataset.columns.names}
        if respelled := [name for name in values if spellings.get(name.lower(), name) != name]:
            raise UsageError(
                f"The datasets of {_name(datasets)} spell the column {respelled[0]!r} in two ways. Annotate each."
            )
        if not overwrite and (existing := [name for name in values if name in dataset.columns.names]):
            raise UsageError(
                f"{dataset.name!r} already has {listing(existing)}. Pass {flag('overwrite', True)} to replace the "
                f"values, or choose the other columns with {flag('columns')}."
            )
