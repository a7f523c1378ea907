"""Which setting of a sweep is best, and the sentences that say so."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from actstore.errors import flag
from actstore.hooks import layer_of, layers_option, site_of
from actstore.interventions.measures import CHANGES, Effect, Figures, change
from actstore.interventions.settings import PLAIN, Setting
from actstore.interventions.trials import Outcome
from actstore.models import At, Mode

_MOST_EXTRA_REPETITION = 0.2  # a text that loops has a low perplexity, and must not win by it

Measured = Mapping[Setting, Figures]


@dataclass(frozen=True)
class Goal:
    effect: Effect
    mode: Mode  # adding aims to raise the effect, and the others to lower it
    ratio: float  # the most that the perplexity may be multiplied by
    relative: bool = False
    at: At = "all"

    @property
    def _sign(self) -> int:
        return 1 if self.mode == "add" else -1

    def ranked(self, measured: Measured) -> list[Setting]:
        """The fluent settings that seem to help, the strongest first. Between equal effects, the lower cost wins."""
        plain = measured[PLAIN]
        ranks = {
            setting: (-self._sign * ours[self.effect], ours.get("perplexity", ours.get("loss", 0)))
            for setting, ours in measured.items()
            if not setting.is_control
            and self._sign * (ours[self.effect] - plain[self.effect]) > 0
            and self._is_fluent(ours, plain)
        }
        return sorted(ranks, key=ranks.__getitem__)

    def _is_fluent(self, ours: Figures, plain: Figures) -> bool:
        if "loss" in ours and ours["loss"] > plain["loss"] + np.log(self.ratio):
            return False
        return "perplexity" not in ours or (
            ours["perplexity"] <= self.ratio * plain["perplexity"]
            and ours["repetition"] <= plain["repetition"] + _MOST_EXTRA_REPETITION
        )

    def recommend(
        self,
        measured: Measured,
        outcomes: Mapping[Setting, Outcome],
        controls_of: Callable[[Setting], Sequence[Outcome]],
    ) -> tuple[Setting | None, str]:
        """Return the strongest setting that beats the unsteered model and its controls, and the sentences on it."""
        ranked = self.ranked(measured)
        clear = [setting for setting in ranked if self._beats(outcomes[setting], [outcomes[PLAIN]])]
        for setting in clear:
            if self._beats(outcomes[setting], controls_of(setting)):
                return setting, self._recommendation(setting, measured)
        return None, f"Nothing is recommended. {self._reason(ranked, clear, measured)}"

    def _beats(self, outcome: Outcome, rivals: Sequence[Outcome]) -> bool:
        """It is ahead of each rival, and ahead of their mean by more than chance."""
        name = CHANGES[self.effect]
        leads = [change(self.effect, outcome, [rival])[name] for rival in rivals]
        lead = change(self.effect, outcome, rivals)
        return all(self._sign * value > 0 for value in (*leads, lead[f"{name}_low"], lead[f"{name}_high"]))

    def _recommendation(self, best: Setting, measured: Measured) -> str:
        sentences = f"Recommended: {self._flags(best)}. It beats the unsteered model and each random control."
        if not _has_cost(measured[PLAIN]):
            sentences += f" Nothing here shows what the model lost. To measure that, add {flag('neutral', 'FILE')}."
        return sentences

    def _reason(self, ranked: Sequence[Setting], clear: Sequence[Setting], measured: Measured) -> str:
        moved = f"{'raised' if self.mode == 'add' else 'lowered'} the {self._effect_words}"
        if not ranked:
            within = f" while staying within {self.ratio:g} times the unsteered perplexity"
            return f"No setting {moved}{within if _has_cost(measured[PLAIN]) else ''}. Try other coefficients."
        best = (clear or ranked)[0]
        flaw = "which is not clearly more than a random direction does" if clear else "which may be due to chance"
        return f"With {self._flags(best)}, {self._change(measured[best])}, {flaw}. To check it, use more {self._items}."

    def held_out_report(self, chosen: Setting | None, held_out: Measured) -> str:
        if self.effect not in held_out[PLAIN]:
            return f"No {self._items} are held out, because that needs at least two different ones."
        if chosen is None:
            return f"No setting helped on the half of the {self._items} that is used for choosing."
        report = (
            f"On half of the {self._items}, the best setting is {self._flags(chosen)}. On the held-out half, "
            f"{self._change(held_out[chosen])}: {_described(held_out[chosen])}. "
            f"Without steering, {_described(held_out[PLAIN])}."
        )
        changes = [
            ours[CHANGES[self.effect]]
            for setting, ours in held_out.items()
            if setting.is_control and setting._replace(direction=None) == chosen
        ]
        if len(changes) == 1:
            report += f" A random direction changes the {self._effect_words} by {changes[0]:+.3f}."
        elif changes:
            span = f"{min(changes):+.3f} to {max(changes):+.3f}"
            report += f" {len(changes)} random directions change the {self._effect_words} by {span}."
        return report

    @property
    def _items(self) -> str:
        return "questions" if self.effect == "preference" else "prompts"

    @property
    def _effect_words(self) -> str:
        return self.effect.replace("_", " ")

    def _change(self, figures: Figures) -> str:
        name = CHANGES[self.effect]
        low = figures[f"{name}_low"]
        high = figures[f"{name}_high"]
        interval = f" ({low:+.3f} to {high:+.3f})" if np.isfinite(low) else ""
        return f"the {self._effect_words} changes by {figures[name]:+.3f}{interval}"

    def _flags(self, setting: Setting) -> str:
        """The options with which `steer` does the same."""
        if all(site_of(hook) == "resid_post" for hook in setting.hooks):
            flags = [layers_option(layer_of(hook) or 0 for hook in setting.hooks)]
        else:
            flags = [flag("hooks", ",".join(setting.hooks))]
        flags.append(flag("coefficient", float(f"{setting.coefficient:g}")))
        if self.mode != "add":
            flags.append(flag("mode", self.mode))
        if self.relative:
            flags.append(flag("relative", True))
        if self.at != "all":
            flags.append(flag("at", self.at))
        return " ".join(flags)


def _has_cost(figures: Figures) -> bool:
    return "perplexity" in figures or "loss" in figures


def _described(figures: Figures) -> str:
    digits = {"preference": 3, "feature_rate": 2, "perplexity": 1}
    shown = (f"the {name.replace('_', ' ')} is {figures[name]:.{digits[name]}f}" for name in digits if name in figures)
    return " and ".join(shown)
