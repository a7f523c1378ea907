"""The vectors that a store holds, by name."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping

import numpy as np

from actstore.errors import DamagedError, NotFoundError, UsageError, flag, listing, suggestion
from actstore.records import ModelRecord
from actstore.storage import Storage
from actstore.store.format.layout import check_name, is_name, vector_key
from actstore.store.format.tables import encode_table, read_table
from actstore.vectors import MALFORMED, Vector, from_table


class Vectors(MutableMapping[str, Vector]):
    """A store's vectors by name. Assigning to a name that holds another vector is refused: use `save`."""

    def __init__(self, storage: Storage, model: ModelRecord) -> None:
        self._storage = storage
        self._model = model

    def __iter__(self) -> Iterator[str]:
        return (key.removesuffix(".parquet") for key in self._storage.keys("vectors/") if key.endswith(".parquet"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and is_name(name) and self._storage.read(vector_key(name)) is not None

    def _require(self, name: str, advice: str = " Make it with `actstore vector make`.") -> str:
        if name not in self:
            step = suggestion(str(name), self) or advice
            raise NotFoundError(f"{self._storage.location} has no vector {name!r:.100}: it has {listing(self)}.{step}")
        return vector_key(name)

    def __getitem__(self, name: str) -> Vector:
        key, advice = self._require(name), f"Make the vector again with {flag('overwrite', True)}."
        table = read_table(self._storage, key, advice=advice)
        try:
            return Vector._described(from_table(table))._in_store(self._storage.location, name)
        except MALFORMED:
            raise DamagedError(f"{self._storage.url(key)} is damaged. {advice}") from None

    def __setitem__(self, name: str, vector: Vector) -> None:
        self.save(name, vector)

    def __delitem__(self, name: str) -> None:
        self._storage.delete(self._require(name, " Name one of those."))

    def save(self, name: str, vector: Vector, *, overwrite: bool = False) -> None:
        """Save a vector in the store. Saving the same vector again is not an error, so that a script can be rerun."""
        check_name(name, "vector")
        if not isinstance(vector, Vector):
            raise UsageError(f"Expected a vector, not {type(vector).__name__}. Make one with analyze.feature_vector.")
        vector._require_model(self._model)
        vector._require_direction()
        vector = vector._with(model=self._model)  # an exported file does not hold a local model's path
        key = vector_key(name)
        content = encode_table(key, vector._to_table())
        if overwrite:
            self._storage.write(key, content)
        elif self._storage.create(key, content) != content and not _alike(self[name], vector):
            raise UsageError(
                f"The store has another vector named {name!r} ({self[name].origin}). Choose another name, or replace "
                f"it with {flag('overwrite', True)}; in Python, store.vectors.save(name, vector, overwrite=True)."
            )

    def __repr__(self) -> str:
        return f"<Vectors: {listing(self)}>"


def _alike(one: Vector, other: Vector) -> bool:
    """Equal, up to the order in which sums were taken."""
    return one.hooks == other.hooks and all(
        one[hook].shape == other[hook].shape
        and np.linalg.norm(one[hook] - other[hook]) <= 1e-9 * np.linalg.norm(one[hook])
        for hook in one.hooks
    )
