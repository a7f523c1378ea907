"""Progress on stderr, with the time left."""

import io
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm

from actstore.notes import open_bars

Advance = Callable[[int], object]

# A job sets this to publish its status: in place of each bar, it gets the label and tqdm's counts.
listener: ContextVar[Callable[[str, dict[str, Any]], object] | None] = ContextVar("listener", default=None)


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
        open_bars[id(bar)] = bar
        try:
            yield advance
        finally:
            del open_bars[id(bar)]
