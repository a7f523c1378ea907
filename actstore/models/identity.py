"""What decides a model's values besides its weights, in a form that a store can keep and compare.

Only facts about the model count, never how a file or a library spells them: an upgrade must not stop a run resuming.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

# Settings that act only in training, in generation, in a task's head, or on how files are read
_WITHOUT_EFFECT = re.compile(
    r"_.*|transformers_version|architectures|(torch_)?dtype|use_cache|cache_implementation|.*drop(out)?(_.*)?|"
    r"(.*_)?initializer_.*|id2label|label2id|problem_type|output_.*s|return_dict|task_specific_params|summary_.*|"
    r"(eos|pad)_token_id|router_(aux|z)_loss_coef|gradient_checkpointing|transformers\.js_config|name_or_path"
)
_ADAPTER_SETTINGS = {
    "r": 8,
    "lora_alpha": 8,
    "use_rslora": False,
    "use_dora": False,
    "rank_pattern": {},
    "alpha_pattern": {},
    "target_modules": None,
    "exclude_modules": None,
    "layers_to_transform": None,
}
_PROBES = ["The  Quick brown fox's 1234567 naïve ﬁ,\tÉté...\n\n  中文 😀 ", " a", "a"]


def settings_of(config: Mapping[str, Any], adapter: Mapping[str, Any]) -> dict[str, str]:
    """Each setting's value as JSON. Those inside a group have dotted names."""
    settings = _flat(config, "")
    for name, default in _ADAPTER_SETTINGS.items() if adapter else ():
        value = adapter.get(name, default)
        settings[f"adapter.{name}"] = _json(sorted(value) if isinstance(value, list) else value)
    return settings


def _flat(config: Mapping[str, Any], prefix: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    for name, value in config.items():
        if _WITHOUT_EFFECT.fullmatch(str(name)):
            continue
        if isinstance(value, Mapping) and value:
            settings |= _flat(value, f"{prefix}{name}.")
        else:
            settings[f"{prefix}{name}"] = _json(value)
    return settings


def _json(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # 10000.0 is 10000
        value = int(value)
    return json.dumps(value, sort_keys=True, default=str)


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Of its vocabulary, its merges, and what it does to a few texts that show how it normalises and splits."""
    vocabulary = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
    # Parsing a large tokenizer's JSON takes seconds. A merge is written as "a b" or as ["a","b"], by the version.
    _, has_merges, merges = tokenizer.to_str().encode().rpartition(b'"merges":[')
    merges = merges.translate(None, b'[]", ') if has_merges else b""
    facts = [vocabulary, [_probed(tokenizer, text) for text in _PROBES]]
    return hashlib.sha256(json.dumps(facts).encode() + merges).hexdigest()[:32]


def _probed(tokenizer: Tokenizer, text: str) -> list[int] | None:
    try:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)
    except Exception:  # a vocabulary without an unknown token; the library raises nothing narrower
        return None
