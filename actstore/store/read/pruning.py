"""Which parts a filter can skip, and which pass it whole, from each column's lowest and highest value in each part.

DuckDB parses the filter and makes every comparison, so a value is compared with a bound just as with a row. What is
not a comparison of a column with constants decides nothing, and those parts' tables are read.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from actstore.stats import Flags
from actstore.store.read import filters

_MOST_COMPARISONS = 200  # each is a query; those past this many decide nothing
_OPERATORS = {
    "COMPARE_LESSTHAN": ("<", ">"),
    "COMPARE_LESSTHANOREQUALTO": ("<=", ">="),
    "COMPARE_GREATERTHAN": (">", "<"),
    "COMPARE_GREATERTHANOREQUALTO": (">=", "<="),
}


@dataclass(frozen=True)
class Outcomes:
    """For each part, whether a condition may be true, false or NULL for some row."""

    true: Flags
    false: Flags
    null: Flags

    def __invert__(self) -> Outcomes:
        return Outcomes(self.false, self.true, self.null)

    def __and__(self, other: Outcomes) -> Outcomes:
        return Outcomes(self.true & other.true, self.false | other.false, self.null | other.null)

    def __or__(self, other: Outcomes) -> Outcomes:
        return Outcomes(self.true | other.true, self.false & other.false, self.null | other.null)

    @property
    def certain(self) -> Flags:
        """Whether every row passes."""
        return ~(self.false | self.null)


def outcomes(predicate: str, facts: pa.Table) -> Outcomes:
    """`facts` is what `index.bounds` gives."""
    return _Judge(facts).of(filters.syntax_tree(predicate))


class _Judge:
    def __init__(self, facts: pa.Table) -> None:
        self._facts, self._queries = facts, 0
        self._columns = {name[4:].lower(): name[4:] for name in facts.column_names if name.startswith("low.")}
        self._unknown = Outcomes(*np.ones((3, len(facts)), bool))

    def of(self, node: dict[str, Any]) -> Outcomes:
        kind, children = node["type"], node.get("children", [])
        if kind in ("CONJUNCTION_AND", "CONJUNCTION_OR"):
            result = self.of(children[0])
            for child in children[1:]:
                result = result & self.of(child) if kind == "CONJUNCTION_AND" else result | self.of(child)
            return result
        if kind == "OPERATOR_NOT":
            return ~self.of(children[0])
        if kind in ("OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL") and (name := self._column(children[0])):
            has_nulls, has_values = self._presence(name)
            is_null = Outcomes(has_nulls, has_values, np.zeros_like(has_nulls))
            return is_null if kind == "OPERATOR_IS_NULL" else ~is_null
        if kind in ("COMPARE_IN", "COMPARE_NOT_IN"):
            among = self._among(children[0], children[1:])
            return among if kind == "COMPARE_IN" else ~among
        if kind == "COMPARE_BETWEEN":
            ends = [node["lower"], node["upper"]]
            return self._compare(node["input"], ends, "high >= {0} AND low <= {1}", "low >= {0} AND high <= {1}")
        if kind not in (*_OPERATORS, "COMPARE_EQUAL", "COMPARE_NOTEQUAL"):
            return self._unknown
        swapped = self._column(node["left"]) is None
        column, constant = (node["right"], node["left"]) if swapped else (node["left"], node["right"])
        if kind not in _OPERATORS:
            return self._among(column, [constant]) if kind == "COMPARE_EQUAL" else ~self._among(column, [constant])
        low, high = (f"{bound} {_OPERATORS[kind][swapped]} {{0}}" for bound in ("low", "high"))
        return self._compare(column, [constant], f"{low} OR {high}", f"{low} AND {high}")

    def _column(self, node: dict[str, Any]) -> str | None:
        names = node.get("column_names", ())
        return self._columns.get(names[0].lower()) if node["class"] == "COLUMN_REF" and len(names) == 1 else None

    def _presence(self, name: str) -> tuple[Flags, Flags]:
        nulls = np.asarray(self._facts[f"nulls.{name}"])
        return nulls > 0, nulls < np.asarray(self._facts["sequences"])

    def _among(self, column: dict[str, Any], constants: list[dict[str, Any]]) -> Outcomes:
        if len(constants) == 1:
            return self._compare(column, constants, "high >= {0} AND low <= {0}", "low >= {0} AND high <= {0}")
        some = "EXISTS (SELECT 1 FROM (SELECT unnest([{all}]) AS item) WHERE high >= item AND low <= item)"
        return self._compare(column, constants, some, "low = high AND low IN ({all})")

    def _compare(self, column: dict[str, Any], constants: list[dict[str, Any]], some: str, every: str) -> Outcomes:
        """`some` and `every` are SQL over the bounds: whether some value between them may pass, and whether all do."""
        name, self._queries = self._column(column), self._queries + 1
        kinds = set(map(_kind_of_constant, constants))  # constants of several kinds would convert each other
        if name is None or self._queries > _MOST_COMPARISONS or len(kinds) > 1 or None in kinds:
            return self._unknown
        bounds = pa.table({bound: self._facts[f"{bound}.{name}"] for bound in ("low", "high")})
        if bounds["low"].type == pa.string() and kinds != {"STRING"}:  # it would be converted, and change its order
            return self._unknown
        if bounds["low"].type == pa.float64() and "{all}" in some:  # a list would round decimals in its own way
            return self._unknown
        try:
            if "{all}" in some:
                some, every = (test.format(all=filters.as_sql(constants)) for test in (some, every))
            else:
                some, every = (test.format(*(filters.as_sql([one]) for one in constants)) for test in (some, every))
            answers = filters.query(
                bounds.append_column("part", [np.arange(len(bounds))]),
                "bounds",
                f"SELECT low IS NULL OR high IS NULL OR ({some}), coalesce({every}, false) FROM bounds ORDER BY part",
            )
        except duckdb.Error:
            return self._unknown
        (may_pass, all_pass), (has_nulls, has_values) = map(np.asarray, answers.columns), self._presence(name)
        return Outcomes(has_values & may_pass, has_values & ~all_pass, has_nulls)


def _kind_of_constant(node: dict[str, Any]) -> str | None:
    """For a literal that is not NULL, or one such as DATE '2024-01-31'."""
    if node["class"] == "CAST" and not node["try_cast"] and _kind_of_constant(node["child"]) == "STRING":
        return str(node["type_expr"]["type_name"]).lower()
    literal = node["literal"] if node["class"] == "CONSTANT" else {}
    if literal.get("kind") in ("INTEGER", "NUMERIC"):
        return "exact" if re.fullmatch(r"-?[\d.]{1,19}", literal["text"]) else "rounded"
    return literal["kind"] if literal.get("kind") in ("STRING", "BOOLEAN") else None
