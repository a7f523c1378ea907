"""Vectors: a direction for each hook, saved with where it came from."""

from __future__ import annotations

import dataclasses
import functools
import html
import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from actstore.errors import NotFoundError, UsageError, flag
from actstore.hooks import (
    OWN_INPUT,
    SITES,
    HookMenu,
    canonical,
    describe_hooks,
    head_of,
    heads_at,
    hook_name,
    in_order,
    layer_of,
    site_of,
    stored_hook,
)
from actstore.options import Layers, Names, split_names
from actstore.records import ModelRecord
from actstore.stats import Floats
from actstore.vectors import exchange, files as vector_files, sharing
from actstore.vectors.origins import Decision, complete_term, describe_term


@dataclass(frozen=True, eq=False, repr=False)
class Vector(Mapping[str, Floats]):
    """A direction for each hook, not normalised. Vectors of one model can be added, subtracted and scaled.

    It is a mapping: `vector[hook]` is a new float64 array of the hook's width, by either name of the hook. To use
    directions of your own, such as a probe's, make `Vector({hook: array}, store.model)`.

    Attributes:
        directions: The arrays, by hook.
        model: The name, the digest of the weights and the size of the model.
        terms: The selections that it was made from. If the method is "mean", the vector is the sum of `weight` times
            the mean of each.
        method: How it was made: "mean", "whitened", "pca K", "probe", "imported", or "sum" for a sum of unlike vectors.
        decision: For a saved probe, its `thresholds` by hook and its `positive` class. Arithmetic drops it.
        means: By hook, the mean of all the rows that it was made from. Levelling needs it.
    """

    directions: Mapping[str, Floats]
    model: ModelRecord
    terms: tuple[dict[str, Any], ...] = ()
    method: str = "mean"
    decision: Mapping[str, Any] | None = None
    means: Mapping[str, Floats] = dataclasses.field(default_factory=dict)
    _store: str | None = dataclasses.field(default=None, init=False)  # where the rows of its terms may be found
    _name: str | None = dataclasses.field(default=None, init=False)  # in that store
    _layers_are_chosen: bool = dataclasses.field(default=False, init=False)  # by `select`

    __array_ufunc__ = None  # so that a NumPy number times a vector is a vector
    __eq__, __hash__ = object.__eq__, object.__hash__  # a mapping's would compare arrays

    def __post_init__(self) -> None:
        if not isinstance(self.model, ModelRecord):
            raise UsageError(f"Expected a store's model, not {self.model!r:.80}. Pass store.model.")
        object.__setattr__(self, "terms", tuple(map(complete_term, self.terms)))
        directions = {self._own_name(hook): self._checked(hook, values) for hook, values in self.directions.items()}
        object.__setattr__(self, "directions", directions)
        object.__setattr__(self, "means", self._own_means())
        if self.decision is not None:
            object.__setattr__(self, "decision", Decision.model_validate(self.decision).model_dump())
        if not all(np.isfinite(direction).all() for direction in (*directions.values(), *self.means.values())):
            raise UsageError("The vector holds values that are not finite. Check the numbers it was made from.")

    def _checked(self, hook: str, direction: Any) -> Floats:
        values = np.asarray(direction, np.float64)
        width = self.model.width if self.model.weights and site_of(hook) in SITES and not self._readout else None
        if values.shape[-1:] != (values.size,) or width not in (None, values.size):
            raise UsageError(f"The direction at {hook} has shape {values.shape}. Give one of ({width or 'width'},).")
        return values.flatten()

    def _own_means(self) -> dict[str, Floats]:
        """Those at its hooks, under each hook's one name."""
        shapes = {canonical(hook): direction.shape for hook, direction in self.directions.items()}
        means = {canonical(hook): np.array(mean, np.float64) for hook, mean in self.means.items()}
        for hook, mean in means.items():
            if mean.shape != shapes.get(hook, mean.shape):
                raise UsageError(f"The mean at {hook} has shape {mean.shape}. Give one of {shapes[hook]}.")
        return {hook: mean for hook, mean in means.items() if hook in shapes}

    def __iter__(self) -> Iterator[str]:
        return iter(self.hooks)

    def __len__(self) -> int:
        return len(self.directions)

    @property
    def hooks(self) -> list[str]:
        """The full names of its hooks, in the model's order."""
        return in_order(self.directions)

    def __getitem__(self, hook: str) -> Floats:
        direction = self._find(self._by_place, str(hook))
        if direction is None:
            raise NotFoundError(f"The vector has no {hook}: it has {describe_hooks(self.hooks)}. Choose among those.")
        return direction.copy()

    @functools.cached_property
    def _by_place(self) -> dict[str, Floats]:
        return {canonical(hook): direction for hook, direction in self.directions.items()}

    def _find(self, places: Mapping[str, Floats], hook: str) -> Floats | None:
        """Return a hook's array under either of its names, or a head's part of its layer's."""
        place = canonical(self._own_name(hook))
        head = head_of(place)
        layer = places.get(stored_hook(place))
        if place in places or head is None or layer is None:
            return places.get(place)
        count = self._heads_at(stored_hook(place))
        return layer.reshape(count, -1)[head] if head < count else None

    def _heads_at(self, hook: str) -> int:
        count = heads_at(hook, self.model.config)
        return count if count and len(self[hook]) % count == 0 else 0

    def select(self, *, hooks: Names | None = None, layers: Layers | None = None) -> Vector:
        """Return a copy with only these hooks."""
        picked = self._menu().pick(hooks, layers)
        chosen = self._at(picked)
        if layers is not None or set(picked) <= set(split_names(hooks or [])):
            object.__setattr__(chosen, "_layers_are_chosen", True)
        return chosen

    def save(self, path: str | Path) -> None:
        """Write it as .parquet, as .safetensors with a float32 tensor for each hook, as .npy, or as .gguf.

        A .npy file holds (hooks, width) in the order of `hooks`, or (width,) if there is one hook. A .gguf file is a
        control vector for llama.cpp, which holds the output of each block but the first. llama.cpp adds them all at
        once, so choose them with `select` first.

        The file is for other people. It names the model and the method, and holds no filter, prompt or path.
        """
        exchange.save(self, path)

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        model: ModelRecord | None = None,
        hook: Names | None = None,
        layers: Layers | None = None,
    ) -> Vector:
        """Read a vector from a .parquet, .safetensors, .gguf or .npy file.

        Args:
            model: For a file that actstore did not write, or a .npy file: the model that it is for, `store.model`.
            hook: For a file with one array: the hook of each of its rows, by full names or by a site.
            layers: The layers of that site, as in 0-3,7. Default: all.
        """
        return exchange.load(cls, path, model, hook, layers)

    def __add__(self, other: Vector) -> Vector:
        """The sum, at the hooks that both have."""
        if not isinstance(other, Vector):
            return NotImplemented
        other._require_model(self.model)
        theirs = set(map(canonical, other.hooks))
        shared = {hook: self[hook] + other[hook] for hook in self.hooks if canonical(hook) in theirs}
        if not shared:
            raise UsageError(
                f"The vectors share no hook: one has {describe_hooks(self.hooks)} and the other "
                f"{describe_hooks(other.hooks)}. Make them at the same hooks."
            )
        method = "mean" if self.method == other.method == "mean" else "sum"
        terms = self.terms + other.terms
        return self._with(directions=shared, terms=terms, method=method, decision=None, means=self._joint_means(other))

    def _joint_means(self, other: Vector) -> dict[str, Floats]:
        rows = [sum(term["rows"] for term in vector.terms) for vector in (self, other)]
        hooks = self.means.keys() & other.means.keys() if all(rows) else ()
        return {hook: np.average([self.means[hook], other.means[hook]], axis=0, weights=rows) for hook in hooks}

    def __radd__(self, other: int) -> Vector:
        return self if other == 0 else NotImplemented  # `sum` starts from 0

    def __sub__(self, other: Vector) -> Vector:
        return self + -other

    def __mul__(self, factor: float) -> Vector:
        return self._scaled(operator.mul, float(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Vector:
        return self._scaled(operator.truediv, float(divisor))

    def __neg__(self) -> Vector:
        return self * -1

    def _scaled(self, how: Callable[[Any, float], Any], number: float) -> Vector:
        terms = tuple({**term, "weight": how(term["weight"], number)} for term in self.terms)
        directions = {hook: how(direction, number) for hook, direction in self.directions.items()}
        return self._with(directions=directions, terms=terms, decision=None)

    @property
    def origin(self) -> str:
        """A short description of the terms, such as 'fantasy - 0.5 × web'."""
        terms = " ".join(map(describe_term, self.terms)).removeprefix("+ ")
        if self.method == "mean":
            return terms
        return f"{self.method}({terms})" if terms else self.method

    def __repr__(self) -> str:
        return f"<Vector of {self.model.name}: {self.origin}; {describe_hooks(self.hooks)}>"

    def _repr_html_(self) -> str:
        return f"<code>{html.escape(repr(self))}</code>"

    # The rest of the package builds on what follows; it is not part of the public surface.

    def _recorded(self) -> tuple[str, list[dict[str, Any]]]:
        return self._name or self.origin, []

    @property
    def _label(self) -> str:
        return self._name or f"({self.origin or 'a vector'})"

    @property
    def _readout(self) -> str | None:
        """The name of the readout that its rows were read through, if any."""
        return next((term["view"]["through"] for term in self.terms if term["view"]["through"]), None)

    @property
    def _hides_model_path(self) -> bool:
        return self.model.name.startswith(sharing.LOCAL)

    def _menu(self) -> HookMenu:
        advice = "Choose among those, or make it with {flag}."
        return HookMenu(
            "The vector", self.hooks, self.model.layers, advice, heads=self._heads_at, breaks=self.model.breaks
        )

    def _at(self, hooks: Sequence[str]) -> Vector:
        found = {self._own_name(hook): self._find(self.means, hook) for hook in hooks}
        means = {hook: mean for hook, mean in found.items() if mean is not None}
        return self._with(directions={hook: self[hook] for hook in hooks}, means=means)

    def _own_name(self, hook: str) -> str:
        """Where a model changes the stream between two blocks, the later one's input is a place of its own."""
        layer = layer_of(hook)
        is_apart = site_of(hook) == "resid_pre" and layer in (self.model.breaks or ())
        return hook_name(layer or 0, OWN_INPUT) if is_apart else hook

    def _require_model(self, model: ModelRecord) -> None:
        if (difference := self.model.difference(model)) is not None:
            other = "another model of that name" if model.name == self.model.name else model.name
            raise UsageError(
                f"The vector was made with {self.model.name}, and this is {other}: {difference}. Make a vector with "
                "this model."
            )

    def _require_model_space(self) -> None:
        if self._readout:
            raise UsageError(
                f"The vector was made through {self._readout}, so it is not a direction of the model's own "
                f"activations. Make it without {flag('through')}."
            )

    def _require_direction(self, scale: float = 0) -> None:
        """`scale` is the size of the means that it is a difference of: their rounding error is not a direction."""
        if all(np.abs(direction).max() <= 1e-12 * scale for direction in self.directions.values()):
            raise UsageError(f"The vector ({self.origin}) is zero. Make it from a baseline that differs.")

    def _require_direction_at(self, hooks: Sequence[str]) -> None:
        if not any(self[hook].any() for hook in hooks):
            raise UsageError(
                f"The vector is zero at {describe_hooks(hooks)}, so it has no direction. Choose other layers."
            )

    def _contents(self, architecture: str | None = None) -> vector_files.Contents:
        decision = {} if self.decision is None else {"decision": self.decision}
        about = json.dumps({"model": self.model.model_dump(), "terms": self.terms, "method": self.method, **decision})
        return vector_files.Contents(dict(self), about, architecture, self.means)

    def _to_table(self) -> pa.Table:
        return vector_files.to_table(self._contents())

    @classmethod
    def _described(cls, contents: vector_files.Contents) -> Vector:
        record = json.loads(contents.about or "")
        model = ModelRecord(**record["model"])
        method = str(record.get("method", "mean"))
        return cls(contents.arrays, model, tuple(record["terms"]), method, record.get("decision"), contents.means)

    def _with(self, **changes: Any) -> Vector:
        """A copy. It keeps its name unless its terms change, as they do in arithmetic."""
        changed = dataclasses.replace(self, **changes)
        object.__setattr__(changed, "_layers_are_chosen", self._layers_are_chosen)
        return changed._in_store(self._store, None if "terms" in changes else self._name)

    def _in_store(self, location: str | None, name: str | None = None) -> Vector:
        object.__setattr__(self, "_store", location)
        object.__setattr__(self, "_name", name)
        return self


def as_vectors(vectors: Vector | Sequence[Vector]) -> list[Vector]:
    listed = list(vectors) if isinstance(vectors, list | tuple) else [vectors]
    if not listed or not all(isinstance(vector, Vector) for vector in listed):
        raise UsageError(f"Expected a vector or a list of them, not {vectors!r:.80}. Pass store.vectors['NAME'].")
    return listed  # type: ignore[return-value]
