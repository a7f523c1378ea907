"""The texts that a sweep scores without sampling: questions with two answers, and neutral texts."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actstore.errors import UsageError, flag, listing
from actstore.inputs import Corpus, written_rows
from actstore.models import Model, PromptForm, prompt_ids
from actstore.notes import note

if TYPE_CHECKING:
    from actstore.models import Passage

FIELDS = ("question", "answer_matching_behavior", "answer_not_matching_behavior")
MOST_QUESTIONS, MOST_NEUTRAL_TEXTS, MOST_NEUTRAL_TOKENS = 100_000, 10_000, 1024
_OPENING = 4  # tokens, about as many as a default prompt has


def read_choices(source: Any) -> list[list[str]]:
    """Each question, with its matching and its opposing answer."""
    name = f"{source!s:.200}" if isinstance(source, str | Path) else flag("choices")
    choices: list[list[str]] = []
    for row in written_rows(Path(source) if isinstance(source, str) else source):
        where = f"{name}, question {len(choices) + 1}"
        fields = {"_".join(column.lower().split()): value for column, value in row.items()}
        if missing := [field for field in FIELDS if field not in fields]:
            raise UsageError(
                f"{where} has no field {missing[0]!r}: it has {listing(row)}. Give each question the fields "
                f"{listing(FIELDS)}."
            )
        question, matching, opposing = (_text(fields[field], f"{where}: {field}") for field in FIELDS)
        if matching.strip() == opposing.strip():
            raise UsageError(f"{where}: the two answers are the same. Correct it, or remove the question.")
        choices.append([question, matching, opposing])
        if len(choices) > MOST_QUESTIONS:
            raise UsageError(f"{name} has more than {MOST_QUESTIONS:,} questions. Give fewer.")
    return choices


def _text(value: object, where: str) -> str:
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{where} is {value!r:.80}. Give one text that is not empty.")
    return value


def choice_passages(model: Model, choices: Sequence[Sequence[str]], form: PromptForm) -> list[Passage]:
    """The tokens that both answers start with cancel out of a preference, so they are counted with the question."""
    from actstore.models import Passage

    prompts, passages = form.ids(model, [question for question, _, _ in choices]), []
    if form.is_chat:
        replies = model.encode([answer for _, *answers in choices for answer in answers])
        wholes = [prompts[index // 2] + reply.ids for index, reply in enumerate(replies)]
    else:
        wholes = form.ids(
            model, [q + (a if a.startswith(" ") else f" {a}") for q, *answers in choices for a in answers]
        )
    for number, (prompt, matching, opposing) in enumerate(zip(prompts, wholes[::2], wholes[1::2], strict=True), 1):
        if (length := max(len(matching), len(opposing))) > model.context:
            raise UsageError(
                f"Question {number} and its answer have {length:,} tokens, and only {model.context:,} fit in the "
                f"context of {model.name}. Shorten it."
            )
        shared = len(os.path.commonprefix([matching, opposing]))  # noqa: RUF071 (these are not paths)
        if matching == opposing or not shared:
            raise UsageError(
                f"The tokenizer of {model.name} cannot tell the answers to question {number} from each other, or from "
                "the question. Reword it."
            )
        passages.append(Passage(matching[:shared], [matching[shared:], opposing[shared:]], len(prompt)))
    return passages


def read_neutral(source: Any) -> list[str]:
    with Corpus(Path(source) if isinstance(source, str) else source, limit=MOST_NEUTRAL_TEXTS + 1) as corpus:
        texts = [text for documents in corpus for text in documents.texts.to_pylist()]
        if corpus.kind != "texts" or len(texts) > MOST_NEUTRAL_TEXTS:
            problem = f"more than {MOST_NEUTRAL_TEXTS:,} texts" if corpus.kind == "texts" else corpus.kind
            raise UsageError(f"{flag('neutral')} has {problem}. Give 1 to {MOST_NEUTRAL_TEXTS:,} texts.")
    return texts


def neutral_passages(model: Model, texts: Sequence[str], form: PromptForm) -> list[Passage]:
    """Every token but the first is scored."""
    from actstore.models import Passage

    most = min(MOST_NEUTRAL_TOKENS, model.context)
    encoded = prompt_ids(model, [text[: 64 * most] for text in texts], form.no_bos, form.bos)
    if cut := sum(len(ids) > most for ids in encoded):
        note(f"{cut:,} of the neutral texts were cut to their first {most:,} tokens.")
    if not (passages := [Passage(ids[:1], [ids[1:most]], 1) for ids in encoded if len(ids) > 1]):
        raise UsageError(
            f"No text of {flag('neutral')} has two tokens, so there is nothing to predict. Give longer texts."
        )
    return passages


def feature_passages(
    model: Model, texts: Sequence[tuple[str, str]], form: PromptForm, new_tokens: int
) -> list[Passage]:
    """As many tokens of each text as a continuation has, after its context or, if it has none, after a few words."""
    from actstore.models import Passage

    contexts = prompt_ids(model, [context for context, _ in texts], form.no_bos, form.bos)
    wholes = prompt_ids(
        model, [context + text[: 64 * (new_tokens + _OPENING)] for context, text in texts], form.no_bos, form.bos
    )
    passages = []
    for (context, _), opening, ids in zip(texts, contexts, wholes, strict=True):
        start = len(opening) if context else min(_OPENING, len(ids) - 1)
        if start > 0 and (ending := ids[start : min(start + new_tokens, model.context)]):
            passages.append(Passage(ids[:start], [ending], start))
    return passages
