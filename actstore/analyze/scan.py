"""The one pass that every analysis makes: Dask folds blocks of rows into statistics, which are cached.

How the rows are cut into blocks and tasks depends on the store alone, and merges keep their order, so an answer does
not depend on the scheduler or on the number of workers.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.delayed import Delayed, delayed

from actstore.runtime.executor import Executor
from actstore.runtime.schedulers import stretches
from actstore.stats import Collected, Floats, Integers, Moments, Statistic, Sum, UnitSum
from actstore.store.reader import Reader
from actstore.store.selection import Selection, reader_of

_HOOKS_A_TASK = 4  # they share the work of the filter; each holds a Gram matrix
_FEW_TASKS, _MANY_TASKS = 64, 512  # Dask-on-Ray holds the results of all tasks at once
_PARTS_A_TASK = 16  # before there are more than a few tasks


@dataclass(frozen=True)
class Block:
    """Some thousands of a selection's rows, in float64."""

    rows: Floats
    positions: Integers
    sequences: Integers
    part: int
    start: int  # of these rows, among those of the part's piece


@dataclass(frozen=True, eq=False)
class Measure:
    """How to take a statistic of a block."""

    kind: type[Statistic]
    take: Callable[[Block], Statistic]
    facts: tuple[object, ...] | None = None  # its name and all that `take` depends on, if it is to be cached


SUM = Measure(Sum, lambda block: Sum.of(block.rows), ("sum",))
UNIT_SUM = Measure(UnitSum, lambda block: UnitSum.of(block.rows), ("unit sum",))
MOMENTS = Measure(Moments, lambda block: Moments.of(block.rows), ("moments",))
ROWS = Measure(Collected, lambda block: Collected(block.rows.astype(np.float32)))

_Wanted = Mapping[str, Sequence[Measure]]  # by hook
_Found = dict[tuple[str, int], Statistic]  # by hook, and by the measure's place among that hook's


def scan(
    selections: Sequence[Selection],
    measures: Sequence[Measure] | Callable[[str], Sequence[Measure]],
    executor: Executor,
) -> list[dict[str, list[Any]]]:
    """For each selection and hook, a statistic for each of the measures, which may differ by hook.

    What is cached is not read again. An empty selection is an error.
    """
    asked = [{h: measures(h) if callable(measures) else measures for h in selection.hooks} for selection in selections]
    readers = [reader_of(selection) for selection in selections]
    known = [_known(reader, wanted) for reader, wanted in zip(readers, asked, strict=True)]
    jobs = [
        (reader, held, group)
        for reader, wanted, held in zip(readers, asked, known, strict=True)
        for group in _groups(_missing(reader, wanted, held))
    ]
    leaves = [_leaves(reader, group, len(jobs)) for reader, _, group in jobs]
    folded = executor.compute(
        [_merged(tasks) for tasks in leaves],
        [task for tasks in leaves for task in tasks],
        label="Scanning",
        check=readers[0].require_visible,
    )
    for (reader, held, group), statistics in zip(jobs, folded, strict=True):
        if not statistics:
            raise reader.empty_error()
        for (hook, index), statistic in statistics.items():
            held[hook, group[hook][index]] = statistic
            if (facts := group[hook][index].facts) is not None:
                reader.remember(hook, facts, statistic)
    return [
        {hook: [held[hook, measure] for measure in some] for hook, some in wanted.items()}
        for wanted, held in zip(asked, known, strict=True)
    ]


def is_cached(selection: Selection, measures: Sequence[Measure]) -> bool:
    """Whether `scan` would read no activations."""
    return all(len(_known(reader_of(selection), {hook: measures})) == len(measures) for hook in selection.hooks)


def _known(reader: Reader, wanted: _Wanted) -> dict[tuple[str, Measure], Statistic]:
    known = dict[tuple[str, Measure], Statistic]()
    for hook, measures in wanted.items():
        if not reader.record.has_rows and set(measures) <= {SUM, UNIT_SUM, MOMENTS}:
            summary = reader.summary(hook)
            if not summary.moments.count:
                raise reader.empty_error()
            kept = summary.statistics(reader.view.center_rows)
            known |= {(hook, measure): kept[measure.kind] for measure in measures}
            continue
        reader.require_rows()
        for measure in measures:
            if measure.facts is not None and (cached := reader.cached(hook, measure.facts, measure.kind)):
                known[hook, measure] = cached
    return known


def _missing(reader: Reader, wanted: _Wanted, known: Mapping[tuple[str, Measure], Statistic]) -> _Wanted:
    """What is left to take. The cheap sums come along, so that a later cosine or vector need not read again."""
    missing = {}
    for hook, measures in wanted.items():
        if left := [measure for measure in measures if (hook, measure) not in known]:
            cheap = [SUM, UNIT_SUM] if any(measure.facts for measure in left) else []
            missing[hook] = left + [
                m for m in cheap if m not in measures and not reader.cached(hook, m.facts or (), m.kind)
            ]
    return missing


def _groups(wanted: _Wanted) -> Iterator[_Wanted]:
    hooks = list(wanted)
    for first in range(0, len(hooks), _HOOKS_A_TASK):
        yield {hook: wanted[hook] for hook in hooks[first : first + _HOOKS_A_TASK]}


def _leaves(reader: Reader, wanted: _Wanted, jobs: int) -> list[Delayed]:
    parts = reader.parts()
    most = min(max(len(parts) // _PARTS_A_TASK, _FEW_TASKS // jobs, 1), max(_MANY_TASKS // jobs, 1))
    # Dask would search a task's arguments for more tasks, so they are bound first.
    return [delayed(functools.partial(_fold, reader, wanted, some))() for some in stretches(parts, most) or [[]]]


def _fold(reader: Reader, wanted: _Wanted, parts: Sequence[int]) -> _Found:
    stacks: dict[tuple[str, int], list[Statistic]] = {}
    for part in parts:
        piece = reader.piece(part)
        sequences = piece.sequence_numbers
        for hook, measures in wanted.items():
            for where, rows in reader.blocks(piece, hook):
                block = Block(rows, piece.positions[where], sequences[where], part, where.start)
                for index, measure in enumerate(measures):
                    _push(stacks.setdefault((hook, index), []), measure.take(block))
    return {key: functools.reduce(lambda one, other: one.merge(other), stack) for key, stack in stacks.items()}


def _push(stack: list[Statistic], statistic: Statistic) -> None:
    """Merge like sizes: one of fixed size at once, and one that grows in pairs, so that it is seldom copied."""
    while stack and _size(stack[-1]) < 2 * _size(statistic):
        statistic = stack.pop().merge(statistic)
    stack.append(statistic)


def _size(statistic: Statistic) -> int:
    return sum(np.size(getattr(statistic, field.name)) for field in dataclasses.fields(statistic))


def _merged(tasks: Sequence[Delayed]) -> Delayed:
    if len(tasks) == 1:
        return tasks[0]
    merged: Delayed = delayed(_merge)(_merged(tasks[: len(tasks) // 2]), _merged(tasks[len(tasks) // 2 :]))
    return merged


def _merge(one: _Found, other: _Found) -> _Found:
    return {key: one[key].merge(other[key]) for key in one} if one and other else one or other
