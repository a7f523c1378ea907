"""Stores of made-up arrays, and ways to watch and to damage a store."""

import itertools
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import actstore as ax
from actstore.errors import StorageError
from actstore.storage.opening import Bucket, Folder, open_storage

HOOK = "blocks.0.hook_resid_post"


def random_rows(count, width=6, dtype="float32", seed=0):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(dtype)


def put(store, values, name="made", hook=HOOK, **options):
    """Import an array, and give its dataset."""
    ax.import_activations(store, values, name=name, hook=hook, model="made-up", **options)
    return ax.open_store(store)[name]


def files(store):
    """Every file of a store in a folder, by key."""
    paths = (path for path in Path(store).rglob("*") if path.is_file())
    return {str(path.relative_to(store)): path.read_bytes() for path in paths}


def find(store, pattern):
    """The one key of a store that ends in a glob."""
    (key,) = (key for key in open_storage(store).keys("") if Path(key).match(pattern))
    return key


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]


# What a shard becomes, given its own bytes and those of another.
DAMAGES = {
    "deleted": lambda own, other: None,
    "empty": lambda own, other: b"",
    "truncated": lambda own, other: own[:-1],
    "a stub": lambda own, other: own[:7],
    "flipped": lambda own, other: flipped(own, 41),
    "flipped in the index": lambda own, other: flipped(own, len(own) - 9),
    "swapped": lambda own, other: other,
}


def damage(store, key, how, other=None):
    storage = open_storage(store)
    content = DAMAGES[how](storage.read(key), other and storage.read(other))
    storage.delete(key) if content is None else storage.write(key, content)


@contextmanager
def before_each_write(watch):
    """Call `watch` with the key of every write and deletion, before it happens."""

    def watched(kind, name):
        original = getattr(kind, name)

        def method(self, key, *rest):
            watch(key)
            return original(self, key, *rest)

        return method

    with ExitStack() as patches:  # `patch.multiple` would take `create` for an option of its own
        for kind, name in itertools.product((Folder, Bucket), ("write", "create", "delete")):
            patches.enter_context(mock.patch.object(kind, name, watched(kind, name)))
        yield


def stopped_at_each_write(command):
    """Run a command again and again, stopping it one write later each time. Yields after each stop."""
    for allowed in itertools.count():
        writes = itertools.count()

        def stop(key, writes=writes, allowed=allowed):
            if next(writes) >= allowed:
                raise StorageError("stopped")

        try:
            with before_each_write(stop):
                command()
            return
        except StorageError:
            yield allowed


@contextmanager
def counting_reads():
    """The key and the size of everything that is read from a folder."""
    reads, read, read_ranges = [], Folder.read, Folder.read_ranges

    def whole(self, key):
        reads.append((key, len((content := read(self, key)) or b"")))
        return content

    def ranges(self, key, wanted):
        reads.extend((key, size) for _, size in wanted)
        return read_ranges(self, key, wanted)

    with mock.patch.multiple(Folder, read=whole, read_ranges=ranges):
        yield reads
