"""The type of each column, which is decided only when the last row has been read.

Until then a column is held as Arrow gave it or, if it came from Python objects or from text, as its spellings.
Both ways lead to the same types and values.
"""

from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from actstore.errors import UsageError, flag
from actstore.inputs.records import MAX_CHARACTERS, Fields, check_unicode, column_names, shown, too_long
from actstore.inputs.values import WHITE_SPACE, CellKind, column_type, integer_kind, spell

Places = Callable[[int], str]  # from a row's index in an array to its place in the input

_EPOCH = datetime(1970, 1, 1)
_SECONDS = range((datetime.min - _EPOCH) // timedelta(seconds=1), (datetime.max - _EPOCH) // timedelta(seconds=1) + 1)
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class ColumnTypes:
    """Takes note of the kinds of value in each column, and then converts the columns to the types that hold them."""

    def __init__(self) -> None:
        self._kinds: dict[str, set[CellKind]] = {}
        self._first_texts: dict[str, tuple[str, str]] = {}  # by column, its first text's place and first characters

    def add_row(self, fields: Fields, place: str) -> dict[str, str]:
        """The spellings of a row's values, without its nulls."""
        self._add_names(fields, place)
        spellings = {name: self.add_value(name, value, place) for name, value in fields.items()}
        return {name: spelling for name, spelling in spellings.items() if spelling is not None}

    def add_array(self, name: str, array: pa.Array, places: Places) -> pa.Array:
        """The array as it is to be held. Only types that Arrow cannot convert, such as lists, are spelled in Python."""
        self._add_names([name], places(0))
        if pa.types.is_floating(array.type):
            array = array.cast(pa.float64())
            array = pc.if_else(pc.is_nan(array), None, array)
        if array.null_count == len(array):
            return pa.nulls(len(array))
        if is_string(array.type):
            check_lengths(array, places)
            first = pc.index(array.is_valid(), True).as_py()
            self.add_value(name, pc.utf8_slice_codeunits(array[first], 0, 200).as_py(), places(first))
            return array.cast(pa.string())
        if kinds := _kinds_of(array):
            self._kinds[name] |= kinds
            return array
        values = enumerate(python_values(name, array, places(0)))
        return pa.array([self.add_value(name, value, places(index)) for index, value in values], pa.string())

    def typed(self, held: pa.Table) -> dict[str, pa.Array]:
        """Every column of the whole input for these rows, in its final type."""
        present = set(held.column_names)
        return {
            name: _converted(name, held[name].combine_chunks() if name in present else pa.nulls(len(held)), kinds)
            for name, kinds in self._kinds.items()
        }

    def keep_as_text(self, names: Collection[str]) -> None:
        """These columns keep their spellings, whatever they hold. Case is ignored."""
        for name, kinds in self._kinds.items():
            if name.lower() in map(str.lower, names):
                kinds.clear()
                kinds.add("text")

    def holding_text(self) -> list[str]:
        """The columns with a string that is no number. A list of numbers is stored as text, and is not counted."""
        firsts = self._first_texts.items()
        return [name for name, (_, value) in firsts if value[:1] != "[" or '"' in value]

    def notes(self) -> list[str]:
        return [
            f"The column {name!r} is kept as text: {shown(value)} is not a number ({place})."
            for name, (place, value) in self._first_texts.items()
            if self._kinds[name] & {"int", "long", "float"}
        ]

    def _add_names(self, names: Fields | list[str], place: str) -> None:
        if new := [name for name in names if name not in self._kinds]:
            column_names([*self._kinds, *new], place)
            self._kinds.update({name: set() for name in new})

    def add_value(self, name: str, value: Any, place: str) -> str | None:
        """Its spelling, or None for a null."""
        try:
            spelled = spell(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise _cannot_store(name, place, error) from None
        if spelled is None:
            return None
        spelling, kind = spelled
        if len(spelling) > MAX_CHARACTERS:
            raise too_long(place)
        check_unicode(spelling, place)
        self._kinds.setdefault(name, set()).add(kind)
        if kind == "text" and name not in self._first_texts:
            self._first_texts[name] = place, spelling[:200]
        return spelling


def is_string(type_: pa.DataType) -> bool:
    return type_ in (pa.string(), pa.large_string())


def check_lengths(strings: pa.Array, places: Places) -> None:
    if (index := pc.index(pc.greater(pc.utf8_length(strings), MAX_CHARACTERS), True).as_py()) >= 0:
        raise too_long(places(index))


def python_values(name: str, array: pa.Array, place: str) -> list[Any]:
    try:
        return list(array.to_pylist())
    except (ValueError, OverflowError, KeyError, pa.ArrowException) as error:  # a year past 9999, an unknown zone
        raise _cannot_store(name, place, error) from None


def _cannot_store(name: str, place: str, error: Exception) -> UsageError:
    return UsageError(
        f"{place}: the column {name!r} cannot be stored ({error!s:.200}). "
        f"Convert it to text, or leave it out by naming the others in {flag('columns')}."
    )


def _kinds_of(array: pa.Array) -> set[CellKind] | None:
    """The kinds that its values have as Python objects, as far as they decide the type. None if Arrow cannot tell."""
    type_ = array.type
    if pa.types.is_boolean(type_):
        return {"bool"}
    if pa.types.is_floating(type_):
        return {"float"}
    if pa.types.is_integer(type_):
        kinds = {integer_kind(end) for end in _ends(array)}
        return None if "text" in kinds else kinds
    if pa.types.is_date32(type_):
        return {"date"} if all(days * 86_400 in _SECONDS for days in _ends(array.cast(pa.int32()))) else None
    if pa.types.is_timestamp(type_):
        ticks = array.cast(pa.int64())
        if type_.unit == "ns" and pc.any(pc.not_equal(pc.multiply(pc.divide(ticks, 1000), 1000), ticks)).as_py():
            return None
        if all(end // _PER_SECOND[type_.unit] in _SECONDS for end in _ends(ticks)):
            return {"instant" if type_.tz else "datetime"}
    return None


def _ends(integers: pa.Array) -> list[int]:
    return list(pc.min_max(integers).as_py().values())


def _converted(name: str, array: pa.Array, kinds: set[CellKind]) -> pa.Array:
    type_ = column_type(kinds)
    if array.type == pa.string():
        return array if type_ == pa.string() else pc.utf8_trim(array, WHITE_SPACE).cast(type_)
    if type_ == pa.string() and array.null_count < len(array):  # its values are mixed with those of another kind
        spelled = map(spell, python_values(name, array, "The input"))
        return pa.array([pair and pair[0] for pair in spelled], pa.string())
    return array.cast(type_)
