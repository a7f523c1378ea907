"""What `extract` reports: its one row, a note on every choice that it made, and a dry run's preview."""

from collections import Counter
from collections.abc import Iterable

from rich.filesize import decimal

from actstore.extract.cutting import Cutting
from actstore.extract.register import Work
from actstore.hooks import describe_hooks
from actstore.models.model import Model
from actstore.models.prompts import explain_opening
from actstore.models.spelling import exact_vocabulary
from actstore.printing import shown_token
from actstore.results import Result

_COUNTED = {
    "empty_texts": "Empty texts skipped: {:,}.",
    "short_texts": "Texts skipped as too short for a window or a mean: {:,}.",
    "split_texts": "Texts split into several sequences: {:,}.",
    "cut_texts": "Texts cut: {:,}.",
    "dropped_tokens": "Tokens left out: {:,}.",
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
        "bytes": sum(record.bytes_of(width) for e in work.extractions for width in e.hooks.values()),
        "seconds": round(seconds, 2),
        "tokens_per_second": round(speed, 1),
        **{name: None if counts is None else counts[name] for name in _COUNTED},
    }
    return Result([row], notes=notes, hidden=_COUNTED, details={"counted": _counted(counts or Counter())})


def sequence_notes(model: Model, cutting: Cutting, counts: Counter[str]) -> list[str]:
    """Which token came first, and what was skipped, split and cut, with the reasons."""
    notes = [explain_opening(model, cutting.no_bos)]
    if counts["own_bos"]:
        notes.append(f"Texts that already began with a start token, and so got no second one: {counts['own_bos']:,}.")
    reasons = []
    if cutting.max_tokens is not None and counts["cut_texts"]:
        reasons.append(f"Each text was cut to at most {cutting.max_tokens:,} tokens by --max-tokens.")
    if cutting.window is not None:
        reasons.append(f"Only whole windows of {cutting.window:,} tokens were kept.")
    elif counts["split_texts"]:
        reasons.append(f"A text is split when it is longer than the model's context of {model.context:,} tokens.")
    if not counts["dropped_tokens"] and not counts["split_texts"]:
        reasons.append("No text was cut.")
    return [*notes, *_counted(counts), *reasons]


def _counted(counts: Counter[str]) -> list[str]:
    return [sentence.format(counts[name]) for name, sentence in _COUNTED.items() if counts[name]]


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
