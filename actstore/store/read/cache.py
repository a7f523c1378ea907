"""Statistics kept from earlier scans. The folder is outside the format, and safe to delete."""

import contextlib
import dataclasses
import io
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from actstore.errors import StorageError
from actstore.hooks import head_of, stored_hook
from actstore.records import fingerprint
from actstore.stats import Statistic
from actstore.store.read.stream import Stream

VERSION = 3  # raise it when the meaning of a statistic or of a step changes

S = TypeVar("S", bound=Statistic)


def _key(stream: Stream, hook: str, facts: Sequence[object]) -> str | None:
    """A name made of all that the statistic depends on. The fingerprints cover the model, texts and settings."""
    steps = [(type(step).__name__, step.facts()) for step in stream.steps]
    if any(own is None for _, own in steps):
        return None
    sources = [dataset.source(stored_hook(hook)) for dataset in stream.union.datasets]
    arrays = [(extraction.dataset, extraction.fingerprint, name) for extraction, name in sources]
    return f"cache/{stream.union.first.record.folder}/{fingerprint(VERSION, arrays, head_of(hook), steps, *facts)}.npz"


def load_statistic(stream: Stream, hook: str, facts: Sequence[object], kind: type[S]) -> S | None:
    """`facts` name the statistic, and give all else that it depends on."""
    key = _key(stream, hook, facts)
    content = key and stream.union.storage.read(key)
    if not content:
        return None
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as file:
            fields = {name: array if array.ndim else array.item() for name, array in file.items()}
        return kind(**fields) if fields.pop("_key") == key else None
    except Exception:  # a damaged zip file fails in a dozen ways; the scan takes it again
        return None


def save_statistic(stream: Stream, hook: str, facts: Sequence[object], statistic: Statistic, read_bytes: int) -> None:
    """It is kept only if it is no larger than the values that were read for it."""
    key = _key(stream, hook, facts)
    fields = {field.name: getattr(statistic, field.name) for field in dataclasses.fields(statistic)}
    if key is None or sum(np.asarray(value).nbytes for value in fields.values()) > read_bytes:
        return
    content = io.BytesIO()
    np.savez(content, _key=key, **fields)
    with contextlib.suppress(StorageError):  # a read-only store is analysed all the same
        stream.union.storage.write(key, content.getvalue())
