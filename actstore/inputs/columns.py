"""The type of each column, which is decided only when the last row has been read.

Until then a column is held as Arrow gave it or, if it came from Python objects or from text, as its spellings.
Both ways lead to the same types and values.
"""

import re
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from actstore.errors import UsageError, flag
from actstore.inputs.records import MAX_CHARACTERS, Batch, Column, Fields, check_unicode, column_names, shown, too_long
from actstore.inputs.values import MISSING, WHITE_SPACE, CellKind, CommaCell, column_type, integer_kind, spell

Places = Callable[[int], str]  # from a row's index in an array to its place in the input

_GROUPED = re.compile(r"\s*[-+]?[0-9][0-9.,'\s]*[.,'\s][0-9]+\s*")
_SUSPECTS: tuple[CellKind, ...] = ("text", "unsure comma", "unsure point", "comma")  # why a column may stay text
_EPOCH = datetime(1970, 1, 1)
_SECONDS = range((datetime.min - _EPOCH) // timedelta(seconds=1), (datetime.max - _EPOCH) // timedelta(seconds=1) + 1)
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class ColumnTypes:
    """Takes note of the kinds of value in each column, and then converts the columns to the types that hold them."""

    def __init__(self) -> None:
        self._kinds: dict[str, set[CellKind]] = {}
        self._firsts: dict[tuple[str, CellKind], tuple[str, str]] = {}  # of a column and a kind: a place and a value
        self._has_decimal_commas = False

    def add_row(self, fields: Fields, place: str) -> dict[str, str]:
        """The spellings of a row's values, without its nulls."""
        self._add_names(fields, place)
        spellings = {name: self.add_value(name, value, place) for name, value in fields.items()}
        return {name: spelling for name, spelling in spellings.items() if spelling is not None}

    def add_batch(self, batch: Batch, places: Places) -> dict[str, pa.Array]:
        """The columns as they are to be held. Only what Arrow cannot convert, such as lists, is spelled in Python."""
        self._add_names(batch, places(0))
        return {name: self._add_column(name, column, places) for name, column in batch.items()}

    def _add_column(self, name: str, array: Column, places: Places) -> pa.Array:
        if isinstance(array, list):
            spellings = [self.add_value(name, value, places(index)) for index, value in enumerate(array)]
            return pa.array(spellings, pa.string())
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
        return self._add_column(name, python_values(name, array, places(0)), places)

    def typed(self, held: pa.Table) -> dict[str, pa.Array]:
        """Every column of the whole input for these rows, in its final type."""
        present = set(held.column_names)
        return {
            name: _converted(name, held[name].combine_chunks() if name in present else pa.nulls(len(held)), kinds)
            for name, kinds in self._settled().items()
        }

    def _settled(self) -> dict[str, set[CellKind]]:
        """Each column's kinds. `1.200` is a fraction, unless the input shows a decimal comma in any column."""
        if self._has_decimal_commas:
            return self._kinds
        return {
            name: {"float" if kind == "unsure point" else kind for kind in kinds} for name, kinds in self._kinds.items()
        }

    def keep_as_text(self, names: Collection[str]) -> None:
        """These columns keep their spellings, whatever they hold. Case is ignored."""
        for name, kinds in self._kinds.items():
            if name.lower() in map(str.lower, names):
                kinds.clear()
                kinds.add("text")
                self._firsts = {key: first for key, first in self._firsts.items() if key[0] != name}

    def holding_text(self) -> list[str]:
        """The columns with a string that is no number. A list of numbers is stored as text, and is not counted."""
        texts = {name: value for (name, kind), (_, value) in self._firsts.items() if kind == "text"}
        return [name for name, value in texts.items() if value[:1] != "[" or '"' in value]

    def notes(self) -> list[str]:
        """Why each column that holds numbers is kept as text."""
        texts = {name: kinds for name, kinds in self._settled().items() if column_type(kinds) == pa.string()}
        causes = {name: self._why_text(name, kinds) for name, kinds in texts.items()}
        return [f"The column {name!r} is kept as text: {cause}" for name, cause in causes.items() if cause]

    def _why_text(self, name: str, kinds: set[CellKind]) -> str | None:
        kind = next((kind for kind in _SUSPECTS if kind in kinds and (name, kind) in self._firsts), None)
        if kind is None:
            return None
        place, value = self._firsts[name, kind]
        if kind != "text" or ("," in value and _GROUPED.fullmatch(value)):
            return (
                f"the {'comma' if ',' in value else 'point'} in {shown(value)} may mark decimals or thousands "
                f"({place}). To read numbers, save them with commas between the cells, a decimal point, and no marks "
                "for thousands."
            )
        if kinds & {"int", "long", "float", *_SUSPECTS[1:]}:
            return f"{shown(value)} is not a number ({place})."
        return None

    def _add_names(self, names: Collection[str], place: str) -> None:
        if new := [name for name in names if name not in self._kinds]:
            column_names([*self._kinds, *new], place)
            self._kinds.update({name: set() for name in new})

    def add_value(self, name: str, value: Any, place: str) -> str | None:
        """Its spelling, or None for a null."""
        self._has_decimal_commas |= isinstance(value, CommaCell)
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
        if (name, kind) not in self._firsts:
            self._firsts[name, kind] = place, spelling[:200]
        return spelling


def is_string(type_: pa.DataType) -> bool:
    return type_ in (pa.string(), pa.large_string())


def check_lengths(strings: pa.Array, places: Places) -> None:
    if (index := pc.index(pc.greater(pc.utf8_length(strings), MAX_CHARACTERS), True).as_py()) >= 0:
        raise too_long(places(index))


def python_values(name: str, array: Column, place: str) -> list[Any]:
    if isinstance(array, list):
        return array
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
        if type_ == pa.string():
            return array
        if "comma" in kinds:
            array = pc.replace_substring(array, ",", ".")
        array = pc.utf8_trim(array, WHITE_SPACE)
        if "missing" in kinds:
            array = pc.if_else(pc.is_in(array, pa.array(MISSING)), None, array)
        return array.cast(type_)
    if type_ == pa.string() and array.null_count < len(array):  # its values are mixed with those of another kind
        spelled = map(spell, python_values(name, array, "The input"))
        return pa.array([pair and pair[0] for pair in spelled], pa.string())
    return array.cast(type_)
