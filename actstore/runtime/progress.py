"""Progress on stderr, with the time left."""

import io
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm

from actstore.errors import spelled

Advance = Callable[[int], object]

# A job sets this to publish its status: in place of each bar, it gets the label and tqdm's counts.
listener: ContextVar[Callable[[str, dict[str, Any]], object] | None] = ContextVar("listener", default=None)
_kept: ContextVar[list[str] | None] = ContextVar("kept", default=None)
_bars: dict[int, tqdm] = {}  # those that are open


@contextmanager
def progress(label: str, total: int | None, unit: str, done: int = 0) -> Iterator[Advance]:
    """A bar that shows only once work has taken a second, and that writes seldom to a log."""
    watched, listen = sys.stderr.isatty() or "ipykernel" in sys.modules, listener.get()
    pace: dict[str, Any] = {"delay": 5, "mininterval": 10}
    if listen:
        pace = {"delay": math.inf, "file": io.StringIO()}
    elif watched:
        pace = {"delay": 1, "mininterval": 0.2, "leave": False}
    scaled = total is None or total > 9999
    with tqdm(desc=label, total=total, initial=done, unit=f" {unit}", unit_scale=scaled, smoothing=0.05, **pace) as bar:

        def advance(amount: int) -> None:
            bar.update(amount)
            if listen and amount:
                listen(label, bar.format_dict)

        if listen:
            listen(label, bar.format_dict)
        _bars[id(bar)] = bar
        try:
            yield advance
        finally:
            del _bars[id(bar)]


def note(message: str) -> None:
    """Say something on stderr without breaking a bar."""
    if (kept := _kept.get()) is not None:
        kept.append(message)
    elif any(bar.last_print_t >= bar.start_t + bar.delay for bar in list(_bars.values())):
        tqdm.write(spelled(message), file=sys.stderr)
    else:  # tqdm would draw a bar that is not due yet, and then leave its line unfinished
        sys.stderr.write(f"{spelled(message)}\n")


@contextmanager
def kept_notes() -> Iterator[list[str]]:
    """Collect notes instead of saying them, for a worker, whose stderr nobody reads."""
    token = _kept.set(notes := list[str]())
    try:
        yield notes
    finally:
        _kept.reset(token)
