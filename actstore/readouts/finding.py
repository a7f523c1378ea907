"""From what a user gives as `through` to a readout."""

import sys
from pathlib import Path
from typing import Any

from actstore.errors import UsageError, flag
from actstore.options import short_repr
from actstore.readouts.functions import Function, Projection
from actstore.readouts.readout import Readout
from actstore.records import ModelRecord
from actstore.vectors import Vector

LOGITS = "logits"
_TUNED_LENS = "params.pt"


def readout_of(through: Any, model: ModelRecord, moved_to: str | None = None) -> Readout:
    """`moved_to` is where the model is, if no longer where its record says."""
    if isinstance(through, Readout):
        return through
    if isinstance(through, Vector):
        through._require_model(model)
        return Projection(through)
    if isinstance(through, str | Path):
        return _named(str(through), model, moved_to)
    if "sae_lens" in sys.modules and isinstance(through, sys.modules["sae_lens"].SAE):
        from actstore.readouts.autoencoders import Autoencoder

        return Autoencoder(type(through).__name__, through, model)
    function = getattr(through, "encode", through)
    if not callable(function) or isinstance(through, bytes):
        raise UsageError(
            f"{flag('through')} cannot be {short_repr(through)}. Give {LOGITS!r}, a lens file, an SAE, a vector or a "
            "function of a tensor."
        )
    return Function(function, getattr(through, "__name__", type(through).__name__))


def _named(name: str, model: ModelRecord, moved_to: str | None) -> Readout:
    from actstore.readouts.autoencoders import Autoencoder
    from actstore.readouts.lenses import Lens

    path = Path(name).expanduser()
    if name == LOGITS:
        return Lens(name, model, None, moved_to)
    if path.is_file() or (path / _TUNED_LENS).is_file():
        return Lens(name, model, (path if path.is_file() else path / _TUNED_LENS).resolve(), moved_to)
    if path.is_dir() or all(name.partition(":")):
        return Autoencoder.find(name, model)
    raise UsageError(
        f"There is no file or folder {name}. Give {flag('through')} the word {LOGITS}, a lens file, an SAE's folder, "
        "or SAELens's RELEASE:ID."
    )
