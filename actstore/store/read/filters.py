"""Filters: DuckDB predicates that can see the columns of the rows they judge, and nothing else."""

import functools
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from actstore.errors import UsageError, flag, listing, suggestion
from actstore.store.format.columns import how_to_get

MAX_FILTER_CHARACTERS = 100_000

T = TypeVar("T")

_SEALED: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "1GB",
    "threads": 1,
}
# By default these follow the machine's TZ and locale, and a filter's cached answer is shared between machines.
_SETTINGS = "SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET lock_configuration = true"
_BEYOND_THE_ROW = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "*",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column number",
}
# DuckDB calls these stable within a query, but they read the clock, its settings or its catalog.
_SURROUNDINGS = re.compile(
    r"current_|get_current|json_serialize|(now|today|age|getvariable|in_search_path)$|txid_|transaction_"
)
# Other macros expand to catalog queries or to pauses.
_PURE_MACROS = re.compile(r"list_|array_|md5_|(if|nullif|split_part|fdiv|fmod|days_in_month|date_add|json)$")


def columns_of(predicate: str, known: Sequence[str]) -> list[str]:
    """The columns that a filter reads. Refuses one whose answer could depend on anything else."""
    if len(predicate) > MAX_FILTER_CHARACTERS:
        raise UsageError(
            f"The filter has {len(predicate):,} characters, and the limit is {MAX_FILTER_CHARACTERS:,}. "
            "Put the condition in a column of the input instead."
        )
    spellings = {name.lower(): name for name in known}
    used = []
    for name in names_in(predicate):
        if name.lower() not in spellings:
            step = how_to_get(name) or suggestion(name, known) or " Text goes in single quotes: genre = 'fantasy'."
            raise _refusal(predicate, f"there is no column {name!r:.80}, only {listing(known, 30)}.{step}")
        used.append(spellings[name.lower()])
    return list(dict.fromkeys(used))


def evaluate(predicate: str, table: pa.Table) -> NDArray[np.bool_]:
    """Which rows of the table pass. As in SQL, one for which the filter is NULL does not."""
    try:
        answers = _answers(predicate, table)
    except duckdb.Error as error:
        raise _refusal(predicate, _first_line(error)) from None
    if answers.schema.types != [pa.bool_()] or len(answers) != len(table):
        raise _refusal(predicate, "it must be true or false for each row. Compare with something, as in label = 1.")
    return np.asarray(answers[0].fill_null(False), dtype=bool)


def _answers(predicate: str, table: pa.Table) -> pa.Table:
    """An empty column has no type. So a filter that cannot take it in its stored type gets plain NULLs."""
    try:
        return _run(lambda sql: sql.from_arrow(table).select(duckdb.SQLExpression(predicate)).to_arrow_table())
    except (duckdb.BinderException, duckdb.ConversionException):
        empty = [name for name in table.column_names if len(table) == table[name].null_count]
        if not len(table) or all(table[name].type == pa.null() for name in empty):
            raise
    untyped = {name: pa.nulls(len(table)) if name in empty else table[name] for name in table.column_names}
    return _answers(predicate, pa.table(untyped))


def query(table: pa.Table, name: str, statement: str) -> pa.Table:
    """The answer to a statement of our own about one table."""

    def answer(sql: duckdb.DuckDBPyConnection) -> pa.Table:
        try:
            return sql.register(name, table).sql(statement).to_arrow_table()
        finally:
            sql.unregister(name)

    return _run(answer)


def syntax_tree(predicate: str) -> dict[str, Any]:
    """DuckDB's reading of a filter that `columns_of` has accepted."""
    tree: dict[str, Any] = _parsed(predicate)["statements"][0]["node"]["select_list"][0]
    return tree


def as_sql(nodes: Sequence[dict[str, Any]]) -> str:
    """Nodes of a syntax tree as SQL again, with commas between them."""
    statement = _parsed("1")["statements"][0]
    tree = {**_parsed("1"), "statements": [{**statement, "node": {**statement["node"], "select_list": nodes}}]}
    rows = _run(lambda sql: sql.execute("SELECT json_deserialize_sql(?::JSON)", [json.dumps(tree)]).fetchall())
    return str(rows[0][0]).removeprefix("SELECT ")


@functools.lru_cache(maxsize=8)
def _parsed(predicate: str) -> Any:
    duckdb.SQLExpression(predicate)  # exactly one expression, so the statement below is only that
    rows = _run(lambda sql: sql.execute("SELECT json_serialize_sql(?)", [f"SELECT {predicate}"]).fetchall())
    return json.loads(rows[0][0])


@functools.lru_cache(maxsize=64)
def names_in(predicate: str) -> tuple[str, ...]:
    try:
        nodes = list(_nodes(_parsed(predicate)["statements"]))
    except (duckdb.Error, RecursionError, KeyError, UnicodeError, TypeError) as error:
        raise _refusal(predicate, f"{_first_line(error)}. Write one SQL condition: genre = 'fantasy'.") from None
    for node in nodes:
        if node["class"] in _BEYOND_THE_ROW:
            raise _refusal(predicate, f"it holds {_BEYOND_THE_ROW[node['class']]}. Use one row's columns alone.")
        if node["class"] == "FUNCTION" and node["function_name"].lower() not in _pure_functions():
            raise _refusal(
                predicate,
                f"{node['function_name']:.80}() is not a function of one row's values. Leave it out; "
                f"for random rows use {flag('sample')}.",
            )
    bound = {name for node in nodes if node["class"] == "LAMBDA" for name in _references(_nodes(node["lhs"]))}
    if any(name.lower() in _all_functions() for name in bound):  # outside the lambda it would be a call
        raise _refusal(predicate, "a lambda's parameter has the name of a function. Call it x.")
    return tuple(name for name in _references(iter(nodes)) if name not in bound)


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        if "class" in tree:
            yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for child in tree:
            yield from _nodes(child)


def _references(nodes: Iterator[dict[str, Any]]) -> Iterator[str]:
    """Column names, among them the receiver of a method call such as text.lower()."""
    for node in nodes:
        if node["class"] == "COLUMN_REF":
            yield node["column_names"][0]
        elif node["class"] == "FUNCTION" and node.get("schema") not in (None, "", "main", "system"):
            yield node["schema"]


@functools.cache
def _all_functions() -> dict[str, tuple[str, bool]]:
    listed = "SELECT function_name, min(function_type), bool_or(stability = 'VOLATILE') FROM duckdb_functions()"
    rows = _run(lambda sql: sql.execute(f"{listed} WHERE function_type IN ('scalar', 'macro') GROUP BY 1").fetchall())
    return {name: (kind, bool(volatile)) for name, kind, volatile in rows}


@functools.cache
def _pure_functions() -> frozenset[str]:
    return frozenset(
        name
        for name, (kind, volatile) in _all_functions().items()
        if (_PURE_MACROS.match(name) if kind == "macro" else not volatile and not _SURROUNDINGS.match(name))
    )


# Connections that are not in use, by process: neither threads nor forks can share one. A fork must not close those
# of its parent either, which would crash it.
_idle: dict[int, list[duckdb.DuckDBPyConnection]] = {}


def _run(work: Callable[[duckdb.DuckDBPyConnection], T]) -> T:
    """Work on a connection. DuckDB cannot stop within a costly function, so the main thread only waits for it."""
    idle = _idle.setdefault(os.getpid(), [])
    try:
        connection = idle.pop()
    except IndexError:
        connection = duckdb.connect(config=_SEALED)
        connection.execute(_SETTINGS)
    answer: Future[T] = Future()

    def finish() -> None:
        try:
            answer.set_result(work(connection))
        except BaseException as error:
            answer.set_exception(error)

    if threading.current_thread() is threading.main_thread():
        threading.Thread(target=finish, daemon=True).start()
    else:
        finish()
    try:
        return answer.result()
    finally:
        if answer.done():
            idle.append(connection)
        else:
            connection.interrupt()


def _first_line(error: Exception) -> str:
    return f"{str(error).partition(chr(10))[0]:.300}"


def _refusal(predicate: str, reason: str) -> UsageError:
    return UsageError(f"Cannot filter by {predicate!r:.120}: {reason}")
