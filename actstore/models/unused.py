"""Tensors of a checkpoint that nothing reads. Within a layer they mean that its values would be wrong."""

import re
from collections.abc import Iterable
from typing import Any

from actstore.errors import UsageError, listing
from actstore.models.model import Model

# Constants that older releases of transformers saved, and scales that serve only to round activations
_WITHOUT_EFFECT = re.compile(
    r"\.((attn|attention)\.(masked_)?bias|causal_mask|inv_freq|position_ids|(activation|input|k|v|kv)_scale)$"
)


def require_used(model: Model, unused: Iterable[str]) -> None:
    """Refuse a checkpoint whose layers have tensors that nothing reads, such as the scales of quantised weights."""
    if names := sorted(name for name in unused if not _WITHOUT_EFFECT.search(name)):
        raise UsageError(
            f"The checkpoint of {model.name} has {listing(names, 3)}, which its architecture does not use, so the "
            "values would be wrong. If it is quantised, use the checkpoint that it was made from. Otherwise check "
            "that config.json belongs to it."
        )


def in_layers(names: Iterable[str], module: Any, layers: Iterable[Any]) -> list[str]:
    """Return the names that lie within these parts of a Hugging Face model."""
    paths = {part: path for path, part in module.named_modules()}
    patterns = []
    for path in (paths[part] for part in layers if part in paths):
        # A checkpoint may name the wrappers around the language model, or leave them out.
        *outer, name = re.split(r"\.(?!\d)", path)
        wrappers = "|".join({*outer, module.base_model_prefix, "model", "language_model"})
        patterns.append(rf"(({wrappers})\.)*{re.escape(name)}\.")
    within = re.compile("|".join(patterns))
    return [name for name in names if within.match(name)]
