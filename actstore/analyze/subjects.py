"""What analyses share: how they line selections up, and how a result says where it was taken."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, cast, get_args

import pandas as pd

from actstore.errors import UsageError, flag
from actstore.hooks import canonical, describe_hooks, stored_hook
from actstore.store import Selection, Selections, as_list
from actstore.vectors import Pool

PLACE = ("model", "site", "layer", "depth")  # in every result; people read them off the hook's name

_ROWS = {
    None: "all tokens",
    "last": "last tokens",
    "mean": "means of tokens",
    "max": "maxima of tokens",
    "pooled": "pooled in an unknown way",
}


def analysed(selections: Selections) -> list[Selection]:
    """The selections as analyses see them, each under a name of its own."""
    given = as_list(selections)
    names = numbered(selection.name for selection in given)
    return [dataclasses.replace(one.as_analysed(), name=name) for one, name in zip(given, names, strict=True)]


def numbered(names: Iterable[str]) -> list[str]:
    """Return the names with a number behind each repeat, as in 'web (2)'."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


def single_selection(selection: Selection) -> Selection:
    return only_one(selection).as_analysed()


def only_one(selection: Selections) -> Selection:
    selections = as_list(selection)
    if len(selections) > 1:
        raise UsageError(f"This takes one selection, but it was given {len(selections)}. Call it once for each.")
    return selections[0]


def pooled(selections: Sequence[Selection], default: Pool) -> list[Selection]:
    """With a row a sequence. One that has no pooling of its own takes that of the others, or else the default."""
    own = (selection.pooling for selection in selections)
    pool = next((cast(Pool, how) for how in own if how in get_args(Pool)), default)
    return [s.select(pool=pool) if s.per_token else s for s in selections]


def taken_like(leader: Selection, other: Selection, *, for_means: bool = False) -> Selection:
    """Return the other selection with its rows made as the leader's are, or refuse if they cannot be.

    Args:
        for_means: Only the means of the two are compared, and a text's mean stands for all its tokens.
    """
    if leader.readout is not None and other.readout is None:
        other = other.select(hooks=leader.hooks, through=leader.readout)
    wanted: dict[str, Any] = {"center_rows": leader.view.center_rows}
    if other.record.per_token:
        wanted |= {"keep_first": leader.includes_first, "keep_massive": leader.view.keep_massive}
    pooling, per = _pooling(leader, for_means)
    if other.per_token and pooling in get_args(Pool):
        wanted |= {"pool": pooling, "per": per}
    if other.record.has_rows and any(wanted.values()):
        other = other.select(**wanted)
    if not _are_alike(leader, other, for_means):
        raise UsageError(
            f"The rows of {leader.name} are {_way(leader, for_means)}, and those of {other.name} are "
            f"{_way(other, for_means)}. That would set them apart whatever their texts say. Select both in the same "
            f"way, or extract them with the same {flag('keep')}."
        )
    return other


def unlike_rows(selections: Sequence[Selection]) -> list[str]:
    """Return a note if their rows are taken in different ways, which sets them apart whatever their texts say."""
    if all(_are_alike(one, other, for_means=True) for one, other in itertools.combinations(selections, 2)):
        return []
    ways = {_way(selection, for_means=True): selection.name for selection in selections}
    each = "; ".join(f"{name}: {way}" for way, name in ways.items())
    return [
        f"The datasets' rows are taken in different ways ({each}). That can matter more than the differences between "
        "their texts, so select them in the same way."
    ]


def _are_alike(one: Selection, other: Selection, for_means: bool) -> bool:
    if for_means and "pooled" in (one.pooling, other.pooling):  # imported rows, whose tokens nobody knows
        return _changes(one) == _changes(other)
    return _way(one, for_means) == _way(other, for_means)


def _way(selection: Selection, for_means: bool) -> str:
    """Return in words how its rows are made. Rows are comparable if these words are the same."""
    pooling, per = _pooling(selection, for_means)
    words = [_ROWS[pooling] if per is None else f"{_ROWS[pooling]} for each {per}"]
    if pooling not in ("last", "pooled"):
        words.append("with position 0" if selection.includes_first else "without position 0")
        if selection.view.keep_massive and not selection.includes_first:
            words.append("with massive rows")
    return ", ".join([*words, *_changes(selection)])


def _pooling(selection: Selection, for_means: bool) -> tuple[str | None, str | None]:
    """Return its `pool` and its `per`, as far as they matter."""
    if for_means:
        return None if selection.pooling == "mean" else selection.pooling, None
    return selection.pooling, selection.view.per


def _changes(selection: Selection) -> list[str]:
    """Return in words what is done to the values of each row."""
    view = selection.view
    steps = {"centred": view.center_rows, f"through {view.through}": view.through, "minus another dataset": view.minus}
    return [words for words, is_done in steps.items() if is_done]


def at_hooks_of(leader: Selection, others: Iterable[Selection]) -> list[Selection]:
    """The others at the leader's hooks, and by its names for them. Each must have them all, of the same model."""
    aligned = []
    for other in others:
        ours = leader.model
        theirs = other.model
        if not ours.is_same(theirs):
            raise UsageError(
                f"{leader.name} was extracted with {ours.name}, and {other.name} with {theirs.name}. Use datasets of "
                "one model."
            )
        offered = set(map(canonical, other.hooks))
        wholes = set() if other.readout else offered  # a layer offers each of its heads
        lacking = [h for h in leader.hooks if canonical(h) not in offered and canonical(stored_hook(h)) not in wholes]
        if lacking:
            raise UsageError(
                f"{other.name} lacks {describe_hooks(lacking)}, which {leader.name} has. Pick hooks that both have "
                f"with {flag('hooks')} and {flag('layers')}, or add the missing ones with `actstore extract`."
            )
        for hook in leader.hooks:
            if leader.width(hook) != other.width(hook):
                raise UsageError(
                    f"{hook} is {leader.width(hook)} wide in {leader.name} and {other.width(hook)} in {other.name}. "
                    "Check the arrays that were imported."
                )
        aligned.append(other.alone(*leader.hooks))
    return aligned


def place(selection: Selection, hook: str, rows: int) -> dict[str, Any]:
    """The columns that every result starts with."""
    return {"dataset": selection.name, **selection.describe(hook), "rows": rows}


def frame(lines: Sequence[dict[str, Any]] | Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One table of records or of tables. Its layers stay whole numbers though some hooks have none."""
    table = pd.concat(lines, ignore_index=True) if isinstance(lines[0], pd.DataFrame) else pd.DataFrame(lines)
    return table.astype({"layer": "Int64"}) if table["layer"].isna().any() else table


def named_by_model(table: pd.DataFrame) -> pd.DataFrame:
    """For display: where a table has several models, each dataset is named with its model, as in 'web (gpt2)'."""
    if table["model"].nunique() < 2:
        return table
    return table.assign(dataset=unnumbered(table) + " (" + table["model"].astype(str) + ")")


def unnumbered(table: pd.DataFrame) -> pd.Series:
    """The datasets' names without the numbers that `analysed` added, if their models alone tell them apart."""
    names = table["dataset"].astype(str)
    plain = names.str.replace(r" \(\d+\)$", "", regex=True)
    plain = plain.where(plain.isin(names), names)  # otherwise the number is part of the user's own name
    return plain if names.groupby([table["model"], plain]).nunique().max() == 1 else names


def side_by_side(table: pd.DataFrame, index: Sequence[str], columns: str, values: str) -> pd.DataFrame:
    """A table with a column for each value of `columns`, in the order in which things first appear."""
    wide = table.pivot_table(values, list(index), columns, sort=False).reindex(columns=table[columns].unique())
    return (
        wide.rename(columns=lambda name: f"{name} " if name in index else str(name))
        .reset_index()
        .rename_axis(columns=None)
    )
