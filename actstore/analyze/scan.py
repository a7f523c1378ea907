"""The one pass that every analysis makes: Dask folds blocks of rows into statistics, which are cached.

How the rows are cut into blocks and tasks depends on the store alone, and merges keep their order, so an answer does
not depend on the scheduler or on the number of workers.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from dask.delayed import Delayed, delayed

from actstore.errors import UsageError, flag
from actstore.hooks import is_residual, stored_hook
from actstore.runtime import Executor, stretches
from actstore.stats import WIDEST_SQUARE, Collected, Moments, Statistic, Sum, Summary, UnitSum
from actstore.store import Block as Block, Selection, load_statistic, save_statistic, stored_summary

_HOOKS_A_TASK = 4  # they share the work of the filter; each holds a Gram matrix
_FEW_TASKS, _MANY_TASKS = 64, 512  # Dask-on-Ray holds the results of all tasks at once
_PARTS_A_TASK = 16  # before there are more than a few tasks
_MOST_FACTOR_VALUES = 1 << 26
_ROWS_READ = -1  # in the place of a measure: the count of the stored rows that a task has read


@dataclass(frozen=True, eq=False)
class Measure:
    """How to take a statistic of a block."""

    kind: type[Statistic]
    take: Callable[[Block], Statistic]
    facts: tuple[object, ...] | None = None  # its name and all that `take` depends on, if it is to be cached
    merges: bool = False  # whether those of a union's datasets merge into the union's, which numbers its rows anew
    alone: bool = False  # whether each hook has its own rows; otherwise they match, and go if massive at any hook
    dtype: type[np.floating[Any]] = np.float64  # the narrowest type of rows that it takes
    add: Callable[[Any, Block], Statistic] | None = None  # a quicker way to take one more block into a statistic


SUM = Measure(Sum, lambda block: Sum.of(block.rows), ("sum",), merges=True, alone=True)
UNIT_SUM = Measure(UnitSum, lambda block: UnitSum.of(block.rows), ("unit sum",), merges=True, alone=True)
MOMENTS = Measure(Moments, lambda block: Moments.of(block.rows), ("moments",), merges=True, alone=True)
ROWS = Measure(Collected, lambda block: Collected(block.rows), dtype=np.float32)

_Wanted = Mapping[str, Sequence[Measure]]  # by hook
_Known = dict[tuple[str, Measure], Statistic]
S = TypeVar("S", bound=Statistic)
T = TypeVar("T")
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
    for selection, wanted in zip(selections, asked, strict=True):
        require_narrow(selection, [hook for hook in wanted if any(measure.kind is Moments for measure in wanted[hook])])
    shares = [_shares(selection, wanted) for selection, wanted in zip(selections, asked, strict=True)]
    taken = iter(_take(list(itertools.chain(*shares)), executor))
    answers = []
    for selection, wanted, some in zip(selections, asked, shares, strict=True):
        held: dict[tuple[str, Measure], list[Statistic]] = {}
        for key, statistic in itertools.chain(*(known.items() for known in itertools.islice(taken, len(some)))):
            held.setdefault(key, []).append(statistic)
        if any((hook, measure) not in held for hook in wanted for measure in wanted[hook]):
            raise selection.empty_error()
        answers.append({hook: [_in_turn(held[hook, measure]) for measure in wanted[hook]] for hook in wanted})
        selection.note_massive(each_alone=_are_alone(wanted))
    return answers


def require_narrow(selection: Selection, hooks: Sequence[str]) -> None:
    """Refuse a readout that is too wide for a (width, width) matrix, unless there are few enough rows to do without."""
    widest = max(map(selection.width, hooks), default=0)
    if selection.readout and widest > WIDEST_SQUARE and len(selection) * widest > _MOST_FACTOR_VALUES:
        raise UsageError(
            f"This needs a matrix of {widest:,} × {widest:,} values, since {selection.readout.name} is that wide. Use "
            f"`analyze features`, take {flag('sample', _MOST_FACTOR_VALUES // widest)}, or leave out {flag('through')}."
        )


def scan_rows(
    selections: Sequence[Selection],
    folds: Sequence[Callable[[range], Any]],
    finish: Callable[[Any], T],
    spans: Sequence[range],
    executor: Executor,
) -> list[T]:
    """A scan for statistics of several hooks or selections at once, whose tasks are spans of rows and not parts.

    Each fold takes its statistic of each span. Those of several spans are merged. They are given to `finish` before
    they leave the workers.
    """
    leaves = [[delayed(functools.partial(fold, rows))() for rows in spans] for fold in folds]
    results = [delayed(finish)(_merged(tasks, _merge_one)) for tasks in leaves]
    if len(spans) == 1:  # so that no worker hands a large statistic on
        results = [delayed(functools.partial(_finished, fold, finish, spans[0]))() for fold in folds]
        leaves = [results]
    check = functools.partial(_require_visible, selections)
    return executor.compute(results, list(itertools.chain(*leaves)), label="Scanning", check=check)


def _finished(fold: Callable[[range], S], finish: Callable[[S], T], rows: range) -> T:
    return finish(fold(rows))


def _require_visible(selections: Sequence[Selection]) -> None:
    for selection in selections:
        selection.union.require_visible()


def is_cached(selection: Selection, measures: Sequence[Measure]) -> bool:
    """Whether `scan` would read no activations."""
    wanted = dict.fromkeys(selection.hooks, measures)
    return all(len(_known(one, some)) == len(some) * len(measures) for one, some in _shares(selection, wanted))


def _are_alone(wanted: _Wanted) -> bool:
    return all(measure.alone for measures in wanted.values() for measure in measures)


def _shares(selection: Selection, wanted: _Wanted) -> list[tuple[Selection, _Wanted]]:
    """What is scanned and cached by itself: each dataset of a union, and each hook that has rows of its own."""
    merges = all(measure.merges for measures in wanted.values() for measure in measures)
    datasets = selection.apart() if merges else [selection]
    if not (_are_alone(wanted) and selection.view.drop_massive):
        return [(one, wanted) for one in datasets]
    groups: dict[str, dict[str, Sequence[Measure]]] = {}
    for hook, measures in wanted.items():
        groups.setdefault(hook if is_residual(hook) else "", {})[hook] = measures
    return [(one.alone(*group), group) for one in datasets for group in groups.values()]


def _in_turn(statistics: Sequence[Statistic]) -> Statistic:
    return functools.reduce(_merge_one, statistics)


def _take(pairs: Sequence[tuple[Selection, _Wanted]], executor: Executor) -> list[_Known]:
    """Each selection's statistics. One without rows has none."""
    known = [_known(selection, wanted) for selection, wanted in pairs]
    jobs = [
        (selection, held, group)
        for (selection, wanted), held in zip(pairs, known, strict=True)
        for group in _groups(_missing(selection, wanted, held) if selection.record.has_rows else {})
    ]
    for selection, _, group in jobs:
        selection.prepare(list(group))
    leaves = [_leaves(selection, group, len(jobs)) for selection, _, group in jobs]
    folded = executor.compute(
        [_merged(tasks, _merge_all) for tasks in leaves],
        [task for tasks in leaves for task in tasks],
        label="Scanning",
        check=pairs[0][0].union.require_visible,
    )
    for (selection, held, group), statistics in zip(jobs, folded, strict=True):
        taken = {
            (hook, group[hook][index]): statistic
            for (hook, index), statistic in statistics.items()
            if index != _ROWS_READ
        }
        held |= taken
        _remember(selection, taken, {hook: statistics[hook, _ROWS_READ] for hook, _ in taken})
    return known


def _remember(selection: Selection, taken: _Known, rows_read: Mapping[str, Any]) -> None:
    named = [
        (hook, measure.facts, statistic, rows_read[hook].count * selection.row_bytes(hook))
        for (hook, measure), statistic in taken.items()
        if measure.facts is not None
    ]
    list(selection.union.storage.map(lambda one: save_statistic(selection, *one), named))


def _known(selection: Selection, wanted: _Wanted) -> _Known:
    """From the cache or, for a dataset without rows, from its summaries."""
    asked = [(hook, measure) for hook, measures in wanted.items() for measure in measures]
    if not selection.record.has_rows and all(measure in (SUM, UNIT_SUM, MOMENTS) for _, measure in asked):
        summaries = {hook: _summary(selection, hook) for hook in wanted}
        if not all(summary.moments.count for summary in summaries.values()):
            return {}
        kept = {hook: summary.statistics(selection.view.center_rows) for hook, summary in summaries.items()}
        return {(hook, measure): kept[hook][measure.kind] for hook, measure in asked}
    selection.union.require_rows()
    named = [(hook, measure) for hook, measure in asked if measure.facts is not None]
    arguments = [(hook, measure.facts or (), measure.kind) for hook, measure in named]
    cached = selection.union.storage.map(lambda one: load_statistic(selection, *one), arguments)
    return {key: statistic for key, statistic in zip(named, cached, strict=True) if statistic is not None}


def _summary(selection: Selection, hook: str) -> Summary:
    if hook != stored_hook(hook):
        selection.union.require_rows()
    return stored_summary(selection.union.first, hook, selection.view.keep_first, selection.keeps_massive)


def _missing(selection: Selection, wanted: _Wanted, known: _Known) -> _Wanted:
    """What is left to take. The cheap sums come along, so that a later cosine or vector need not read again."""
    left = {hook: [m for m in measures if (hook, m) not in known] for hook, measures in wanted.items()}
    cheap = {
        hook: [measure for measure in (SUM, UNIT_SUM) if measure not in wanted[hook]]
        for hook, measures in left.items()
        if any(measure.facts and measure.dtype is np.float64 for measure in measures)
    }
    cached = _known(selection, cheap)
    return {
        hook: measures + [measure for measure in cheap.get(hook, ()) if (hook, measure) not in cached]
        for hook, measures in left.items()
        if measures
    }


def _groups(wanted: _Wanted) -> Iterator[_Wanted]:
    """The heads of a layer stay together, so that it is read once."""
    layers = list(dict.fromkeys(map(stored_hook, wanted)))
    for first in range(0, len(layers), _HOOKS_A_TASK):
        some = layers[first : first + _HOOKS_A_TASK]
        yield {hook: measures for hook, measures in wanted.items() if stored_hook(hook) in some}


def _leaves(selection: Selection, wanted: _Wanted, jobs: int) -> list[Delayed]:
    parts = selection.parts()
    most = min(max(len(parts) // _PARTS_A_TASK, _FEW_TASKS // jobs, 1), max(_MANY_TASKS // jobs, 1))
    # Dask would search a task's arguments for more tasks, so they are bound first.
    return [delayed(functools.partial(_fold, selection, wanted, some))() for some in stretches(parts, most) or [[]]]


def _fold(selection: Selection, wanted: _Wanted, parts: Sequence[int]) -> _Found:
    stacks: dict[tuple[str, int], list[Statistic]] = {}
    dtype = np.result_type(*(measure.dtype for measures in wanted.values() for measure in measures))
    for block in selection.blocks(list(wanted), selection.pieces(["position"], parts), dtype):
        for index, measure in enumerate(wanted[block.hook]):
            stack = stacks.setdefault((block.hook, index), [])
            _push(stack, measure.add(stack.pop(), block) if measure.add and stack else measure.take(block))
        _push(stacks.setdefault((block.hook, _ROWS_READ), []), Sum(len(block.piece.stored), np.zeros(0)))
    return {key: _in_turn(stack) for key, stack in stacks.items()}


def _push(stack: list[Statistic], statistic: Statistic) -> None:
    """Merge like sizes: one of fixed size at once, and one that grows in pairs, so that it is seldom copied."""
    while stack and _size(stack[-1]) < 2 * _size(statistic):
        statistic = stack.pop().merge(statistic)
    stack.append(statistic)


def _size(statistic: Statistic) -> int:
    return sum(np.size(getattr(statistic, field.name)) for field in dataclasses.fields(statistic))


def _merged(tasks: Sequence[Delayed], merge: Callable[[Any, Any], Any]) -> Delayed:
    if len(tasks) == 1:
        return tasks[0]
    half = len(tasks) // 2
    merged: Delayed = delayed(merge)(_merged(tasks[:half], merge), _merged(tasks[half:], merge))
    return merged


def _merge_one(one: S, other: S) -> S:
    return one.merge(other)


def _merge_all(one: _Found, other: _Found) -> _Found:
    return {key: one[key].merge(other[key]) for key in one} if one and other else one or other
