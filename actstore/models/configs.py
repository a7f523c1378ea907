"""A model's config.json, read alike for every architecture."""

import json
from pathlib import Path
from typing import Any

NO_LIMIT = 2**31 - 1  # the context of a model that names none

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")
_GPT2_DEFAULTS = {
    "n_layer": 12,
    "n_head": 12,
    "n_embd": 768,
    "n_inner": None,
    "n_positions": 1024,
    "vocab_size": 50257,
    "bos_token_id": 50256,
    "eos_token_id": 50256,
    "layer_norm_epsilon": 1e-5,
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def read_configs(checkpoint: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the whole configuration and that of the language model in it, with all defaults filled in."""
    written = json.loads((checkpoint / "config.json").read_bytes())
    if written.get("model_type") == "gpt2":  # transformers takes seconds to import
        filled = _GPT2_DEFAULTS | written
        return filled, filled
    from transformers import AutoConfig

    whole = AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    config = whole.get_text_config()
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return whole.to_dict(), config.to_dict() | {
        "model_type": config.model_type,
        "n_layer": config.num_hidden_layers,
        "n_head": getattr(config, "num_attention_heads", 0),
        "n_embd": config.hidden_size,
        "n_inner": getattr(config, "intermediate_size", None),
        "n_positions": next((limit for limit in limits if limit and limit > 0), NO_LIMIT),
        "vocab_size": config.vocab_size,
    }


def rope_switches(config: dict[str, Any]) -> list[int]:
    """Return the lengths past which LongRoPE changes its frequencies, for all the tokens in a call of the model.

    Dynamic RoPE does the same only past the context, which no sequence exceeds.
    """
    written = config.get("rope_parameters") or {}
    kinds = [written] if "rope_type" in written else [kind for kind in written.values() if isinstance(kind, dict)]
    scaled = (kind for kind in kinds if kind.get("rope_type", "default") != "default")
    switching = (kind for kind in scaled if kind["rope_type"] == "longrope" or config["model_type"] == "phimoe")
    return sorted({kind["original_max_position_embeddings"] for kind in switching})
