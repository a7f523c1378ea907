"""Sparse autoencoders (SAEs). SAELens loads and encodes them, since it knows each one's activation function."""

from __future__ import annotations

import copy
import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from actstore.errors import UsageError, first_line, flag
from actstore.hooks import SITES, site_of
from actstore.options import Layers, Names, split_names
from actstore.readouts.readout import Readout, Rows
from actstore.readouts.running import LOCK, device, run
from actstore.records import ModelRecord
from actstore.vectors import Vector

_INDEPENDENT = ("standard", "jumprelu", "gated")  # a feature of these does not depend on the others
_SPARSE = 0.02  # the share of active features below which decoding only those is faster
_FEATURE_AXES = {"W_enc": 1, "b_dec": None}  # every other weight of those has its features first


@dataclass(frozen=True)
class _Source:
    name: str  # a folder, or RELEASE:ID
    version: tuple[Any, ...]  # of a folder's files, which may be saved over


@dataclass(eq=False)
class Autoencoder(Readout):
    needs_tokens = True

    name: str
    source: Any  # a `_Source`, or SAELens's object
    model: ModelRecord | None = None
    feature: int | None = None  # the only one that it gives

    @classmethod
    def find(cls, name: str, model: ModelRecord | None = None) -> Autoencoder:
        folder = Path(name).expanduser()
        if not folder.is_dir() and not all(name.partition(":")):
            raise UsageError(f"{name} is not a sparse autoencoder. Give an SAE's folder, or SAELens's RELEASE:ID.")
        if not folder.is_dir():
            return cls(name, _Source(name, ()), model)
        version = tuple((file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in sorted(folder.iterdir()))
        return cls(name, _Source(str(folder.resolve()), version), model)

    @functools.cached_property
    def _sae(self) -> Any:
        with LOCK:
            whole = _loaded(self.source) if isinstance(self.source, _Source) else _usable(self.source, self.name)
        return whole if self.feature is None else _one_feature(whole, self.feature)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sae"}

    @functools.cached_property
    def digest(self) -> str | None:
        if not isinstance(self.source, _Source):  # it may still be in training
            return None
        settings = {**self._sae.cfg.to_dict(), "device": None, "metadata": self._centres}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        for _, weight in sorted(self._sae.state_dict().items()):
            digest.update(weight.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    @functools.cached_property
    def hooks(self) -> Sequence[str] | None:
        metadata = self._sae.cfg.metadata
        if not metadata.hook_name:
            return None
        head = "" if metadata.hook_head_index is None else f":{metadata.hook_head_index}"
        return [metadata.hook_name + head]

    @functools.cached_property
    def _centres(self) -> bool:
        """Whether it was trained on a model whose writes to the stream TransformerLens had centred."""
        metadata = self._sae.cfg.metadata
        if not (metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights"):
            return False
        settings = (self.model and self.model.config) or {}
        has_rms_norm = any(name.endswith("rms_norm_eps") for name in settings)  # then it centres nothing
        return not has_rms_norm and (not metadata.hook_name or site_of(metadata.hook_name) in SITES)

    @functools.cached_property
    def _sizes(self) -> tuple[int, int]:
        return self._sae.cfg.d_in, self._sae.cfg.d_sae

    def input_width(self, hook: str) -> int:
        return self._sizes[0]

    def width(self, hook: str, input_width: int) -> int:
        return self._sizes[1]

    def __call__(self, hook: str, rows: Rows) -> Rows:
        return run(self._sae.encode, self.prepared(rows), self._device())

    def prepared(self, rows: Rows) -> Rows:
        """The rows as the SAE is given them."""
        return rows - rows.mean(axis=1, keepdims=True) if self._centres else rows

    def _device(self) -> torch.device:
        with LOCK:
            if isinstance(self.source, _Source) and self._sae.W_dec.device.type != device().type:
                self._sae.to(device())
        on: torch.device = self._sae.W_dec.device
        return on

    def only(self, coordinate: int) -> Autoencoder | None:
        is_independent = self._sae.cfg.architecture() in _INDEPENDENT
        return dataclasses.replace(self, feature=coordinate) if is_independent and self.feature is None else None

    @property
    def reconstructs(self) -> bool:
        """A transcoder predicts another hook instead."""
        return not hasattr(self._sae.cfg, "d_out")

    def fit(self, rows: Rows) -> Rows:
        """For each row, its squared distance from its reconstruction, and its number of active features."""

        def measured(values: Tensor) -> Tensor:
            features = self._sae.encode(values)
            active = features.count_nonzero(dim=1)
            if self._sae.cfg.architecture() in (*_INDEPENDENT, "topk") and active.sum() < _SPARSE * features.numel():
                features = features.to_sparse()
            errors = (self._sae.decode(features).float() - values).square().sum(dim=1)
            return torch.stack([errors, active.float()], dim=1)

        return run(measured, self.prepared(rows), self._device())


def feature_vector_of(
    name: str | Path, feature: int, model: ModelRecord, hook: Names | None, layers: Layers | None
) -> Vector:
    """A feature's row of the decoder, at the hook that the SAE writes to. `hook` names that if the SAE does not."""
    autoencoder = Autoencoder.find(str(name), model)
    sae = autoencoder._sae
    if feature >= sae.cfg.d_sae:
        raise UsageError(f"{name} has no feature {feature}. Choose one from 0 to {sae.cfg.d_sae - 1}.")
    own = [sae.cfg.metadata.hook_name_out] if sae.cfg.metadata.hook_name_out else autoencoder.hooks
    if layers is not None or (own and hook is not None):
        raise UsageError(f"An SAE has one hook. Leave out {flag('layers') if layers is not None else flag('hook')}.")
    hooks = own or split_names(hook or [])
    if len(hooks) != 1:
        raise UsageError(f"{name} does not name its hook. Give its full name with {flag('hook')}.")
    return Vector({hooks[0]: sae.W_dec[feature].cpu().double().numpy()}, model, method="imported")


@functools.lru_cache(maxsize=2)
def _loaded(source: _Source) -> Any:
    """A worker holds it from one task to the next."""
    try:
        from sae_lens import SAE
    except ImportError:
        raise UsageError("A sparse autoencoder needs SAELens. Install it with `pip install 'actstore[sae]'`.") from None
    try:
        with warnings.catch_warnings(action="ignore"):  # of how to load the model, which `_centres` follows
            if source.version:
                sae = SAE.load_from_disk(source.name, dtype="float32")
            else:
                sae = SAE.from_pretrained(*source.name.split(":", 1))
    except Exception as error:  # each of its loaders fails in a way of its own
        reason = first_line(error)
        raise UsageError(
            f"SAELens cannot load {source.name}: {reason:.300}. Give a folder with cfg.json and "
            "sae_weights.safetensors, or RELEASE:ID from SAELens's list."
        ) from error
    return _usable(sae.eval().requires_grad_(False), source.name)


def _usable(sae: Any, name: str) -> Any:
    """Stored heads lie side by side already. The change is made on a copy, since the SAE may be the user's."""
    if sae.cfg.architecture() in ("temporal", "batchtopk", "matryoshka_batchtopk", "batchtopk_bsf"):
        raise UsageError(
            f"A row's features in {name} depend on the other rows that it is given with. Use an SAE that encodes each "
            "row alone; save_inference_model makes one of a BatchTopK SAE."
        )
    flat = copy.copy(sae)
    flat.turn_off_forward_pass_hook_z_reshaping()
    return flat


def _one_feature(whole: Any, feature: int) -> Any:
    def cut(name: str, weight: Tensor) -> Tensor:
        axis = _FEATURE_AXES.get(name, 0)
        return weight if axis is None else weight.narrow(axis, feature, 1)

    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        narrow = type(whole)(dataclasses.replace(whole.cfg, d_sae=1))
    narrow.load_state_dict({name: cut(name, weight) for name, weight in whole.state_dict().items()})
    return _usable(narrow.eval(), "")
