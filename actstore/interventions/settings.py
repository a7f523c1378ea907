"""The settings that a sweep tries, and the intervention that each one makes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from actstore.errors import UsageError, flag
from actstore.hooks import canonical, in_order, layer_of
from actstore.interventions.applying import prepared
from actstore.models import Action, At, Intervention, Mode, actions_of, are_singled_out, steered_hooks
from actstore.options import Layers, Names
from actstore.stats import Floats
from actstore.vectors import Vector

_MOST_SETTINGS = 10_000


class Setting(NamedTuple):
    hooks: tuple[str, ...]
    coefficient: float
    direction: int | None = None  # of a control: which random direction stands in for the vectors

    @property
    def is_control(self) -> bool:
        return self.direction is not None


PLAIN = Setting((), 0.0)


class Steering:
    """Some vectors that act at once, each at the hooks that the options pick from it."""

    def __init__(
        self,
        vectors: Sequence[Vector],
        hooks: Names | None,
        layers: Layers | None,
        *,
        together: bool,
        mode: Mode,
        at: At,
        relative: bool,
        seed: int,
    ) -> None:
        picked = [steered_hooks(vector, hooks, layers) for vector in vectors]
        offered = in_order(hook for some in picked for hook in some)
        is_open = layers is None and not together and not are_singled_out(offered, hooks)
        self.hooks = _at_quartiles(offered) if is_open else offered
        self._together = together
        self._seed = seed
        self._means: list[Floats | None] = []  # for each action
        actions: list[Action] = []
        for vector, some in zip(vectors, picked, strict=True):
            vector._require_model(vectors[0].model)
            if used := [hook for hook in some if hook in self.hooks]:
                ready = prepared(vector, used, mode, relative)
                own = actions_of(ready, used, 1.0, mode)
                actions += own
                self._means += [ready.means[action.hook] if mode == "level" else None for action in own]
        self.whole = Intervention(mode=mode, at=at, actions=tuple(actions))
        self._by_direction: dict[int | None, Intervention] = {None: self.whole}

    def grid(self, coefficients: Sequence[float], directions: int) -> list[Setting]:
        """Return the settings of the vectors, and then those of each random direction."""
        factors = list(dict.fromkeys(map(float, coefficients)))
        if not factors:
            raise UsageError(f"{flag('coefficients')} is empty. Give some numbers, as in 0,1,2,3.")
        places = [tuple(self.hooks)] if self._together else [(hook,) for hook in self.hooks]
        if (count := len(places) * len(factors) * (1 + directions)) > _MOST_SETTINGS:
            raise UsageError(
                f"These hooks, coefficients and controls make {count:,} settings, which is more than "
                f"{_MOST_SETTINGS:,}. Try fewer at a time."
            )
        kinds = [None, *range(directions)]
        return [Setting(hooks, factor, kind) for kind in kinds for hooks in places for factor in factors]

    def intervention(self, setting: Setting) -> Intervention:
        if setting.direction is not None and setting.direction not in self._by_direction:
            self._by_direction[setting.direction] = self._randomised(setting.direction)
        return self._by_direction[setting.direction].part(set(map(canonical, setting.hooks)), setting.coefficient)

    def _randomised(self, number: int) -> Intervention:
        """A hook's random directions depend only on the seed, the hook and their number."""
        actions = list(self.whole.actions)
        for hook in {action.hook for action in actions}:
            indices = [index for index, action in enumerate(actions) if action.hook == hook]
            directions = np.stack([actions[index].values for index in indices])
            random = np.random.default_rng([2, self._seed, *hook.encode()])
            noise = random.standard_normal((number + 1, *directions.shape))[number]
            for index, direction in zip(indices, turned(directions, noise), strict=True):
                actions[index] = Action.of("a random direction", hook, 1.0, direction, self._means[index])
        return self.whole.model_copy(update={"actions": tuple(actions)})


def turned(directions: Floats, noise: Floats) -> Floats:
    """Return the rows turned into the span of the noise. They keep their lengths and angles, so their sum does too."""

    def factors(rows: Floats) -> tuple[Floats, Floats]:
        basis, coordinates = np.linalg.qr(rows.T)
        signs = np.where(np.diag(coordinates) < 0, -1, 1)
        return basis * signs, coordinates * signs[:, None]

    basis, _ = factors(noise)
    _, coordinates = factors(directions)
    return np.asarray((basis @ coordinates).T)


def _at_quartiles(hooks: Sequence[str]) -> list[str]:
    layers = list(dict.fromkeys(map(layer_of, hooks)))
    if len(layers) > 3:
        layers = [layers[len(layers) * quarter // 4] for quarter in (1, 2, 3)]
    return [hook for hook in hooks if layer_of(hook) in layers]
