"""Token ids in place of a text, without those that an `attention_mask` hides."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from actstore.errors import UsageError
from actstore.inputs.records import MAX_CHARACTERS, Column, Row, shown
from actstore.inputs.values import plain

TOKEN_IDS = pa.large_list(pa.int64())
TOKEN_ID_NAMES = ("input_ids", "token_ids")
MASK = "attention_mask"

# As JSON, Python or NumPy prints a list
_SPELLED = re.compile(r"\s*\[?[\s,]*+(?:-?[0-9]{1,19}+(?:[\s,]++|(?=\]|\Z)))*+\]?\s*")


def spelled_numbers(cell: str, name: str, place: str) -> list[int]:
    if not _SPELLED.fullmatch(cell):
        raise UsageError(
            f"{place}: {name!r} is {shown(cell)}, which is not a list of whole numbers. Save the table as JSON Lines "
            "or Parquet, which keep lists as they are."
        )
    return list(map(int, re.findall("-?[0-9]+", cell)))


def shown_ids(value: Any, row: Row) -> list[int] | None:
    """Return the ids that the row's mask does not hide, or None if the value is no list of token ids."""
    ids = _numbers(value)
    if ids is None:
        return None
    mask = row.get(MASK)
    if isinstance(mask, str):
        mask = spelled_numbers(mask, MASK, row.place) or None
    if mask is not None:
        flags = _numbers(mask)
        if flags is None or len(flags) != len(ids) or not all(flag in (0, 1) for flag in flags):
            raise UsageError(
                f"{row.place}: {MASK!r} is {shown(mask)}. Give it a 0 or a 1 for each of the {len(ids):,} token ids."
            )
        ids = [token for token, flag in zip(ids, flags, strict=True) if flag]
    return ids if all(type(token) is int and 0 <= token < 2**63 for token in ids) else None


def shown_id_arrays(ids: pa.Array, masks: Column | None) -> pa.Array | None:
    """The same for a batch, within Arrow. None if its rows have to be looked at one by one."""
    if not _holds_integers(ids):
        return None
    ids = ids.cast(TOKEN_IDS)
    lengths = pc.list_value_length(ids)
    if masks is not None:
        if isinstance(masks, list) or not _holds_integers(masks):
            return None
        lists = masks.cast(TOKEN_IDS)
        flags = lists.flatten()
        if not pc.list_value_length(lists).equals(lengths) or not _lie_between(flags, 0, 1):
            return None
        shown_before = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(flags)])
        ends = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(lengths.fill_null(0))])
        ids = pa.LargeListArray.from_arrays(shown_before.take(ends), ids.flatten().filter(flags.cast(pa.bool_())))
    fits = _lie_between(lengths, 0, MAX_CHARACTERS) and _lie_between(ids.flatten(), 0, 2**63 - 1)
    return ids if fits else None


def _numbers(value: Any) -> list[Any] | None:
    if not isinstance(value, list | tuple):
        return None
    numbers = [item if type(item) is int else plain(item) for item in value]
    return numbers if all(isinstance(number, int | float) for number in numbers) else None


def _holds_integers(array: pa.Array) -> bool:
    type_ = array.type
    is_list = pa.types.is_list(type_) or pa.types.is_large_list(type_) or pa.types.is_fixed_size_list(type_)
    if not is_list or not pa.types.is_integer(type_.value_type):
        return False
    return not array.flatten().null_count and _lie_between(array.flatten(), -(2**63), 2**63 - 1)


def _lie_between(numbers: pa.Array, lowest: int, highest: int) -> bool:
    return all(end is None or lowest <= end <= highest for end in pc.min_max(numbers).as_py().values())
