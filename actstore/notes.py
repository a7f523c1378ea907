"""Notes: what a user should know about a result, or about work that is still going on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from actstore.errors import worded

open_bars: dict[int, Any] = {}  # tqdm's progress bars, which a note must not break


def _say(message: str, at_once: bool) -> None:
    drawn = [bar for bar in list(open_bars.values()) if bar.last_print_t >= bar.start_t + bar.delay]
    if drawn:
        drawn[0].write(worded(message), file=sys.stderr)
    else:  # tqdm would draw a bar that is not due yet, and then leave its line unfinished
        sys.stderr.write(f"{worded(message)}\n")


_listener: ContextVar[Callable[[str, bool], None]] = ContextVar("listener", default=_say)


def note(message: str, *, at_once: bool = False) -> None:
    """Add a note to the result that is being made. If there is none, or if it cannot wait, it goes to stderr."""
    _listener.get()(message, at_once)


@contextmanager
def collected_notes(*, also_urgent: bool = False) -> Iterator[list[str]]:
    """Collect the notes that can wait. A worker, whose stderr nobody reads, also collects the urgent ones."""
    notes: list[str] = []
    outer = _listener.get()

    def listen(message: str, at_once: bool) -> None:
        if at_once and not also_urgent:
            outer(message, at_once)
        elif message not in notes:
            notes.append(message)

    token = _listener.set(listen)
    try:
        yield notes
    finally:
        _listener.reset(token)
