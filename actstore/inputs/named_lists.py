"""An object of lists, from JSON or Python: each list's name goes to the column `key`."""

from collections.abc import Iterable

from actstore.errors import UsageError, listing
from actstore.inputs.records import Records, fold, with_column
from actstore.inputs.text_column import USUAL_NAMES
from actstore.inputs.token_ids import MASK, TOKEN_ID_NAMES


def named_list_records(lists: Iterable[tuple[str, Records]], where: str) -> Records:
    lengths: dict[str, int] = {}
    for name, records in lists:
        if fold(name) in (*TOKEN_ID_NAMES, MASK):
            raise UsageError(
                f"{where}: {name!r} is a column of a table, and a file's table has to be given by rows. Write an "
                'object for each document, as in {"input_ids": [5, 6], "attention_mask": [1, 1]}.'
            )
        lengths[name] = 0
        for record in with_column(records, "key", name):
            lengths[name] += 1
            yield record
    if len(lengths) > 1 and len(set(lengths.values())) == 1 and not USUAL_NAMES.isdisjoint(map(fold, lengths)):
        raise UsageError(
            f"{where}: the lists {listing(lengths)} may be the columns of one table, or sets of texts. "
            "Give a table as a list with one object per document; for sets, rename the list that is named "
            "like a text column."
        )
