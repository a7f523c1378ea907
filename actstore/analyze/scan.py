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
from actstore.stats import Collected, Moments, Statistic, Sum, UnitSum
from actstore.store.read.blocks import Block as Block
from actstore.store.read.stream import Reader
from actstore.store.selection import Selection, reader_of

_HOOKS_A_TASK = 4  # they share the work of the filter; each holds a Gram matrix
_FEW_TASKS, _MANY_TASKS = 64, 512  # Dask-on-Ray holds the results of all tasks at once
_PARTS_A_TASK = 16  # before there are more than a few tasks


@dataclass(frozen=True, eq=False)
class Measure:
    """How to take a statistic of a block."""

    kind: type[Statistic]
    take: Callable[[Block], Statistic]
    facts: tuple[object, ...] | None = None  # its name and all that `take` depends on, if it is to be cached
    merges: bool = False  # whether those of a union's datasets merge into the union's, which numbers its rows anew


SUM = Measure(Sum, lambda block: Sum.of(block.rows), ("sum",), merges=True)
UNIT_SUM = Measure(UnitSum, lambda block: UnitSum.of(block.rows), ("unit sum",), merges=True)
MOMENTS = Measure(Moments, lambda block: Moments.of(block.rows), ("moments",), merges=True)
ROWS = Measure(Collected, lambda block: Collected(block.rows.astype(np.float32)))

_Wanted = Mapping[str, Sequence[Measure]]  # by hook
_Found = dict[tuple[str, int], Statistic]  # by hook, and by the measure's place among that hook's


def scan(
    selections: Sequence[Selection],
    measures: Sequence[Measure] | Callable[[str], Sequence[Measure]],
    executor: Executor,
) -> list[dict[str, list[Any]]]:
    """For each selection and hook, a statistic for each of the measures, which may differ by hook.

    What is cached is not read again, even if it is only one dataset of a union. An empty selection is an error.
    """
    asked = [{h: measures(h) if callable(measures) else measures for h in selection.hooks} for selection in selections]
    apart = [_apart(selection, wanted) for selection, wanted in zip(selections, asked, strict=True)]
    pairs = [(reader, wanted) for readers, wanted in zip(apart, asked, strict=True) for reader in readers]
    taken, answers = iter(_take(pairs, executor)), []
    for readers, wanted in zip(apart, asked, strict=True):
        if not (with_rows := [held for _ in readers if (held := next(taken))]):
            raise readers[0].empty_error()
        answers.append(
            {hook: [_in_turn([held[hook, how] for held in with_rows]) for how in some] for hook, some in wanted.items()}
        )
    return answers


def is_cached(selection: Selection, measures: Sequence[Measure]) -> bool:
    """Whether `scan` would read no activations."""
    wanted = dict.fromkeys(selection.hooks, measures)
    return all(len(_known(reader, wanted)) == len(wanted) * len(measures) for reader in _apart(selection, wanted))


def _apart(selection: Selection, wanted: _Wanted) -> list[Reader]:
    merges = all(measure.merges for measures in wanted.values() for measure in measures)
    return reader_of(selection).apart() if merges else [reader_of(selection)]


def _in_turn(statistics: Sequence[Statistic]) -> Statistic:
    return functools.reduce(lambda one, other: one.merge(other), statistics)


def _take(pairs: Sequence[tuple[Reader, _Wanted]], executor: Executor) -> list[dict[tuple[str, Measure], Statistic]]:
    """Each reader's statistics. One without rows has none."""
    known = [_known(reader, wanted) for reader, wanted in pairs]
    jobs = [
        (reader, held, group)
        for (reader, wanted), held in zip(pairs, known, strict=True)
        for group in _groups(_missing(reader, wanted, held) if reader.record.has_rows else {})
    ]
    leaves = [_leaves(reader, group, len(jobs)) for reader, _, group in jobs]
    folded = executor.compute(
        [_merged(tasks) for tasks in leaves],
        [task for tasks in leaves for task in tasks],
        label="Scanning",
        check=pairs[0][0].require_visible,
    )
    for (reader, held, group), statistics in zip(jobs, folded, strict=True):
        taken = {(hook, group[hook][index]): statistic for (hook, index), statistic in statistics.items()}
        held |= taken
        reader.remember([(hook, how.facts, value) for (hook, how), value in taken.items() if how.facts is not None])
    return known


def _known(reader: Reader, wanted: _Wanted) -> dict[tuple[str, Measure], Statistic]:
    if not reader.record.has_rows and all(set(measures) <= {SUM, UNIT_SUM, MOMENTS} for measures in wanted.values()):
        known: dict[tuple[str, Measure], Statistic] = {}
        for hook, measures in wanted.items():
            if not (summary := reader.summary(hook)).moments.count:
                return {}
            kept = summary.statistics(reader.view.center_rows)
            known |= {(hook, measure): kept[measure.kind] for measure in measures}
        return known
    reader.require_rows()
    asked = [(hook, measure) for hook, measures in wanted.items() for measure in measures if measure.facts is not None]
    cached = reader.cached([(hook, measure.facts or (), measure.kind) for hook, measure in asked])
    return {key: statistic for key, statistic in zip(asked, cached, strict=True) if statistic is not None}


def _missing(reader: Reader, wanted: _Wanted, known: Mapping[tuple[str, Measure], Statistic]) -> _Wanted:
    """What is left to take. The cheap sums come along, so that a later cosine or vector need not read again."""
    left = {hook: [m for m in measures if (hook, m) not in known] for hook, measures in wanted.items()}
    cheap = {
        hook: [measure for measure in (SUM, UNIT_SUM) if measure not in wanted[hook]]
        for hook, measures in left.items()
        if any(measure.facts for measure in measures)
    }
    cached = _known(reader, cheap)
    return {
        hook: measures + [measure for measure in cheap.get(hook, ()) if (hook, measure) not in cached]
        for hook, measures in left.items()
        if measures
    }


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
    for block in reader.blocks(list(wanted), reader.pieces(parts=parts)):
        for index, measure in enumerate(wanted[block.hook]):
            _push(stacks.setdefault((block.hook, index), []), measure.take(block))
    return {key: _in_turn(stack) for key, stack in stacks.items()}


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
