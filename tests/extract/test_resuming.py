"""Runs that fail, are killed, or meet another run."""

import itertools
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import actstore as ax
from actstore.errors import IncompleteError, NotFoundError, StorageError, UsageError
from actstore.storage.opening import open_storage
from tests.store.made_up import HOOK, before_each_write, files, put, random_rows

TEXTS = ["an elf", "a much longer text, over a shard", "b"]  # 42 rows


def failing_from(first):
    """The write of that number fails, and so does every later one, as after a crash."""
    numbers = itertools.count()

    def watch(key):
        if next(numbers) >= first:
            raise StorageError("injected")

    return before_each_write(watch)


def writes_of(run):
    written = []
    with before_each_write(written.append):
        run()
    return written


def objects(store):
    storage = open_storage(store)
    return {key: storage.read(key) for key in storage.keys("")}


def is_readable(store, hooks):
    try:
        ax.open_store(store)["made"].select(hooks=list(hooks)).as_analysed()
    except (IncompleteError, UsageError):
        return False
    return True


@pytest.fixture
def runs(tiny):
    def extract(**options):
        return lambda store: ax.extract_activations(store, TEXTS, name="made", model=tiny, **options)

    return {
        "all": extract(hooks="resid_post", shard_rows=16),
        "more hooks": extract(hooks="resid_post,mlp_out", shard_rows=16),
        "mean": extract(hooks=HOOK, keep="mean", shard_rows=2),
        "stats": extract(hooks="resid_post", keep="stats", shard_rows=32),
        "import": lambda store: put(store, random_rows(42), lengths=[7, 33, 2], shard_rows=16),
    }


@pytest.mark.parametrize("kind", ["all", "more hooks", "mean", "stats", "import"])
def test_a_failure_at_any_write_and_a_rerun_give_the_unbroken_store(tmp_path, runs, kind):
    (tmp_path / "start").mkdir()
    if kind == "more hooks":
        runs["all"](tmp_path / "start")
    run, unbroken = runs[kind], shutil.copytree(tmp_path / "start", tmp_path / "unbroken")
    writes, expected = writes_of(lambda: run(unbroken)), files(unbroken)
    assert len(writes) > 10
    for first in range(len(writes)):
        store = shutil.copytree(tmp_path / "start", tmp_path / str(first))
        with failing_from(first), pytest.raises(StorageError, match="injected"):
            run(store)
        left = files(store)
        assert not is_readable(store, ax.open_store(unbroken)["made"].hooks) or left.items() >= expected.items()
        again = writes_of(lambda store=store: run(store))
        assert files(store) == expected
        assert not [key for key in again if key.startswith("receipts/") and key in left]


def test_a_run_that_failed_in_a_bucket_resumes(bucket, tmp_path, runs):
    writes = writes_of(lambda: runs["all"](tmp_path))
    for first in (3, len(writes) - 3):
        with failing_from(first), pytest.raises(StorageError, match="injected"):
            runs["all"](f"{bucket}/{first}")
        runs["all"](f"{bucket}/{first}")
        assert objects(f"{bucket}/{first}") == files(tmp_path)


@pytest.mark.parametrize("kind", ["all", "stats"])
def test_a_removal_cut_short_leaves_nothing_to_trust_and_can_be_finished_or_undone(tmp_path, runs, kind):
    runs[kind](tmp_path / "whole")
    spare = shutil.copytree(tmp_path / "whole", tmp_path / "spare")
    for first in range(1, len(writes_of(lambda: ax.remove(spare, "made")))):
        store = shutil.copytree(tmp_path / "whole", tmp_path / f"removed{first}")
        with failing_from(first), pytest.raises(StorageError, match="injected"):
            ax.remove(store, "made")
        if first == 1:  # it has only said that it will remove the dataset, which is still whole
            assert files(store) == files(tmp_path / "whole") | {"removals/made": b"removing\n"}
        else:
            with pytest.raises((IncompleteError, NotFoundError)):
                ax.open_store(store)["made"].as_analysed()
            runs[kind](remade := shutil.copytree(store, tmp_path / f"remade{first}"))
            assert files(remade) == files(tmp_path / "whole")
        ax.remove(store, "made")
        assert sorted(files(store)) == ["actstore.json", "vocabulary.parquet"]


def test_an_unfinished_dataset_says_how_far_it_got_and_verify_finishes_it(tmp_path, runs):
    writes = writes_of(lambda: runs["all"](tmp_path / "unbroken"))
    receipts = [number for number, key in enumerate(writes) if key.startswith("receipts/")]
    with failing_from(receipts[2]), pytest.raises(StorageError):
        runs["all"](tmp_path / "acts")
    store = ax.open_store(tmp_path / "acts")
    assert "incomplete, 2 of 3 parts" in repr(store)
    assert not store.info().table.complete[0]
    made = store["made[sequence = 0]"].select(hooks=HOOK)
    for read in (made.to_numpy, made.to_dask, lambda: made.rows, lambda: made.batches(2)):
        with pytest.raises(IncompleteError, match="2 of 3 parts"):
            read()
    assert ax.verify(store.location).failed
    assert not ax.verify(store.location, repair=True).failed
    assert files(store.location) == files(tmp_path / "unbroken")


SIGNALLED = """
import os, pathlib, signal, sys, time
from actstore.cli.main import main
from tests.store.made_up import before_each_write

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
number = int(sys.argv.pop(1))

def stop_in_the_third_part(key):
    if key.endswith("rows/00000002.parquet"):
        while len(list(pathlib.Path(sys.argv[2]).glob("receipts/*/*/*/0000000[01].json"))) < 2:
            time.sleep(0.01)
        os.kill(os.getpid(), number)

with before_each_write(stop_in_the_third_part):
    main()
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_process_that_is_stopped_while_it_writes_resumes(tmp_path, store, tiny, stories, number):
    stories.to_csv(tmp_path / "in.csv", index=False)
    options = {"name": "stories", "model": tiny, "dtype": "float32", "shard_rows": 32}
    ax.extract_activations(tmp_path / "unbroken", stories, **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [
        sys.executable,
        "-c",
        SIGNALLED,
        str(number.value),
        "extract",
        tmp_path / "s",
        tmp_path / "in.csv",
        *flags,
    ]
    stopped = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if number == signal.SIGKILL:
        assert stopped.returncode == -signal.SIGKILL
    else:
        assert (stopped.returncode, "Traceback" in stopped.stderr, "resume" in stopped.stderr) == (130, False, True)
    (line,) = ax.open_store(tmp_path / "s").info().records()
    assert 2 <= line["parts_done"] < line["parts"]
    again = writes_of(lambda: ax.extract_activations(tmp_path / "s", stories, **options))
    assert sum(".zarr/" in key and "zarr.json" not in key for key in again) == 3 * (line["parts"] - line["parts_done"])
    assert files(tmp_path / "s") == files(tmp_path / "unbroken")


def at_once(*runs):
    """Each run's error, or None. None of them writes until all have looked at the store."""
    barrier = threading.Barrier(len(runs), timeout=120)
    with before_each_write(lambda key: key == "actstore.json" and barrier.wait()), ThreadPoolExecutor() as pool:
        return [future.exception() for future in [pool.submit(run) for run in runs]]


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.s3)])
def shared(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path / "shared"


@pytest.mark.parametrize("kind", ["all", "stats"])
def test_the_same_run_twice_at_once_gives_the_store_of_one(shared, tmp_path, runs, kind):
    assert at_once(*[lambda: runs[kind](shared)] * 2) == [None, None]
    runs[kind](tmp_path / "alone")
    assert objects(shared) == files(tmp_path / "alone")


def test_two_datasets_are_written_at_once(shared, tmp_path, tiny):
    def run(store, name):
        return lambda: ax.extract_activations(store, [name * 40], name=name, model=tiny, shard_rows=16)

    assert at_once(run(shared, "a"), run(shared, "b")) == [None, None]
    run(tmp_path / "in turn", "a")(), run(tmp_path / "in turn", "b")()
    assert objects(shared) == files(tmp_path / "in turn")


def test_two_sets_of_hooks_are_written_at_once(shared, runs):
    assert at_once(lambda: runs["all"](shared), lambda: runs["more hooks"](shared)) == [None, None]
    assert len(ax.open_store(shared)["made"].hooks) == 4
    assert not ax.verify(shared).failed


def test_of_two_inputs_for_one_name_one_wins_whole_and_the_other_is_refused(shared, tmp_path, tiny):
    def run(store, text):
        return lambda: ax.extract_activations(store, [text], name="made", model=tiny)

    errors = at_once(run(shared, TEXTS[0]), run(shared, TEXTS[1]))
    winner = errors.index(None)
    assert "the texts differ" in str(errors[1 - winner])
    run(tmp_path / "alone", TEXTS[winner])()
    assert objects(shared) == files(tmp_path / "alone")


def test_of_two_arrays_for_one_hook_the_one_that_is_read_was_not_refused(shared):
    arrays = [random_rows(40, seed=seed) for seed in (0, 1)]
    errors = at_once(*(lambda array=array: put(shared, array) for array in arrays))
    assert sorted(map(bool, errors)) == [False, True]
    np.testing.assert_array_equal(ax.open_store(shared)["made"].to_numpy(), arrays[errors.index(None)])
    assert not ax.verify(shared).failed


def test_a_dataset_removed_while_it_is_written_is_not_marked_complete(tmp_path, runs):
    def watch(key):
        if key.startswith("receipts/") and key.endswith("2.json"):
            ax.remove(tmp_path, "made")

    with before_each_write(watch), pytest.raises(IncompleteError, match="removed while it was being written"):
        runs["all"](tmp_path)
    assert not list(ax.open_store(tmp_path))
