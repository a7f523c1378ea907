"""Which of a document's tokens go into each of its sequences. It is arithmetic on lengths, a batch at a time."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from actstore.errors import UsageError, flag
from actstore.models import Model
from actstore.stats import Integers

_ENDLESS = 1 << 40  # more than any text has tokens, and small enough for int64


@dataclass(frozen=True)
class Spans:
    """For each sequence, its document and its range of that document's tokens, in order."""

    owners: Integers
    starts: Integers
    stops: Integers

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, which: slice | Integers) -> Spans:
        return Spans(self.owners[which], self.starts[which], self.stops[which])

    def losses(self, lengths: Integers) -> Counter[str]:
        """What was skipped, split and cut of documents of these lengths."""
        reached = np.where(np.diff(self.owners, prepend=-1) == 0, np.roll(self.stops, 1), 0)  # windows may overlap
        new = self.stops - np.maximum(self.starts, reached)
        used = np.bincount(self.owners, new, len(lengths)).astype(np.int64)
        pieces = np.bincount(self.owners, minlength=len(lengths))
        return Counter(
            dropped_tokens=int((lengths - used).sum()),
            short_texts=int((pieces == 0).sum()),
            cut_texts=int(((pieces > 0) & (used < lengths)).sum()),
            split_texts=int((pieces > 1).sum()),
        )


@dataclass(frozen=True)
class Cutting:
    """How documents become sequences. Every length counts the special tokens, such as the BOS."""

    no_bos: bool = False
    max_tokens: int | None = None
    window: int | None = None
    windows_per_text: int | None = None
    bos: str | None = None  # the token to put first, if it is not the model's own

    def check(self, model: Model, special: int) -> None:
        if self.window is not None and self.window > model.context:
            raise UsageError(
                f"{flag('window', self.window)} is past the context of {model.name}. Use {model.context} or less."
            )
        if self.windows_per_text is not None and self.window is None:
            raise UsageError(f"{flag('windows_per_text')} needs the length of a window. Add {flag('window', 'T')}.")
        if (length := min(self.window or _ENDLESS, self.max_tokens or _ENDLESS)) <= special:
            if special == 1:
                raise UsageError(f"A length of 1 has room for the BOS alone. Raise it, or pass {flag('no_bos', True)}.")
            raise UsageError(f"A length of {length} has room for the special tokens alone. Raise it.")

    def spans(self, lengths: Integers, context: int, special: int, at_least: Integers) -> Spans:
        """For documents of these lengths, each of whose sequences gets `special` more tokens.

        Without a window, a document gives `at_least` that many sequences, even if it has no tokens of its own.
        """
        lengths = np.minimum(lengths, min(self.max_tokens or _ENDLESS, _ENDLESS) - special)
        room = min(self.window or context, _ENDLESS) - special
        if self.window is None:
            pieces = np.maximum(-(-lengths // room), at_least)
        elif self.windows_per_text is None:
            pieces = lengths // room
        else:
            pieces = np.clip(lengths - room + 1, 0, min(self.windows_per_text, _ENDLESS))
        owners = np.repeat(np.arange(len(lengths)), pieces)
        numbers = np.arange(len(owners)) - (np.cumsum(pieces) - pieces)[owners]
        if self.windows_per_text is None:
            starts = numbers * room
        else:
            steps = (lengths - room) / np.maximum(pieces - 1, 1)
            starts = (numbers * steps[owners]).round().astype(np.int64)
        return Spans(owners, starts, np.minimum(starts + room, lengths[owners]))
