"""SIGTERM, which Slurm, Kubernetes and `job stop` send, ends a program as Ctrl-C does: every `finally` block runs."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_CLEANUP_SECONDS = 5  # `timeout` sends SIGTERM twice, and the second must not interrupt the cleaning up


@contextmanager
def sigterm_interrupts() -> Iterator[list[float]]:
    """Have SIGTERM raise KeyboardInterrupt.

    Gives a list of the times at which it did. Libraries replace the exception, so its type could not tell.
    """
    received: list[float] = []

    def interrupt(number: int, frame: object) -> None:
        if not received or time.monotonic() - received[-1] > _CLEANUP_SECONDS:
            received.append(time.monotonic())
            raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


@contextmanager
def sigterm_handler_kept() -> Iterator[None]:
    """Around `ray.init`, which replaces the program's handler of SIGTERM with one that exits without a word."""
    handler, exited = signal.getsignal(signal.SIGTERM), False
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        yield
    except SystemExit as ending:
        exited = ending.code == signal.SIGTERM
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)
        if exited:
            signal.raise_signal(signal.SIGTERM)
