"""A sweep's outcomes as the tables of its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from actstore.analyze import frame
from actstore.hooks import depth_of, format_layers, head_of, layer_of, site_of
from actstore.interventions.measures import Figures, Split, figures
from actstore.interventions.recommendations import Goal
from actstore.interventions.settings import PLAIN, Setting
from actstore.interventions.trials import Outcome
from actstore.models import Model

_PRINTED = (
    *("layer", "layers", "head", "coefficient", "control", "direction"),
    *("preference_change", "preference_change_low", "preference_change_high", "preference"),
    *("rate_change", "rate_change_low", "rate_change_high", "feature_rate"),
    *("perplexity", "perplexity_low", "perplexity_high", "repetition", "loss", "kl"),
)


@dataclass(frozen=True)
class Findings:
    """What each setting of a grid gave. A setting with a coefficient of 0 has the plain model's outcome."""

    grid: Sequence[Setting]
    outcomes: Mapping[Setting, Outcome]
    split: Split

    def table(
        self, model: Model, goal: Goal, controls_of: Callable[[Setting], Sequence[Outcome]]
    ) -> tuple[pd.DataFrame, list[str]]:
        """Return a row for each setting, and the notes that say which is best."""
        whole = self._measured(lambda outcome: outcome)
        held_out = self._measured(lambda outcome: self.split.side(outcome, held_out=True))
        recommended, recommendation = goal.recommend(whole, self.outcomes, controls_of)
        chosen = None
        if goal.effect in held_out[PLAIN]:
            choosing = self._measured(lambda outcome: self.split.side(outcome, held_out=False))
            chosen = next(iter(goal.ranked(choosing)), None)
        lines = []
        for setting in self.grid:
            key = setting if setting.coefficient else PLAIN
            line = {"model": model.name, **_place(setting.hooks, model.layers), **self._labels(setting), **whole[key]}
            line |= {"recommended": setting == recommended, "chosen": setting == chosen}
            for name in whole[key]:
                if not name.startswith(("loss", "kl")):  # the neutral texts are not split
                    line[f"held_out_{name}"] = held_out[key].get(name, np.nan)
            lines.append(line)
        return _with_whole_numbers(frame(lines)), [goal.held_out_report(chosen, held_out), recommendation]

    def details(self) -> dict[str, pd.DataFrame]:
        """Return every continuation, and the preference for every question."""
        tables: dict[str, list[pd.DataFrame]] = {}
        for setting in self.grid:
            outcome = self.outcomes[setting if setting.coefficient else PLAIN]
            labels = {"hook": ",".join(setting.hooks), **self._labels(setting)}
            if outcome.texts is not None:
                tables.setdefault("texts", []).append(outcome.texts.assign(**labels, held_out=self.split.texts))
            if outcome.answers is not None:
                answers = outcome.answers.reset_index(names="question")
                tables.setdefault("preferences", []).append(answers.assign(**labels, held_out=self.split.questions))
        joined = {name: pd.concat(some, ignore_index=True) for name, some in tables.items()}
        return {name: _with_whole_numbers(table.drop(columns="unit")) for name, table in joined.items()}

    def _measured(self, part: Callable[[Outcome], Outcome]) -> dict[Setting, Figures]:
        parts = {setting: part(outcome) for setting, outcome in self.outcomes.items()}
        return {setting: figures(outcome, parts[PLAIN]) for setting, outcome in parts.items()}

    def _labels(self, setting: Setting) -> dict[str, Any]:
        labels: dict[str, Any] = {"coefficient": setting.coefficient}
        if self.grid[-1].is_control:
            labels["control"] = setting.is_control
        if self.grid[-1].direction:
            labels["direction"] = setting.direction
        return labels


def hidden_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that are not printed for people."""
    shown = set(_PRINTED)
    if table["site"].nunique() > 1:
        shown.add("hook")
    if "layers" in table:
        shown.remove("layer")
    return [name for name in table if name not in shown]


def _place(hooks: Sequence[str], model_layers: int) -> dict[str, Any]:
    """Hooks that act together have a site, a layer or a depth only if they share it."""

    def shared(fact: Callable[[str], Any]) -> Any:
        values = set(map(fact, hooks))
        return values.pop() if len(values) == 1 else None

    place = {"hook": ",".join(hooks), "site": shared(site_of), "layer": shared(layer_of)}
    if len(hooks) > 1:
        place["layers"] = format_layers(layer for layer in map(layer_of, hooks) if layer is not None)
    elif head_of(hooks[0]) is not None:
        place["head"] = head_of(hooks[0])
    return {**place, "depth": shared(lambda hook: depth_of(hook, model_layers))}


def _with_whole_numbers(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype({name: "Int64" for name in ("head", "direction") if name in table})
