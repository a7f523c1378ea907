"""The token that a sequence starts with: one rule, for every command that gives a text to a model.

A model should see one start token. So one is put before a text, unless the text brings its own: the model's BOS, the
tokenizer's BOS, or the token that opens a turn in a chat format that has no BOS. The text itself is never changed.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from actstore.models.model import Model


@dataclass(frozen=True)
class Wrapping:
    """The special tokens around a text. Only an encoder, such as BERT, has any after it."""

    before: tuple[int, ...]  # one token or none
    after: tuple[int, ...]
    accepted: frozenset[int]  # a text that starts with one of these gets nothing put before it

    @classmethod
    def of(cls, model: Model, no_bos: bool = False) -> Wrapping:
        if no_bos:
            return cls((), (), frozenset())
        starts = {model.bos, _added_by_tokenizer(model), _named_by_tokenizer(model), *_chat_openers(model)}
        return cls((model.bos,), (), frozenset(token for token in starts if token is not None))

    def apply(self, ids: Sequence[int]) -> list[int]:
        before = () if len(ids) > 0 and ids[0] in self.accepted else self.before
        after = () if tuple(ids[len(ids) - len(self.after) :]) == self.after else self.after
        return [*before, *ids, *after]


def prompt_ids(model: Model, texts: Sequence[str], no_bos: bool = False) -> list[list[int]]:
    """Each text's token ids, as the model is to see them."""
    wrapping = Wrapping.of(model, no_bos)
    return [wrapping.apply(encoding.ids) for encoding in model.encode(list(texts))]


def explain_opening(model: Model, no_bos: bool = False) -> str:
    """Which token is put first and why, in whole sentences."""
    if no_bos:
        return "No token was put before the texts, because of --no-bos."
    first, added = model.bos, _added_by_tokenizer(model)
    if model.config.get("bos_token_id") == first:
        reason = "the BOS token in the model's config.json"
    else:
        reason = "the model's EOS token, because its config.json names no BOS token"
    sentence = f"Each sequence starts with {_spelled(model, first)!r} (id {first}), {reason}."
    if added == first or model.tokenizer is None:
        return sentence
    if added is None:
        return f"{sentence} The tokenizer itself puts no token first; to do the same, use --no-bos."
    other = _spelled(model, added)
    return (
        f"{sentence} The tokenizer itself puts {other!r} (id {added}) first; to do the same, "
        f"use --template {other + '{text}'!r}."
    )


def _spelled(model: Model, token: int) -> str:
    return (model.tokenizer and model.tokenizer.id_to_token(token)) or f"<{token}>"


def _added_by_tokenizer(model: Model) -> int | None:
    """The token that the tokenizer puts before a text when it is left to add its special tokens."""
    if model.tokenizer is None:
        return None
    try:
        encoding = model.tokenizer.encode("a", add_special_tokens=True)
    except Exception:  # a vocabulary without "a" and without an unknown token; the library raises nothing narrower
        return None
    return int(encoding.ids[0]) if encoding.special_tokens_mask[:1] == [1] else None


def _named_by_tokenizer(model: Model) -> int | None:
    name = _tokenizer_settings(model).get("bos_token")
    if isinstance(name, dict):
        name = name.get("content")
    return model.tokenizer.token_to_id(name) if model.tokenizer and isinstance(name, str) else None


def _chat_openers(model: Model) -> set[int]:
    """The special tokens of a chat format that has no BOS, such as Qwen's. A rendered chat starts with one of them."""
    file = model.folder / "chat_template.jinja"
    template = file.read_text("utf-8", "replace") if file.is_file() else _tokenizer_settings(model).get("chat_template")
    if not template or model.tokenizer is None or "bos_token" in str(template):
        return set()
    if _added_by_tokenizer(model) is not None:
        return set()
    tokens = model.tokenizer.get_added_tokens_decoder().items()
    return {number for number, token in tokens if token.special and token.content in str(template)} - model.ends


def _tokenizer_settings(model: Model) -> dict[str, Any]:
    try:
        settings = json.loads((model.folder / "tokenizer_config.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return settings if isinstance(settings, dict) else {}
