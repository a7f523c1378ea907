"""Files that appear whole or not at all. Each is written as a hidden draft, and then given its name."""

import functools
import hashlib
import os
import re
import secrets
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from actstore.errors import StorageError, UsageError
from actstore.rehearsal import before_work

DRAFT = ".draft-"
_STORE_RECORD = "actstore.json"
_OF_A_STORE = (_STORE_RECORD, "vocabulary.parquet", "catalog", "data", "receipts", "vectors", "cache")
_NAME = re.compile(r"\.draft-(?P<host>[0-9a-f]{12})-(?P<process>\d+)-[0-9a-f]{8}(\.\w*)?")


@functools.cache
def _host() -> str:
    """Containers on one machine can share its name, but then not its processes' numbers."""
    namespace = Path("/proc/self/ns/pid")
    identity = f"{socket.gethostname()}/{namespace.readlink() if namespace.exists() else ''}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]


def draft_name() -> str:
    return f"{DRAFT}{_host()}-{os.getpid()}-{secrets.token_hex(4)}"


def has_ended(name: str) -> bool:
    """Whether the process that wrote a draft ran on this machine, and was killed before it could remove it."""
    match = _NAME.fullmatch(name)
    return match is not None and match["host"] == _host() and not psutil.pid_exists(int(match["process"]))


def local_path(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for a name such as ~notes.csv)


def check_output(path: str | Path, new_stores: Collection[Path] = ()) -> None:
    """Refuse a path that cannot take a result, or that is one of a store's own files.

    Args:
        new_stores: Folders that are about to become stores, with their links resolved.
    """
    if "://" in str(path):
        raise UsageError(
            f"Cannot write {path}: results and figures go to local files. Name a local file, then copy it."
        )
    target = Path(os.path.realpath(local_path(path)))
    for inner in (target, *target.parents):
        is_in_store = inner.parent in new_stores or os.path.isfile(inner.parent / _STORE_RECORD)  # noqa: PTH113 (Path raises)
        if is_in_store and inner.name.lower() in _OF_A_STORE:
            raise UsageError(f"{path} is among the files of the store at {inner.parent}. Name another file.")
    folder = next(parent for parent in target.parents if os.path.exists(parent))  # noqa: PTH110
    if os.path.isdir(target):  # noqa: PTH112
        raise StorageError(f"Cannot write {path}: it is a folder. Name another file.")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise StorageError(f"Cannot write {path}: {folder} is no folder that you may write in. Name another file.")


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """A draft that replaces `path` once it is complete, so that a failure loses nothing.

    Each writer has a draft of its own. If two write one path at once, the file is all of one's or all of the other's.
    """
    check_output(path)
    before_work()
    target = local_path(path)
    if _NAME.fullmatch(target.name):  # the caller is already writing a draft
        yield target
        return
    draft = target.with_name(f"{draft_name()}{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        for other in target.parent.glob(f"{DRAFT}*"):
            with suppress(OSError):
                if has_ended(other.name):
                    other.unlink()
        try:
            yield draft
            require_whole(draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. Name another file.") from None


def require_whole(draft: Path) -> None:
    """NumPy's `tofile`, which other libraries use too, may not report a full disk. One more byte then fails to fit.

    A network's file system may report it only when the file is synced.
    """
    with draft.open("ab", buffering=0) as file:
        size = file.tell()
        file.write(b"\0")
        file.truncate(size)
        os.fsync(file.fileno())
