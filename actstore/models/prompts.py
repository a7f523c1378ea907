"""The token that a sequence starts with: one rule, for every command that gives a text to a model.

A model should see one start token. So one is put before a text, unless the text brings its own: the model's BOS, the
tokenizer's BOS, or the token that opens a turn in a chat format that has no BOS. The text itself is never changed.
An encoder gets its tokenizer's own special tokens instead, such as [CLS] and [SEP].
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actstore.errors import UsageError, flag, listing
from actstore.models.chat import ChatTemplate, as_messages
from actstore.models.model import Model


@dataclass(frozen=True)
class Wrapping:
    """The special tokens around a text. Only an encoder, such as BERT, has any after it."""

    before: tuple[int, ...] = ()  # one token or none
    after: tuple[int, ...] = ()
    accepted: frozenset[int] = frozenset()  # a text that starts with one of these gets nothing put before it

    @classmethod
    def of(cls, model: Model, no_bos: bool = False, bos: str | None = None) -> Wrapping:
        """`bos` is a token to put first instead of the model's own, by its text or its id."""
        if bos is not None:
            token = _chosen_bos(model, bos)
            return cls((token,), (), frozenset([token]))
        if model.is_encoder:  # it has no BOS to leave out, and was never trained without these
            before, after = _special_tokens(model)
            if len(before) > 1:
                raise UsageError(
                    f"The tokenizer of {model.name} puts {len(before)} tokens before a text, and actstore handles one. "
                    f"From Python, pass token ids with {flag('no_bos', True)}."
                )
            return cls(before, after, frozenset(before))
        if no_bos:
            return cls()
        starts = {model.bos, _added_by_tokenizer(model), model.special_token("bos_token"), *_chat_openers(model)}
        return cls((model.bos,), (), frozenset(token for token in starts if token is not None))

    def apply(self, ids: Sequence[int]) -> list[int]:
        before = () if len(ids) > 0 and ids[0] in self.accepted else self.before
        after = () if tuple(ids[len(ids) - len(self.after) :]) == self.after else self.after
        return [*before, *ids, *after]


def prompt_ids(model: Model, texts: Sequence[str], no_bos: bool = False, bos: str | None = None) -> list[list[int]]:
    """Each text's token ids, as the model is to see them."""
    wrapping = Wrapping.of(model, no_bos, bos)
    return [wrapping.apply(encoding.ids) for encoding in model.encode(list(texts))]


@dataclass(frozen=True)
class PromptForm:
    """How prompts are put to a model: as plain texts, with or without a BOS, or each as a user's turn in a chat."""

    no_bos: bool = False
    is_chat: bool = False
    system: str | None = None
    chat_template: str | None = None  # its text, if it is not the model's own
    taken_over: tuple[str, ...] = ()  # from a vector, in words
    bos: str | None = None
    chat_options: Mapping[str, Any] | None = None

    @classmethod
    def of(
        cls, settings: Mapping[str, Any], *, no_bos: bool = False, chat: bool = False, system: str | None = None
    ) -> PromptForm:
        """The BOS and the chat form of a vector's texts, which had these settings. The options add to them."""
        is_chat = chat or system is not None or bool(settings.get("chat"))
        bos = None if no_bos or is_chat else settings.get("bos")
        taken_over = {
            f"the first token {bos!r:.80}": bos is not None,
            "no BOS token": settings.get("no_bos") and not no_bos and not is_chat,
            "the chat form": settings.get("chat") and not chat and system is None,
            f"the system message {settings.get('system')!r:.200}": settings.get("system") and system is None,
            "the chat template that extract was given": settings.get("chat_template"),
            f"the chat options {settings.get('chat_option')!r:.200}": settings.get("chat_option"),
        }
        return cls(
            no_bos or bool(settings.get("no_bos")),
            is_chat,
            settings.get("system") if system is None else system,
            settings.get("chat_template"),
            tuple(words for words, is_taken in taken_over.items() if is_taken),
            bos,
            settings.get("chat_option"),
        )

    def ids(self, model: Model, prompts: Sequence[str]) -> list[list[int]]:
        """A chat ends with the generation prompt, and its ids are those of the tokenizer's `apply_chat_template`."""
        if not self.is_chat:
            return prompt_ids(model, prompts, self.no_bos, self.bos)
        template = ChatTemplate(model, self.chat_template, self.chat_options)
        texts = [template.render(as_messages(prompt, self.system), generation_prompt=True) for prompt in prompts]
        return prompt_ids(model, texts, no_bos=True)

    def notes(self) -> list[str]:
        if not self.taken_over:
            return []
        return [f"Like the vector's texts, the prompts have {' and '.join(self.taken_over)}."]


def explain_opening(model: Model, no_bos: bool = False, bos: str | None = None) -> str:
    """Which token is put first and why, in whole sentences."""
    if bos is not None:
        first = _chosen_bos(model, bos)
        return f"Each sequence starts with {_spelled(model, first)!r} (id {first}), because of {flag('bos')}."
    if model.is_encoder and (wrapping := Wrapping.of(model)) != Wrapping():
        tokens = " ".join(
            [*(_spelled(model, t) for t in wrapping.before), "...", *(_spelled(model, t) for t in wrapping.after)]
        )
        unchanged = f" An encoder needs them, so {flag('no_bos', True)} leaves them in." if no_bos else ""
        return f"Each sequence has the special tokens that the encoder's tokenizer adds: {tokens}.{unchanged}"
    if model.is_encoder:
        return "No token was put before the texts, because the model is an encoder whose tokenizer adds none."
    if no_bos:
        return f"No token was put before the texts, because of {flag('no_bos', True)}."
    first = model.bos
    added = _added_by_tokenizer(model)
    if model.config.get("bos_token_id") == first:
        reason = "the BOS token in the model's config.json"
    else:
        reason = "the model's EOS token, because its config.json names no BOS token"
    sentence = f"Each sequence starts with {_spelled(model, first)!r} (id {first}), {reason}."
    if added == first or model.tokenizer is None:
        return sentence
    if added is None:
        return f"{sentence} The tokenizer itself puts no token first; to do the same, use {flag('no_bos', True)}."
    other = _spelled(model, added)
    return (
        f"{sentence} The tokenizer itself puts {other!r} (id {added}) first; to do the same, use {flag('bos', other)}."
    )


def _chosen_bos(model: Model, bos: str) -> int:
    if model.is_encoder:
        raise UsageError(f"{model.name} is an encoder, which needs its own special tokens. Leave out {flag('bos')}.")
    if re.fullmatch("[0-9]{1,18}", bos):
        ids = [int(bos)]
    elif (token := model.require_tokenizer().token_to_id(bos)) is not None:
        ids = [token]
    else:
        ids = model.encode([bos])[0].ids
    if len(ids) != 1 or ids[0] >= model.vocabulary_size:
        added = model.tokenizer.get_added_tokens_decoder().values() if model.tokenizer else ()
        special = listing((token.content for token in added if token.special), most=5)
        raise UsageError(
            f"{flag('bos', bos[:80])} is not one token of {model.name}. Give a token's text, or an id below "
            f"{model.vocabulary_size:,}. Its special tokens are: {special}."
        )
    return int(ids[0])


def _spelled(model: Model, token: int) -> str:
    return (model.tokenizer and model.tokenizer.id_to_token(token)) or f"<{token}>"


def _added_by_tokenizer(model: Model) -> int | None:
    """The token that the tokenizer puts before a text when it is left to add its special tokens."""
    return next(iter(_special_tokens(model)[0]), None)


def _special_tokens(model: Model) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those that the tokenizer adds before a text, and after it."""
    if model.tokenizer is None:
        return (), ()
    try:
        encoding = model.tokenizer.encode("a", add_special_tokens=True)
    except Exception:  # a vocabulary without "a" and without an unknown token; the library raises nothing narrower
        return (), ()
    own = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added] or [len(encoding)]
    return tuple(encoding.ids[: own[0]]), tuple(encoding.ids[own[-1] + 1 :])


def _chat_openers(model: Model) -> set[int]:
    """The special tokens of a chat format that has no BOS, such as Qwen's. A rendered chat starts with one of them."""
    file = model.folder / "chat_template.jinja"
    template = file.read_text("utf-8", "replace") if file.is_file() else model.tokenizer_settings.get("chat_template")
    if not template or model.tokenizer is None or "bos_token" in str(template):
        return set()
    if _added_by_tokenizer(model) is not None:
        return set()
    tokens = model.tokenizer.get_added_tokens_decoder().items()
    return {number for number, token in tokens if token.special and token.content in str(template)} - model.ends
