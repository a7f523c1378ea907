import errno
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import actstore as ax
from actstore.errors import StorageError, UsageError
from actstore.storage.opening import open_storage
from tests.store.made_up import files, put, random_rows


def test_objects_are_listed_and_deleted_by_folder_and_not_by_prefix(place):
    storage = open_storage(place)
    assert (storage.is_empty(), storage.read("a/x")) == (True, None)
    for key in ("a/x", "a/y/z", "a.b/x", "a0/x", "ab/x"):
        storage.write(key, key.encode())
    assert storage.keys("a/") == ["x", "y/z"]
    storage.delete("a/")
    storage.delete("ab/x")
    assert storage.keys("") == ["a.b/x", "a0/x"]


def test_of_many_who_create_an_object_all_see_the_same_one(place):
    storage = open_storage(place)
    with ThreadPoolExecutor(8) as pool:
        seen = set(pool.map(lambda number: storage.create("first", b"%d" % number), range(8)))
    assert seen == {storage.read("first")}


@pytest.mark.parametrize("url", ["s3://b-1/p/q", "s3://b-1/p/q//", Path("s3://b-1/p/q")])
def test_a_url_may_end_in_slashes_or_have_been_a_path(url):
    assert open_storage(url).url("k") == "s3://b-1/p/q/k"


@pytest.mark.parametrize("location", ["", "https://example.org/acts", "s3://"])
def test_other_locations_are_refused(location):
    with pytest.raises(UsageError, match="Name a folder"):
        open_storage(location)


def test_a_missing_bucket_and_wrong_keys_are_short_messages(bucket, monkeypatch):
    with pytest.raises(StorageError, match=r"s3://absent/acts.*bucket's name"):
        ax.open_store("s3://absent/acts")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match="credentials") as refusal:
        ax.open_store(bucket)
    assert len(str(refusal.value)) < 500
    assert "\n" not in str(refusal.value)


FILL_THE_DISK = """
import subprocess, sys
import numpy as np
import actstore as ax
from actstore.storage.opening import Folder
from tests.store.made_up import put, random_rows

disk, values = sys.argv[1], random_rows(4096, 128)
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
for attempt in ("refused", "filled"):
    try:
        put(f"{disk}/acts", values, shard_rows=256)
    except ax.ActstoreError as error:
        print(error)
    Folder.free_bytes = lambda self: 1e12  # as if the room went after the check
print(ax.open_store(f"{disk}/acts").info().records()[0]["parts_done"])
subprocess.run(["mount", "-o", "remount,size=8m", disk], check=True)
print(np.array_equal(put(f"{disk}/acts", values).to_numpy(), values))
"""


def test_a_full_disk_gives_a_clear_message_and_a_run_that_resumes(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    probe = " ".join([*private, "mount -t tmpfs tmpfs ."])
    if subprocess.run(probe, shell=True, cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs to mount a small disk in a private namespace, as Linux's unshare can")
    command = [*private, sys.executable, "-c", FILL_THE_DISK, tmp_path]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    refused, filled, done, same = output.splitlines()
    assert "needs 2.1 MB" in refused
    assert "the disk is full. Free some space and run the same command again" in filled
    assert 0 < int(done) < 16
    assert same == "True"


def test_a_run_that_cannot_fit_is_refused_before_it_writes(tmp_path, monkeypatch):
    monkeypatch.setattr("actstore.storage.opening.Folder.free_bytes", lambda self: 2000)
    with pytest.raises(StorageError, match=r"needs 2\.4 kB, and .* has 2\.0 kB free"):
        put(tmp_path / "acts", random_rows(100))
    assert not (tmp_path / "acts").exists()


# A seccomp filter that answers flock, and fcntl's locks, as Lustre does when it is mounted without them.
WITHOUT_LOCKS = """
import ctypes, fcntl, struct, sys
from concurrent.futures import ThreadPoolExecutor

def load(offset): return 0x20, 0, 0, offset
def skip_if(value, steps, otherwise=0): return 0x15, steps, otherwise, value
FLOCK, FCNTL, ALLOW, ENOSYS = 73, 72, (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50026)
steps = [load(0), skip_if(FLOCK, 5), skip_if(FCNTL, 0, 3), load(24), skip_if(37, 2), skip_if(38, 1), ALLOW, ENOSYS]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
if prctl(38, 1, 0, 0, 0) or prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0):
    sys.exit(77)

import actstore as ax
from actstore.storage.opening import open_storage
from tests.store.made_up import put, random_rows

put(sys.argv[1], random_rows(100), shard_rows=32)
put(sys.argv[1], random_rows(5), name="removed"), ax.remove(sys.argv[1], "removed")
with ThreadPoolExecutor(8) as pool:
    created = set(pool.map(lambda n: open_storage(sys.argv[2]).create("a/b", b"%d" % n), range(8)))
print(len(created))
"""


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="filters x86-64 system calls")
def test_a_file_system_without_locks_holds_the_same_store(tmp_path):
    command = [sys.executable, "-c", WITHOUT_LOCKS, tmp_path / "lustre", tmp_path / "race"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("needs seccomp, to take the locks away")
    assert done.stdout == "1\n", done.stderr
    put(tmp_path / "disk", random_rows(100), shard_rows=32)
    assert files(tmp_path / "lustre") == files(tmp_path / "disk")


def test_a_file_system_without_hard_links_keeps_the_first_of_two_objects(tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    storage = open_storage(tmp_path)
    assert [storage.create("a/b", content) for content in (b"1", b"2")] == [b"1", b"1"]
    assert [file.name for file in (tmp_path / "a").iterdir()] == ["b"]


def test_only_drafts_that_nobody_is_writing_are_cleared(tmp_path):
    for name, age in {".draft-old": 3600, ".draft-new": 0, "object": 3600}.items():
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    open_storage(tmp_path).clear_drafts("")
    assert sorted(file.name for file in tmp_path.iterdir()) == [".draft-new", "object"]
