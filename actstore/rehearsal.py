"""A rehearsal runs a command's checks, and stops it where its work would begin. A job's dry run is made of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class WorkBegins(BaseException):
    """Ends a rehearsal. It is no `Exception`, so that no code takes it for a failure and goes on."""


@dataclass(frozen=True)
class Rehearsal:
    may_read_activations: bool = False


current_rehearsal: ContextVar[Rehearsal | None] = ContextVar("current_rehearsal", default=None)


@contextmanager
def rehearsing(rehearsal: Rehearsal) -> Iterator[None]:
    token = current_rehearsal.set(rehearsal)
    try:
        yield
    finally:
        current_rehearsal.reset(token)


def before_work() -> None:
    """Call it before a model is loaded or a file is written."""
    if current_rehearsal.get() is not None:
        raise WorkBegins
