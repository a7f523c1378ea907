"""What `extract` reports: its one row, a note on every choice that it made, and a dry run's preview."""

from collections import Counter
from collections.abc import Iterable, Mapping

from rich.filesize import decimal

from actstore.errors import flag
from actstore.extract.plan.cutting import Cutting
from actstore.extract.plan.planning import token_column_names
from actstore.extract.plan.plans import Plan
from actstore.extract.plan.rendering import GENERATED, LABEL, PART, ROLE, TURN, Form
from actstore.extract.plan.sequences import is_bare
from actstore.extract.register import Work
from actstore.hooks import describe_hooks
from actstore.inputs import InputKind
from actstore.models import TODAY, Model, exact_vocabulary, explain_opening
from actstore.printing import shown_token
from actstore.results import Result

_COUNTED = {
    "empty_texts": "Empty texts skipped: {:,}.",
    "short_texts": "Texts skipped as too short for a window or a mean: {:,}.",
    "split_texts": "Texts split into several sequences: {:,}.",
    "cut_texts": "Texts cut: {:,}.",
    "dropped_tokens": "Tokens left out: {:,}.",
    "unpooled_sequences": "Sequences skipped because none of their tokens passes the filter: {:,}.",
}
_PREPARED = {
    "own_bos": "Texts that already began with a start token, and so got no second one: {:,}.",
    "open_chats": "Texts without a reply, which end with the generation prompt: {:,}.",
    "replies": "Replies that the model wrote: {:,}.",
    "cut_replies": f"Replies that had not ended at the limit of {flag('generate')}: {{:,}}.",
    "own_system": "Conversations that keep their own system message in place of the given one: {:,}.",
    "unshown_messages": "Messages that the chat template leaves out: {:,}.",
    "unshown_tools": "Conversations with tools, which the chat template does not use: {:,}.",
}
_SHOWN_TEXTS, _SHOWN_TOKENS = 3, 40


def summary(work: Work, counts: Counter[str] | None, notes: list[str], seconds: float, speed: float) -> Result:
    """`counts` is None if no input was read."""
    record = work.record
    row = {
        "dataset": record.name,
        "documents": record.documents,
        "sequences": record.sequences,
        "rows": record.rows,
        "bytes": sum(map(record.bytes_of, work.extractions)),
        "seconds": round(seconds, 2),
        "tokens_per_second": round(speed, 1),
        **{name: None if counts is None else counts[name] for name in _COUNTED},
    }
    return Result(
        [row], notes=notes, hidden=_COUNTED, details={"counted": _counted(counts or Counter(), _PREPARED | _COUNTED)}
    )


def column_notes(plan: Plan, form: Form) -> list[str]:
    """The columns that could not have their usual names."""
    notes = [f"Your column {old!r} is named {new!r} in the store." for old, new in plan.renamed.items()]
    names = token_column_names(plan.columns, form.token_labels)
    if form.token_labels is not None:
        notes.append(f"Each token's label is in the column {names[LABEL]!r}.")
    for name in [*((ROLE, TURN, PART) if form.chat else ()), *([GENERATED] if form.is_prompt else ())]:
        if names[name] != name:
            notes.append(f"The input has a column {name!r}, so each token's {name} is in {names[name]!r}.")
    return notes


def opening_notes(model: Model, form: Form, cutting: Cutting, kind: InputKind, counts: Counter[str]) -> list[str]:
    """What was put around the texts, and why."""
    if form.chat:
        whose = f"the chat template of {model.name}" if form.chat_template is None else "the given chat template"
        first = f"The conversations were written out by {whose}, and no token was put before them."
        if today := (form.chat_option or {}).get(TODAY):
            first += f" The template's date is {today}; to choose another, use {flag('chat_option', f'{TODAY}=DATE')}."
    elif is_bare(form, cutting, kind):
        first = f"No token was added to the token ids, because of {flag('no_bos', True)}."
    else:
        first = explain_opening(model, cutting.no_bos, cutting.bos)
    return [first, *_counted(counts, _PREPARED)]


def sequence_notes(model: Model, cutting: Cutting, counts: Counter[str]) -> list[str]:
    """What was skipped, split and cut, with the reasons."""
    reasons = []
    if cutting.max_tokens is not None and counts["cut_texts"]:
        reasons.append(f"Each text was cut to at most {cutting.max_tokens:,} tokens by {flag('max_tokens')}.")
    if cutting.window is not None:
        reasons.append(f"Only whole windows of {cutting.window:,} tokens were kept.")
    elif counts["split_texts"]:
        reasons.append(f"A text is split when it is longer than the model's context of {model.context:,} tokens.")
    if not counts["dropped_tokens"] and not counts["split_texts"]:
        reasons.append("No text was cut.")
    if counts["pooled_tokens"]:
        reasons.append(f"Tokens that pass {flag('where')}: {counts['pooled_tokens']:,}.")
    return [*_counted(counts, _COUNTED), *reasons]


def _counted(counts: Counter[str], sentences: Mapping[str, str]) -> list[str]:
    return [sentence.format(counts[name]) for name, sentence in sentences.items() if counts[name]]


def preview(work: Work, model: Model, hooks: Iterable[str]) -> list[str]:
    notes = [f"A dry run of {describe_hooks(hooks)}: nothing was written. The first sequences, as tokens:"]
    vocabulary = exact_vocabulary(model)
    for ids in work.first_sequences()["token_ids"][:_SHOWN_TEXTS].to_pylist():
        shown = [shown_token(vocabulary[token]) for token in ids]
        if len(shown) > _SHOWN_TOKENS:  # the end matters too: it is what --keep last keeps
            shown[_SHOWN_TOKENS - 10 : -10] = [f"... {len(ids) - _SHOWN_TOKENS} more ..."]
        notes.append("  " + " ".join(shown))
    needed, free = work.bytes_needed(), work.storage.free_bytes()
    room = f", and only {decimal(int(free))} is free" if needed > free else ""
    return [*notes, f"It needs {decimal(needed)}{room}."]
