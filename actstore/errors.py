"""What a user can get wrong, or run into. Every message gives the values and the next step.

Errors and notes name options by their flags. `spelled` turns those into keywords for a caller in Python.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The options that take no value. Any other flag in a message is read as one that does, so a flag of another program
# belongs in backquotes. Asking the commands instead would import all of them.
SWITCHES = frozenset(
    """
    center_rows chat controls cosine dry_run keep_first loss lowest no_bos no_browser overwrite relative repair strip
    subtract_mean tokens wait
    """.split()  # noqa: SIM905
)
# Python does these with a call.
CALLS = {"o": ".save()", "json": ".to_json()", "plot": "actstore.plot()"}
# A plain word after a flag is its value only if it is one of these.
_CHOICES = {
    "address": "auto",
    "at": "all first last prompt",
    "device": "auto cpu cuda",
    "dtype": "auto",
    "format": "csv json labelled lines parquet text",
    "keep": "all last mean stats",
    "method": "mean pca whitened",
    "mode": "ablate add",
    "pool": "last mean",
    "precision": "auto exact fast half",
}

_QUOTED = r"""'(?:\\.|[^'\\])*(?:'|$)|"(?:\\.|[^"\\])*(?:"|$)"""  # a long one may have been cut before its end
_WORD = r"[\w*](?:[^\s`'\"()]*[\w*/])?"
_PIECE = re.compile(
    rf"`[^`]*`|(?<!\w)(?:{_QUOTED})"
    rf"|(?<![^\s(])(?:--(?P<long>[a-z][a-z-]*[a-z])|-(?P<short>[a-z]))(?![\w=/-]|\.\w)"
    rf"(?: (?P<value>{_QUOTED}|-?\d(?:\S*\w)?|{_WORD}))?",
    re.DOTALL,
)
_flags_are_kept = ContextVar("flags_are_kept", default=False)


class ActstoreError(Exception):
    """A problem that the user can act on. The command line prints it without a traceback."""

    _keeps_flags = False

    def __str__(self) -> str:
        return message_of(self) if self._keeps_flags else spelled(message_of(self))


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
    """An error's message as it was written, with flags. For quoting one error in another."""
    return Exception.__str__(error) if isinstance(error, ActstoreError) else str(error)


@contextmanager
def keeping_flags() -> Iterator[None]:
    """For the command line and job files: notes made within this, and errors raised from it, name options by flags."""
    token = _flags_are_kept.set(True)
    try:
        yield
    except ActstoreError as error:
        error._keeps_flags = True
        raise
    finally:
        _flags_are_kept.reset(token)


def spelled(message: str) -> str:
    """A message as its reader would write the options: as it is for a command, and with keywords for Python.

    Text in quotes is the user's and text in backquotes is a shell command, so neither changes.
    """
    return message if _flags_are_kept.get() else _PIECE.sub(_as_keyword, message)


def _as_keyword(match: re.Match[str]) -> str:
    name, word = (match["long"] or match["short"] or "").replace("-", "_"), match["value"] or ""
    rest = f" {word}" if word else ""
    if name in CALLS:
        return CALLS[name] + ("" if word == "FILE" else rest)
    if name in SWITCHES:  # when the sentence is about the option's value, True would be beside the point
        return f"{name}={'' if word in ('is', 'must', 'should', 'was') else 'True'}{rest}"
    if not match["long"] and name != "k":
        return match[0]
    if re.fullmatch(r"""['"].*|-?\d+(\.\d+)?(e[-+]?\d+)?|[A-Z]+""", word, re.DOTALL):
        return f"{name}={word}"
    if word in _CHOICES.get(name, "").split() or re.search(r"[\d_./:*]", word):
        return f"{name}={word!r}"
    return f"{name}={rest}"


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut short when there are many."""
    shown = [str(name) for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more or "none"


def suggestion(name: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' if a known name is close to `name`, else nothing."""
    close = difflib.get_close_matches(name[:200], list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]!r}?" if close else ""
