"""What a user can get wrong, or run into. Every message gives the values and the next step.

A message names an option with `flag`, which puts the option into it as data. It becomes words only when the reader is
known: `--keep all` on a terminal, `keep='all'` in Python, and plain words on a page.
"""

import difflib
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Audience = Literal["terminal", "python", "page"]

_CALLS = {"output": ".save()", "json": ".to_json()", "plot": "actstore.plot()"}  # how Python does these
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # Unicode keeps these two for a program's own use, so no text holds them
_OPTION = re.compile(f'{_OPEN}(\\["\\w+", [^{_OPEN}{_CLOSE}]*\\]){_CLOSE}')
_audience: ContextVar[Audience] = ContextVar("audience", default="python")


class ActstoreError(Exception):
    """A problem that the user can act on. The command line prints it without a traceback."""

    def __init__(self, message: str = "") -> None:
        super().__init__(worded(message))
        self._message = message

    def __str__(self) -> str:
        return str(self.args[0])


class UsageError(ActstoreError, ValueError):
    """An option, an input or a name is wrong."""


class NotFoundError(UsageError, KeyError):
    """A store has no dataset or vector of that name."""


class TooLargeError(UsageError):
    """A value does not fit the type in which it was to be stored."""


class IncompleteError(ActstoreError):
    """An extraction has not finished, so its values cannot be read yet."""


class DamagedError(ActstoreError):
    """A file of the store is missing, corrupt or in the wrong place."""


class StorageError(ActstoreError):
    """The disk or the bucket refused a read or a write."""


class ClusterError(ActstoreError):
    """Ray cannot be reached, or cannot run the work."""


def message_of(error: BaseException) -> str:
    """An error's message with its options still as data, for quoting it in another message."""
    return error._message if isinstance(error, ActstoreError) else str(error)


def first_line(error: BaseException) -> str:
    """Return the start of a library's error, without its full stop, for quoting it in a message."""
    return str(error).partition("\n")[0].rstrip(".")


def flag(name: str, value: object = None) -> str:
    """An option for a message. Its value is True for a switch, and may be a placeholder in capitals, such as 'FILE'."""
    return f"{_OPEN}{json.dumps([name, value], default=str)}{_CLOSE}"


@contextmanager
def speaking_to(audience: Audience) -> Iterator[None]:
    """Word the notes that are made within this, and the errors that are raised from it, for this audience.

    A command that a page runs still speaks to the page.
    """
    token = _audience.set("page" if _audience.get() == "page" else audience)
    try:
        yield
    except ActstoreError as error:  # it may have been raised on another thread, or on a worker
        error.args = (worded(error._message),)
        raise
    finally:
        _audience.reset(token)


def worded(message: str) -> str:
    """A message with its options as the present audience writes them. Nothing else in it changes."""
    word = {"terminal": _as_flag, "python": _as_keyword, "page": _as_words}[_audience.get()]
    return _OPTION.sub(lambda match: word(*json.loads(match[1])), message)


def _as_flag(name: str, value: object) -> str:
    option = f"-{name[0]}" if name in ("k", "output") else f"--{name.replace('_', '-')}"
    if value is None or value is True:
        return option
    text = f"{value:g}" if isinstance(value, float) else str(value)
    suits_double_quotes = "'" in text and not set(text) & set('"$`\\!')
    return f'{option} "{text}"' if suits_double_quotes else f"{option} {shlex.quote(text)}"


def _as_keyword(name: str, value: object) -> str:
    if name in _CALLS:
        return f"`{_CALLS[name]}`"
    if value is None:
        return f"`{name}`"
    is_placeholder = isinstance(value, str) and re.fullmatch("[A-Z]+", value)
    return f"`{name}={value if is_placeholder else repr(value)}`"


def _as_words(name: str, value: object) -> str:
    words = name.replace("_", " ")
    return f"“{words}”" if value is None or value is True else f"“{words}: {value}”"


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut short when there are many."""
    shown = [str(name) for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more or "none"


def suggestion(name: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' if a known name is close to `name`, else nothing."""
    close = difflib.get_close_matches(name[:200], list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]!r}?" if close else ""
