"""What analyses share: how they line selections up, and how a result says where it was taken."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast, get_args

import pandas as pd

from actstore.errors import UsageError, flag
from actstore.hooks import canonical, describe_hooks
from actstore.store import Selection, Selections, as_list
from actstore.vectors import Pool

PLACE = ("model", "site", "layer", "depth")  # in every result; people read them off the hook's name


def analysed(selections: Selections) -> list[Selection]:
    """The selections as analyses see them, each under a name of its own."""
    seen: Counter[str] = Counter()
    named = []
    for selection in as_list(selections):
        seen[selection.name] += 1
        suffix = f" ({seen[selection.name]})" if seen[selection.name] > 1 else ""
        named.append(dataclasses.replace(selection.as_analysed(), name=selection.name + suffix))
    return named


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


def through_like(leader: Selection, other: Selection) -> Selection:
    """The other selection through the leader's readout, unless it has one of its own."""
    if leader.readout is None or other.readout is not None:
        return other
    return other.select(hooks=leader.hooks, through=leader.readout)


def taken_like(leader: Selection, other: Selection) -> Selection:
    """The other selection with its rows made as the leader's are. Otherwise they would differ whatever the texts."""
    other = through_like(leader, other)
    if other.per_token and leader.pooling in get_args(Pool):
        other = other.select(pool=cast(Pool, leader.pooling), per=leader.view.per)
    if leader.view.center_rows:
        other = other.select(center_rows=True)
    ways: dict[str, Callable[[Selection], object]] = {
        "pool": lambda one: one.pooling,
        "per": lambda one: one.view.per,
        "center_rows": lambda one: one.view.center_rows,
        "through": lambda one: one.view.through,
        "minus": lambda one: bool(one.view.minus),
    }
    for option, way in ways.items():
        if way(leader) != way(other):
            raise UsageError(
                f"The rows of {leader.name} and {other.name} are made in different ways, so they would differ whatever "
                f"their texts. Select both with the same {flag(option)}."
            )
    return other


def unlike_rows(selections: Sequence[Selection]) -> list[str]:
    """A note if their rows are taken in different ways, which sets them apart whatever their texts say."""

    def way(selection: Selection) -> str:
        if selection.pooling == "last":
            rows = "last tokens"
        else:
            tokens = "maxima of tokens" if selection.pooling == "max" else "all tokens"
            rows = f"{tokens}, {'with' if selection.includes_first else 'without'} position 0"
        return f"{rows}, centred" if selection.view.center_rows else rows

    ways = {way(s): s.name for s in selections if s.record.pooling != "pooled"}
    if len(ways) < 2:
        return []
    each = "; ".join(f"{name}: {how}" for how, name in ways.items())
    return [
        f"The datasets' rows are taken in different ways ({each}). That can matter more than the differences between "
        "their texts, so select them in the same way."
    ]


def at_hooks_of(leader: Selection, others: Iterable[Selection]) -> list[Selection]:
    """The others at the leader's hooks, and by its names for them. Each must have them all, of the same model."""
    aligned = []
    for other in others:
        ours, theirs = leader.model, other.model
        if not ours.is_same(theirs):
            raise UsageError(
                f"{leader.name} was extracted with {ours.name}, and {other.name} with {theirs.name}. Use datasets of "
                "one model."
            )
        offered = set(map(canonical, other.hooks))
        if lacking := [hook for hook in leader.hooks if canonical(hook) not in offered]:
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
