"""What t-SNE and PCA maps share: which rows become points, and the table that describes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from actstore.analyze.scan import ROWS, scan
from actstore.analyze.subjects import PLACE, analysed, at_hooks_of, frame, pooled, unlike_rows
from actstore.errors import UsageError, flag
from actstore.hooks import describe_hooks
from actstore.options import Count
from actstore.results import Result, with_columns
from actstore.runtime import Executor
from actstore.stats import Floats
from actstore.store import Selection, Selections

FEWEST_POINTS = 5

Color = Annotated[str | None, Field(description="Colour the points by this column. Default: by dataset.")]
Tokens = Annotated[bool, Field(description="Make a point for each token instead of each sequence.")]
MaxPoints = Annotated[
    Count,
    Field(ge=FEWEST_POINTS, description="If there are more rows than this, map a random sample of each dataset."),
]


@dataclass(frozen=True)
class Points:
    whole: list[Selection]  # all the rows that could be points
    shown: list[Selection]  # the same list, or samples of it
    table: pd.DataFrame
    notes: list[str]

    @classmethod
    def choose(
        cls, datasets: Selections, color: str | None, tokens: bool, most: int, seed: int, *, method: str, fewest: int
    ) -> Self:
        whole = analysed(datasets)
        if tokens and not all(selection.per_token for selection in whole):
            raise UsageError(
                f"{flag('tokens', True)} needs a row for each token, and these rows are pooled. Leave it out, or use "
                f"a dataset of tokens without {flag('pool')}."
            )
        is_default = not tokens and all(selection.per_token for selection in whole)
        whole = shown = at_hooks_of(whole[0], whole if tokens else pooled(whole, "last"))
        for selection in whole:
            selection.union.require_rows()
        sizes, notes = [len(selection) for selection in whole], unlike_rows(whole)
        if is_default:
            notes.append(
                f"Each point is the last token of a sequence. For the mean over its tokens, use {flag('pool', 'mean')}."
            )
        if sum(sizes) < fewest:
            raise UsageError(f"{method} needs {fewest} rows or more, and {sum(sizes)} are selected. Select more rows.")
        if sum(sizes) > most:
            shares = fair_shares(sizes, most)
            shown = [s.select(sample=max(n, 1), seed=seed) for s, n in zip(whole, shares, strict=True)]
            notes.append(
                f"Sampled {sum(map(len, shown)):,} of {sum(sizes):,} rows. For more, raise {flag('max_points')}."
            )
        table = pd.concat([_described(selection, color, len(shown) == 1) for selection in shown], ignore_index=True)
        if color not in (None, "dataset") and not tokens and table["color"].isna().all():
            notes.append(
                f"{color!r} is empty for every point. If it is a column of tokens, add {flag('tokens', True)}."
            )
        return cls(whole, shown, table, notes)

    def values(self, executor: Executor) -> dict[str, NDArray[Any]]:
        """The points' rows at each hook, in float32."""
        collected = scan(self.shown, [ROWS], executor)
        return {
            hook: np.concatenate([by_hook.pop(hook)[0].values for by_hook in collected]) for hook in self.shown[0].hooks
        }

    def result(self, maps: dict[str, Floats], kind: str, more: dict[str, dict[str, float]] | None = None) -> Result:
        """`maps` has two coordinates for each point, and `more` has further columns, both by hook."""
        notes = list(self.notes)
        selection = self.shown[0]
        more = more or {}
        if flat := [hook for hook, xy in maps.items() if not xy.any()]:
            notes.append(f"All rows are the same at {describe_hooks(flat)}, so they lie on one point.")
        tables = [
            with_columns(
                self.table, **selection.describe(hook), rows=len(xy), x=xy[:, 0], y=xy[:, 1], **more.get(hook, {})
            )
            for hook, xy in maps.items()
        ]
        return Result(frame(tables), notes=notes, hidden=[*PLACE, "rows", "color"], kind=kind)


def fair_shares(sizes: Sequence[int], total: int) -> list[int]:
    """Equal shares of `total`, where what a small dataset cannot fill goes to the others."""
    shares = [0] * len(sizes)
    for done, index in enumerate(np.argsort(sizes, kind="stable")):
        shares[index] = min(sizes[index], (total - sum(shares)) // (len(sizes) - done))
    return shares


def _described(selection: Selection, color: str | None, is_alone: bool) -> pd.DataFrame:
    columns = ["sequence", "position", "token", "text"] if selection.per_token else ["sequence", "text"]
    points = selection.frame(list(dict.fromkeys(columns if color in (None, "dataset") else [*columns, str(color)])))
    if color not in (None, "dataset"):
        points = with_columns(points, color=points[color])
    if selection.per_token:
        points["text"] = [text for piece in selection.pieces(["token", "text"]) for text in piece.columns.in_context()]
    name = selection.name
    if selection.union.has_several:  # the datasets of a union each number their own sequences
        name = ("" if is_alone else f"{name}: ") + selection.frame(["dataset"])["dataset"]
    points.insert(0, "dataset", name)
    return points
