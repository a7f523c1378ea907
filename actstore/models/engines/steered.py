"""Running an engine's passes under an intervention."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from actstore.models.steering.additions import editing, hugging_face_model
from actstore.models.steering.interventions import Intervention
from actstore.models.structure import blocks_of


def under(
    intervention: Intervention | None, module: Any, inputs: Mapping[str, Tensor]
) -> contextlib.AbstractContextManager[None]:
    """Return a context for one pass over these inputs. Any padding is on the right."""
    if intervention is None:
        return contextlib.nullcontext()
    tokens = inputs["input_ids"]
    positions = inputs.get("position_ids", torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens))
    return editing(module, intervention, positions, blocks=blocks_of(hugging_face_model(module)))
