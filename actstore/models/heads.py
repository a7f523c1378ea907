"""What a model does after its last block: the final norm, the head, and any scale or soft cap."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from actstore.errors import UsageError, flag
from actstore.models.devices import fitting, full_float32
from actstore.models.model import Model
from actstore.models.weights import gpt2_head, gpt2_weights

Head = Callable[[Tensor], Tensor]  # from (rows, width) to (rows, vocabulary)

_TRIAL_ROWS = 3


def load_head(model: Model, device: torch.device) -> Head:
    """No block's weights are read."""
    with fitting(model, device):
        return _of_gpt2(model, device) if model.is_plain_gpt2 else _of_any(model, device)


def _of_gpt2(model: Model, device: torch.device) -> Head:
    """Without transformers, which takes seconds to import."""
    weights = gpt2_weights(model)
    stored = (weights["ln_f.weight"], weights["ln_f.bias"], gpt2_head(weights, model.config))
    gain, bias, matrix = (weight.to(device, torch.float32) for weight in stored)
    epsilon = model.config["layer_norm_epsilon"]
    return lambda rows: torch.nn.functional.layer_norm(rows, gain.shape, gain, bias, epsilon) @ matrix.T


def _of_any(model: Model, device: torch.device) -> Head:
    """The model's own code runs, around one block without weights that gives our rows as its output."""
    from actstore.models.loading import load_lean, loading
    from actstore.models.structure import blocks_of

    module, blocks = load_lean(model, 0, True, torch.float32, device)
    with loading(model), torch.device("meta"):
        twin_blocks = blocks_of(type(module)._from_config(copy.deepcopy(module.config)))
    if twin_blocks is not None:
        block = twin_blocks[0]
        blocks.append(block)
        for extra in (None, 0, 1, 2):  # a block returns its output alone, or first in a tuple
            heads = [_through_block(module, block, extra, model.vocabulary_size, token) for token in (0, 1)]
            if _works(heads, model, device):
                return heads[0]
    raise UsageError(f"The head of {model.name} cannot be run without its blocks. Leave out {flag('through')}.")


def _through_block(module: Any, block: Any, extra: int | None, vocabulary: int, token: int) -> Head:
    def head(rows: Tensor) -> Tensor:
        output = rows[:, None]
        block.forward = lambda *args, **kwargs: output if extra is None else (output, *[None] * extra)
        ids = torch.full((len(rows), 1), token, dtype=torch.long, device=rows.device)
        logits: Tensor = module(input_ids=ids, use_cache=False).logits
        return logits.view(len(rows), logits.shape[-1])[:, :vocabulary]

    return head


def _works(heads: list[Head], model: Model, device: torch.device) -> bool:
    """The logits must depend on the row, and on it alone. Some models also read the states of earlier blocks."""
    rows = torch.randn(_TRIAL_ROWS, model.width, generator=torch.Generator().manual_seed(0)).to(device)
    try:
        with full_float32():
            logits, after_another_token = (head(rows) for head in heads)
    except Exception:  # a model's own code can raise anything
        return False
    is_whole = logits.shape == (_TRIAL_ROWS, model.vocabulary_size)
    return is_whole and len(logits.unique(dim=0)) == _TRIAL_ROWS and torch.equal(logits, after_another_token)
