"""Which setting of a sweep is best, and the sentences that say so."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from actstore.errors import flag
from actstore.hooks import layer_of, site_of
from actstore.interventions.measures import Figures
from actstore.interventions.trials import PLAIN, Setting

_MOST_EXTRA_REPETITION = 0.2  # a text that loops has a low perplexity, and must not win by it

Measured = Mapping[Setting, Figures]


@dataclass(frozen=True)
class Goal:
    effect: str  # "feature_rate" or "preference"
    mode: str  # adding aims to raise the effect, and ablating to lower it
    ratio: float  # the most that the perplexity may be multiplied by
    relative: bool = False

    def best(self, measured: Measured) -> Setting | None:
        """The strongest effect among the fluent settings. Between equal effects, the lowest cost wins."""
        plain, sign = measured[PLAIN], -1 if self.mode == "ablate" else 1
        ranks = {
            setting: (-sign * ours[self.effect], ours.get("perplexity", ours.get("loss", 0)))
            for setting, ours in measured.items()
            if not setting.control
            and sign * ours[self.effect] > sign * plain[self.effect]
            and self._fluent(ours, plain)
        }
        return min(ranks, key=ranks.__getitem__, default=None)

    def _fluent(self, ours: Figures, plain: Figures) -> bool:
        if "loss" in ours and ours["loss"] > plain["loss"] + np.log(self.ratio):
            return False
        return "perplexity" not in ours or (
            ours["perplexity"] <= self.ratio * plain["perplexity"]
            and ours["repetition"] <= plain["repetition"] + _MOST_EXTRA_REPETITION
        )

    def recommendation(self, best: Setting | None, measured: Measured) -> str:
        plain = measured[PLAIN]
        before = f"Without steering, {self._described(plain)}."
        has_cost = "perplexity" in plain or "loss" in plain
        if best is None:
            within = f" while staying within {self.ratio:g} times the unsteered perplexity" if has_cost else ""
            change = f"{'lowered' if self.mode == 'ablate' else 'raised'} the {self.effect.replace('_', ' ')}"
            return f"{before} No setting {change}{within}. Try other coefficients."
        sentences = [before, f"Recommended: {self._flags(best)}."]
        if not self._is_clear(measured[best], plain):
            more = "use more questions" if self.effect == "preference" else f"raise {flag('samples')}"
            sentences.append(f"The change may be due to chance, so {more} to check it.")
        if not has_cost:
            sentences.append(f"Nothing here shows what the model lost. To measure that, add {flag('neutral', 'FILE')}.")
        return " ".join(sentences)

    def held_out_report(self, chosen: Setting | None, held_out: Measured) -> str:
        items = "questions" if self.effect == "preference" else "prompts"
        if self.effect not in held_out[PLAIN]:
            return f"No {items} are held out, because that needs at least two different ones."
        if chosen is None:
            return f"No setting helped on the half of the {items} that is used for choosing."
        report = (
            f"On half of the {items}, the best setting is {self._flags(chosen)}. On the held-out half, "
            f"{self._described(held_out[chosen], intervals=True)}. "
            f"Without steering, {self._described(held_out[PLAIN])}."
        )
        if (control := held_out.get(chosen._replace(control=True))) is not None:
            report += f" With a random direction, {self._described(control)}."
        return report

    def _is_clear(self, ours: Figures, plain: Figures) -> bool:
        if self.effect == "preference":
            return ours["preference_change_low"] > 0 or ours["preference_change_high"] < 0
        return ours["rate_low"] > plain["rate_high"] or ours["rate_high"] < plain["rate_low"]

    def _described(self, figures: Figures, intervals: bool = False) -> str:
        def number(name: str, bounds: str, digits: int) -> str:
            low, high = figures[f"{bounds}_low"], figures[f"{bounds}_high"]
            interval = f" ({low:.{digits}f} to {high:.{digits}f})" if intervals and np.isfinite(low) else ""
            return f"the {name.replace('_', ' ')} is {figures[name]:.{digits}f}{interval}"

        shown = [("preference", "preference", 3), ("feature_rate", "rate", 2), ("perplexity", "perplexity", 1)]
        return " and ".join(number(*one) for one in [*shown, ("loss", "loss", 2)] if one[0] in figures)

    def _flags(self, setting: Setting) -> str:
        hook = setting.hook
        flags = [flag("layers", layer_of(hook)) if site_of(hook) == "resid_post" else flag("hooks", hook)]
        flags.append(flag("coefficient", float(f"{setting.coefficient:g}")))
        if self.mode == "ablate":
            flags.append(flag("mode", "ablate"))
        if self.relative:
            flags.append(flag("relative", True))
        return " ".join(flags)
