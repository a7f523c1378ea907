"""The logit lens, and lenses that first map a layer's rows to the last layer's."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from actstore.errors import UsageError, flag
from actstore.hooks import SITES, canonical, hook_name, is_residual, site_of
from actstore.models import Head, Model, load_head, recorded_model
from actstore.readouts.readout import Readout, Rows
from actstore.readouts.running import LOCK, device, run
from actstore.records import ModelRecord, fingerprint

_Maps = dict[str, tuple[Tensor, Tensor]]  # by hook, the matrix and the bias of x Jᵀ + b


@dataclass(eq=False)
class Lens(Readout):
    needs_tokens = True

    name: str
    model: ModelRecord
    file: Path | None = None  # of the maps; without one, it is the logit lens
    moved_to: str | None = None  # where the model is now

    @functools.cached_property
    def _file_digest(self) -> str | None:
        if self.file is None:
            return None
        with self.file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()

    @property
    def _maps(self) -> _Maps | None:
        with LOCK:
            return None if self.file is None else _maps_in(self.file, self._file_digest, self._checkpoint.width)

    @property
    def _checkpoint(self) -> Model:
        return _checkpoint(self.model, self.moved_to)

    @property
    def digest(self) -> str:
        return fingerprint("logits", self._checkpoint.version, self._file_digest)

    @property
    def hooks(self) -> Sequence[str] | None:
        return None if self._maps is None else list(self._maps)

    def reads(self, hook: str) -> bool:
        return (is_residual(hook) or site_of(hook) in SITES) and super().reads(hook)

    def input_width(self, hook: str) -> int:
        return self._checkpoint.width

    def width(self, hook: str, input_width: int) -> int:
        return self._checkpoint.vocabulary_size

    def labels(self, hook: str) -> Sequence[str]:
        return self._checkpoint.vocabulary

    def __call__(self, hook: str, rows: Rows) -> Rows:
        def logits(values: Tensor) -> Tensor:
            if self._maps is not None:
                matrix, bias = (part.to(values.device) for part in self._maps[canonical(hook)])
                values = torch.addmm(bias, values, matrix.T)
            return _head(self.model, self.moved_to)(values)

        return run(logits, rows, device())


@functools.lru_cache(maxsize=4)
def _checkpoint(record: ModelRecord, moved_to: str | None) -> Model:
    if not record.weights:
        raise UsageError(
            f"A lens needs the model's head, and the store knows only the name {record.name}. Import the arrays into "
            f"a new store, with a {flag('model')} that can be loaded."
        )
    model = recorded_model(record, moved_to)
    if difference := record.difference(model.record):
        raise UsageError(f"{model.name} is not the model that gave these rows: {difference}. Restore the model.")
    if model.is_encoder:
        raise UsageError(f"{model.name} is an encoder, so it predicts no next token. Leave out {flag('through')}.")
    return model


@functools.lru_cache(maxsize=2)
def _head(record: ModelRecord, moved_to: str | None) -> Head:
    """A worker holds it from one task to the next."""
    return load_head(_checkpoint(record, moved_to), device())


@functools.lru_cache(maxsize=2)
def _maps_in(file: Path, digest: str | None, width: int) -> _Maps:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        maps = _jacobians(content) if "J" in content else _translators(content)
    except Exception as error:  # torch refuses code, and a file of other tensors fails in ways of its own
        raise UsageError(
            f"{file} is not a lens. Give a .pt file that holds only tensors and plain values: a dict with J and "
            "source_layers, or a tuned lens's params.pt."
        ) from error
    for matrix, bias in maps.values():
        if matrix.shape != (width, width) or bias.shape != (width,):
            raise UsageError(
                f"{file} has a matrix of the shape {tuple(matrix.shape)}, and the model's width is {width}. Use a lens "
                "that was made for this model."
            )
    return {canonical(hook): (matrix.float(), bias.float()) for hook, (matrix, bias) in maps.items()}


def _jacobians(content: dict[str, Any]) -> _Maps:
    """Each maps a block's output."""
    matrices = content["J"]
    pairs = matrices.items() if isinstance(matrices, dict) else zip(content["source_layers"], matrices, strict=True)
    return {hook_name(int(layer), "resid_post"): (matrix, torch.zeros(len(matrix))) for layer, matrix in pairs}


def _translators(content: dict[str, Tensor]) -> _Maps:
    """A tuned lens adds its translation to a block's input."""
    maps = {}
    for name in (name.removesuffix(".weight") for name in content if name.endswith(".weight")):
        matrix = content[f"{name}.weight"].float()
        bias = content.get(f"{name}.bias", torch.zeros(len(matrix)))
        maps[hook_name(int(name.rpartition(".")[2]), "resid_pre")] = (matrix + torch.eye(len(matrix)), bias)
    if not maps:
        raise ValueError("it has no translators")
    return maps
