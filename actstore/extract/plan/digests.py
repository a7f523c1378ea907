"""The bytes of which a column's digest is taken. Fingerprints depend on them, so they never change.

They are a line for each value, as Python's `ascii` writes it. Arrow writes the lines of numbers, which is much faster.
"""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_PLAIN_FLOATS = (1e-4, 1e9)  # between which neither Python nor Arrow writes an exponent


def lines_of(column: pa.ChunkedArray) -> Any:
    if column.null_count == len(column):
        return b"None\n" * len(column)
    if pa.types.is_integer(column.type):
        return _joined(column.combine_chunks().cast(pa.large_string()))
    if pa.types.is_float64(column.type):
        return _joined(_float_texts(column.combine_chunks()))
    if pa.types.is_temporal(column.type):  # how Python prints a time zone depends on what is installed
        column = column.cast(pa.string())
    return "\n".join([*map(ascii, column.to_pylist()), ""]).encode()


def _float_texts(numbers: pa.Array) -> pa.Array:
    """Both write the shortest digits that give the number back, but Arrow writes 3 for Python's 3.0."""
    lowest, highest = _PLAIN_FLOATS
    sizes = pc.abs(numbers)
    is_plain = pc.or_(pc.and_(pc.greater_equal(sizes, lowest), pc.less(sizes, highest)), pc.equal(sizes, 0))
    texts = numbers.cast(pa.string())
    texts = pc.if_else(pc.equal(pc.floor(numbers), numbers), pc.binary_join_element_wise(texts, ".0", ""), texts)
    is_other = pc.invert(is_plain.fill_null(True))
    others = pa.array(map(ascii, numbers.filter(is_other).to_pylist()), pa.string())
    return pc.replace_with_mask(texts, is_other, others).cast(pa.large_string())


def _joined(texts: pa.Array) -> Any:
    lines = pa.concat_arrays([texts.fill_null("None"), pa.array([""], texts.type)])
    whole = pa.LargeListArray.from_arrays([0, len(lines)], lines)
    return pc.binary_join(whole, pa.scalar("\n", texts.type))[0].as_buffer()
