"""Column types. Each value is kept as its spelling, until the whole column shows which type loses nothing."""

import json
import math
import re
from collections.abc import Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID

import pyarrow as pa

CellKind = Literal[
    "bool", "int", "long", "float", "comma", "unsure point", "unsure comma",
    "date", "datetime", "instant", "text", "missing",
]  # fmt: skip

MISSING = ("NA", "NaN", "nan", "#N/A")  # what R, NumPy and Excel write for a number that is missing

WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))  # what str.strip removes, for Arrow to do alike

_TYPES: list[tuple[set[CellKind], pa.DataType]] = [
    ({"bool"}, pa.bool_()),
    ({"int", "long"}, pa.int64()),
    ({"int", "float", "unsure point"}, pa.float64()),  # a "long" is an integer that float64 would round
    ({"int", "comma", "unsure comma"}, pa.float64()),
    ({"date"}, pa.date32()),
    ({"datetime"}, pa.timestamp("us")),
    ({"instant"}, pa.timestamp("us", "UTC")),
]
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
# Programs write an exponent with a sign, so 1e-05 is a number and 1e5 is somebody's id.
_FRACTION = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+|(\.[0-9]+)?[eE][+-][0-9]{1,3})")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
# Where commas may mark decimals, 1.250 and 1,250 are fractions only beside a number of their form that must be one.
_SETTLED_BY: dict[CellKind, CellKind] = {"unsure point": "float", "unsure comma": "comma"}


class Cell(str):
    """A value from a format without types, where `1` may be a number and `007` is not."""

    __slots__ = ()


class CommaCell(Cell):
    """A value from a row with a number like `4,5`, which shows that its file may write 1200 as `1.200`."""

    __slots__ = ()


class SemicolonCell(CommaCell):
    """A value from a file with semicolons, which spreadsheets write where a comma marks the decimals."""

    __slots__ = ()


class WrittenFloat(float):
    """A number from JSON, which remembers whether it was `2.5` or `2.50`."""

    __slots__ = ("written",)

    def __init__(self, written: str) -> None:
        self.written = written


def plain(value: Any) -> Any:
    """NumPy's and torch's values as Python's own, and NaN as None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value


def spell(value: Any) -> tuple[str, CellKind] | None:
    """A value's spelling and kind, or None for a null. Raises TypeError for what has no spelling."""
    match value := plain(value):
        case None:
            return None
        case Cell():
            return (value, _cell_kind(value)) if value.strip() else None
        case str():
            return value, "text"
        case bool():
            return str(value).lower(), "bool"
        case int():
            return str(value), integer_kind(value)
        case float():
            return repr(value), "float"
        case Decimal():
            written = format(value, "f")
            kind = _cell_kind(Cell(written))
            return written, "float" if kind == "unsure point" else kind
        case datetime() if getattr(value, "nanosecond", 0):
            return value.isoformat(), "text"
        case datetime():
            return value.isoformat(), "instant" if value.tzinfo else "datetime"
        case date():
            return value.isoformat(), "date"
        case list() | tuple() | dict():
            return json.dumps(value, ensure_ascii=False, default=_nested), "text"
        case _:
            return _as_text(value), "text"


def as_written(value: Any, *, in_json: bool) -> str | None:
    """Return a value as its input shows it, or None for a null. Raises as `spell` does."""
    match value := plain(value):
        case str():
            return str(value)
        case WrittenFloat():
            return value.written
        case Decimal():
            return format(value, "f")
        case bool() | datetime() if not in_json:
            return str(value)
    spelled = spell(value)
    return None if spelled is None else spelled[0]


def is_text(value: Any) -> bool:
    return isinstance(value, str) and (spelled := spell(value)) is not None and spelled[1] == "text"


def column_type(kinds: Set[CellKind]) -> pa.DataType:
    """The type that holds values of all these kinds. A missing value is NULL, except among texts or alone."""
    kinds = kinds - {"missing"}
    if any(unsure in kinds and sure not in kinds for unsure, sure in _SETTLED_BY.items()):
        return pa.string()
    return next((type_ for held, type_ in _TYPES if kinds and kinds <= held), pa.string())


def _cell_kind(value: Cell) -> CellKind:
    cell = value.strip()
    if _INTEGER.fullmatch(cell):
        return integer_kind(int(cell))
    if cell in MISSING:
        return "missing"
    if _THOUSANDS.fullmatch(cell) and ("." in cell or isinstance(value, SemicolonCell)):
        return "unsure comma" if "," in cell else "unsure point"
    if _is_fraction(cell):
        return "float"
    if isinstance(value, SemicolonCell) and _is_fraction(cell.replace(",", ".")):
        return "comma"
    return "bool" if cell.lower() in ("true", "false") else "text"


def integer_kind(number: int) -> CellKind:
    if abs(number) <= 2**53:
        return "int"
    return "long" if -(2**63) <= number < 2**63 else "text"


def _is_fraction(cell: str) -> bool:
    """Whether it is a number of which a float64 gives back every digit that was written."""
    if not _FRACTION.fullmatch(cell):
        return False
    number, written = float(cell), Decimal(cell)
    digits = len(written.as_tuple().digits)
    return written in (Decimal(repr(number)), Decimal(f"{number:.{digits - 1}e}"))


def _nested(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else _as_text(value)


def _as_text(value: object) -> str:
    if not isinstance(value, date | time | timedelta | Decimal | UUID):
        raise TypeError(f"a value of type {type(value).__name__}")
    return str(value)
