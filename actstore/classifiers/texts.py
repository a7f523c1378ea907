"""A row for each text: how texts are pooled, which of them have no row, and which rows are the same text."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from actstore.analyze import identities, pooled, splits_texts, whole_texts
from actstore.classifiers.token_filters import text_filters
from actstore.errors import UsageError, flag
from actstore.notes import note
from actstore.stats import Integers, distinct
from actstore.store import DOCUMENT_KEY, SEQUENCE_KEY, Selection
from actstore.vectors import Pool

_SHARED_TEXT = pd.StringDtype("python", na_value=np.nan)  # its rows refer to Python strings, which Arrow would copy


def by_text(selections: Sequence[Selection], default: Pool) -> list[Selection]:
    """With a row for each text, even one that was split for its length. Windows and samples stay apart."""
    selections = [one.select(per="document") if _may_be_split(one) else one for one in pooled(selections, default)]
    for selection in selections:
        selection.union.require_rows()
        _note_texts_without_a_row(selection)
    return selections


def _may_be_split(selection: Selection) -> bool:
    if selection.view.per is not None:
        return False
    records = [dataset.record for dataset in selection.union.datasets]
    if all(map(splits_texts, records)):
        return True
    if any(splits_texts(record) and record.sequences > record.documents for record in records):
        raise UsageError(
            f"{selection.name} joins texts that were split for their length with windows, samples or imported rows. "
            "Name its datasets apart."
        )
    return False


def unit_key(selection: Selection) -> str:
    """The column that numbers its texts."""
    is_joined = selection.view.per == "document" and not selection.record.settings.get("generate")
    return DOCUMENT_KEY if is_joined else SEQUENCE_KEY


def numbers_of_texts(selection: Selection, key: str) -> Integers:
    """The values of `key` that its rows have, each once."""
    numbers = [np.asarray(piece.once_each().columns.column(key)) for piece in selection.pieces([key])]
    return distinct(np.concatenate([np.zeros(0, np.int64), *numbers]))


def _note_texts_without_a_row(selection: Selection) -> None:
    if selection.record.pooling in ("mean", "pooled"):
        return
    key = unit_key(selection)
    wanted = len(numbers_of_texts(selection.whole(*text_filters(selection)), key))
    unsampled = selection.with_steps(step for step in selection.steps if not step.numbers_rows)
    if missing := wanted - len(numbers_of_texts(unsampled, key)):
        note(
            f"Left out {missing:,} of the {wanted:,} texts of {selection.name}, which have no selected token. Position "
            f"0 counts only with {flag('keep_first', True)}."
        )


def identified(
    selection: Selection, hook: str | None, columns: Sequence[str] = ()
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The named columns of its rows, and a table of what each row is.

    That has the columns of `identities`, the row's `document`, and `copies`, which the rows of one document share with
    those of its copies.
    """
    table = selection.frame(list(dict.fromkeys([SEQUENCE_KEY, DOCUMENT_KEY, *columns])))
    if table.empty:
        raise selection.empty_error()
    rows = identities(selection, hook).loc[table[SEQUENCE_KEY]].reset_index(drop=True)
    rows["document"] = table[DOCUMENT_KEY]
    rows["copies"] = rows.groupby("document")["identity"].transform("first")
    return table, rows


def listed_columns(selection: Selection, *more: str) -> pd.DataFrame:
    """What a table of its rows shows of each. However often a row is repeated, its long texts are held once."""
    per = [selection.view.per] if selection.view.per else []
    of_tokens = ["position", "token", *selection.union.token_columns] if selection.per_token else per
    names = [SEQUENCE_KEY, "dataset", "sequence", "document", *of_tokens, *selection.union.own_columns, *more]
    names = list(dict.fromkeys(names))
    tables = []
    for piece in selection.pieces(names):
        table = selection.frame(names, [piece])
        texts = [name for name, column in table.items() if isinstance(column.dtype, pd.StringDtype)]
        tables.append(table.astype(dict.fromkeys(texts, _SHARED_TEXT)))
    table = stacked(tables)
    keys = table.pop(SEQUENCE_KEY)
    if not selection.per_token and "text" not in table:
        table.insert(3, "text", pd.array(whole_texts(selection).loc[keys], _SHARED_TEXT))
    return table if selection.union.has_several else table.assign(dataset=selection.name)


def stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One table. A whole number keeps its digits where another table lacks its column, or has it in another type."""
    names = dict.fromkeys(name for table in tables for name in table)
    unlike = [name for name in names if len({str(table.dtypes.get(name)) for table in tables}) > 1]
    objects = [table.astype({name: object for name in unlike if name in table}) for table in tables]
    joined = pd.concat(objects, ignore_index=True)
    for name in unlike:
        joined[name] = _of_one_type(joined[name].where(joined[name].notna(), None))
    return joined


def _of_one_type(column: pd.Series) -> pd.Series:
    values = column.dropna()
    types = set(map(type, values))
    if types == {int, float} and all(float(value) == value for value in values):
        return column.astype(float)
    return column.map(str, na_action="ignore") if len(types) > 1 else column
