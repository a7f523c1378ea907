"""A model's weights, as tensors by name."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from actstore.models.model import Model
from actstore.models.unused import require_used

_UNKNOWN_TO_GPT2 = re.compile(
    r"h\.\d+\.(?!(ln_1|ln_2|attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)\.(weight|bias)$|crossattention|ln_cross)"
    r"|(wte|wpe|lm_head)\.(?!weight$)"
)


def gpt2_weights(model: Model) -> dict[str, Tensor]:
    """The files are mapped, so a weight that is not used is never read."""
    try:
        files = [load_file(file) for file in model.weight_files]
    except SafetensorError as error:
        raise model.unusable(error) from error
    weights = {key.removeprefix("transformer."): value for file in files for key, value in file.items()}
    require_used(model, [name for name in weights if _UNKNOWN_TO_GPT2.match(name)])
    return weights


def gpt2_head(weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> Tensor:
    return weights["wte.weight" if config.get("tie_word_embeddings", True) else "lm_head.weight"]


def attention_scale(config: Mapping[str, Any], layer: int) -> float:
    """What a GPT-2 multiplies a query's product with a key by."""
    scale: float = (config["n_embd"] // config["n_head"]) ** -0.5 if config["scale_attn_weights"] else 1.0
    return scale / (layer + 1) if config["scale_attn_by_inverse_layer_idx"] else scale


def input_embeddings(model: Model) -> Tensor:
    """A row for each token that the tokenizer has: some models pad the matrix with more."""
    if model.is_plain_gpt2:
        matrix = gpt2_weights(model)["wte.weight"]
    else:
        from actstore.models.loading import load_lean

        shallow, _ = load_lean(model, 0, False, torch.float32, torch.device("cpu"))
        matrix = shallow.get_input_embeddings().weight
    return matrix[: model.known_tokens]
