"""`extract --steer`: from its options to the intervention that a dataset records."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from actstore.errors import NotFoundError, UsageError, flag
from actstore.hooks import LOSS, HookMenu, canonical, describe_hooks, in_order
from actstore.models import Intervention, Mode, intervention_of
from actstore.options import Layers, Names, split_names
from actstore.records import ModelRecord
from actstore.storage import Storage
from actstore.store import Dataset, Store
from actstore.vectors import Vector, as_vectors


@dataclass(frozen=True)
class Steering:
    """The options of `extract` that describe an intervention. None is not given."""

    steer: Vector | str | Sequence[Vector | str] | None
    steer_hooks: Names | None
    steer_layers: Layers | None
    coefficient: float | Sequence[float] | None
    mode: Mode | None

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None]
        if given and self.steer is None:
            raise UsageError(f"{flag(given[0])} says how to apply a vector. Name one with {flag('steer', 'VECTOR')}.")

    def intervention(self, storage: Storage, model: ModelRecord, stored: Dataset | None) -> Intervention | None:
        """Return what the options ask for. Where that is the dataset's own intervention, its vectors may be gone."""
        if self.steer is None:
            return None
        recorded = stored.record.intervention if stored else None
        saved = Store(storage, model).vectors
        try:
            vectors = as_vectors([saved[one] if isinstance(one, str) else one for one in self._vectors])
        except NotFoundError:
            if recorded and self._describes(recorded):
                return recorded
            raise
        for vector in vectors:
            vector._require_model(model)
        asked = intervention_of(
            vectors,
            hooks=self.steer_hooks,
            layers=self.steer_layers,
            coefficient=self._coefficients,
            mode=self.mode or "add",
            layers_option="steer_layers",
        )
        return recorded if recorded and recorded.fingerprint == asked.fingerprint else asked

    @property
    def _vectors(self) -> list[Vector | str]:
        given: Sequence[Any] = self.steer if isinstance(self.steer, list | tuple) else [self.steer]
        return [one for item in given for one in (split_names(item) if isinstance(item, str) else [item])]

    @property
    def _coefficients(self) -> list[float]:
        if isinstance(self.coefficient, Sequence):
            return list(self.coefficient)
        return [1.0 if self.coefficient is None else self.coefficient]

    def _describes(self, recorded: Intervention) -> bool:
        """Whether the options agree with an intervention, as far as can be told without the vectors."""
        factors = {action.vector: action.coefficient for action in recorded.actions}
        coefficients = self._coefficients * (len(factors) if len(self._coefficients) == 1 else 1)
        if self._vectors != list(factors) or coefficients != list(factors.values()):
            return False
        acted_at = in_order(action.hook for action in recorded.actions)
        try:
            picked = HookMenu("", acted_at).pick(self.steer_hooks, self.steer_layers)
        except UsageError:
            return False
        return (self.mode or "add") == recorded.mode and in_order(map(canonical, picked)) == acted_at


def require_effect(intervention: Intervention, hooks: Collection[str]) -> None:
    """Refuse hooks that all come before the intervention, and so would hold the plain model's values."""
    last = in_order([*map(canonical, hooks), intervention.hooks[0]])[-1]
    if LOSS not in hooks and last not in map(canonical, hooks):
        raise UsageError(
            f"{flag('steer')} acts at {describe_hooks(intervention.hooks)}, after all that would be stored "
            f"({describe_hooks(hooks)}). Store later {flag('layers')}, or choose earlier {flag('steer_layers')}."
        )
