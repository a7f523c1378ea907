import itertools
import shutil

import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore.errors import StorageError, UsageError
from tests.formats.test_releases import KEPT
from tests.store.made_up import HOOK, before_each_write, damage, files, find, put, random_rows


def assert_same(copied, original, but=()):
    for hook in copied.hooks:
        np.testing.assert_array_equal(copied.select(hooks=hook).to_numpy(), original.select(hooks=hook).to_numpy())
    pd.testing.assert_frame_equal(*(one.rows.drop(columns=list(but), errors="ignore") for one in (copied, original)))


def test_a_whole_copy_is_the_same_store(store, tmp_path):
    ax.copy(store["stories"], tmp_path / "copy")
    assert files(tmp_path / "copy") == files(store.location)


def test_a_selection_keeps_its_tokens_and_columns_and_can_gain_hooks(store, place):
    place = place if str(place).startswith("s3") else place.with_name("other")
    tags = pd.DataFrame({"sequence": [1, 3], "position": [2, 1], "tag": ["p", "q"]})
    ax.annotate(store.location, "stories", tags, on="sequence,position")
    ax.annotate(store.location, "stories", pd.DataFrame({"document": [3], "stars": [5]}), on="document")
    sports = store["stories[genre = 'sports']"]
    result = ax.copy(sports, place, name="sports", layers=1)
    assert result.records() == [{"dataset": "sports", "sequences": 12, "rows": len(sports)}]
    copied = ax.open_store(place)["sports"]
    assert (copied.hooks, list(copied.rows.document.unique())) == (("blocks.1.hook_resid_post",), list(range(12)))
    assert_same(copied, sports, but=["sequence", "document"])
    ax.extract_activations(place, name="sports", hooks=HOOK)
    added = ax.open_store(place)["sports"].select(hooks=HOOK).to_numpy()
    np.testing.assert_allclose(added, sports.select(hooks=HOOK).to_numpy(), atol=1e-4)
    assert not ax.verify(place).failed


def test_a_union_becomes_one_dataset_that_names_its_sources(store, stories, tmp_path):
    ax.extract_activations(store.location, stories[["text"]][:3], name="more", dtype="float16", shard_rows=32)
    ax.copy(store["more+stories"], tmp_path / "copy")
    copied, union = ax.open_store(tmp_path / "copy")["more-stories"], store["more+stories"]
    assert list(copied.rows.source) == list(union.rows.dataset)
    assert_same(copied, union, but=["sequence", "document", "dataset", "source"])


def test_a_copy_that_was_stopped_resumes(store, tmp_path):
    def stop(key):
        if key.startswith("receipts") and not key.endswith("00000000.json"):
            raise StorageError("stopped")

    with before_each_write(stop), pytest.raises(StorageError):
        ax.copy(store["stories"], tmp_path / "copy")
    written = []
    with before_each_write(written.append):
        ax.copy(store["stories"], tmp_path / "copy")
    assert not [key for key in written if key.endswith("/c/0/0")]
    assert files(tmp_path / "copy") == files(store.location)


def test_imported_arrays_are_copied_and_other_values_do_not_replace_them(tmp_path):
    put(tmp_path / "a", random_rows(9), hook="hook_embed")
    made = put(tmp_path / "a", random_rows(9, seed=1))
    ax.copy(made.select(where="sequence < 4"), tmp_path / "b")
    assert_same(ax.open_store(tmp_path / "b")["made"], made.select(where="sequence < 4"))
    with pytest.raises(UsageError, match="has other values"):
        ax.copy(made.select(where="sequence > 4"), tmp_path / "b")


def test_a_dataset_of_the_first_release_is_copied(tmp_path):
    old = ax.open_store(shutil.copytree(KEPT / "acts", tmp_path / "old"))["stories"]
    ax.copy(old, tmp_path / "new")
    assert_same(ax.open_store(tmp_path / "new")["stories"], old)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ({"where": "position > 0"}, "whole sequences, and position differs"),
        ({"pool": "mean"}, "Leave out `pool`"),
        ({"sample": 5}, "Leave out `sample`"),
        ({"where": "genre = 'none'"}, "No row"),
    ],
)
def test_anything_but_whole_sequences_is_refused(store, tmp_path, view, message):
    with pytest.raises(UsageError, match=message):
        ax.copy(store["stories"].select(**view), tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_a_store_of_another_model_and_texts_prepared_otherwise_are_refused(store, tmp_path):
    put(tmp_path / "other", random_rows(3))
    with pytest.raises(UsageError, match="holds activations of made-up"):
        ax.copy(store["stories"], tmp_path / "other")
    ax.extract_activations(store.location, ["an elf"], name="bare", no_bos=True)
    with pytest.raises(UsageError, match=r"different settings \(no_bos"):
        ax.copy(store["stories+bare"], tmp_path / "copy")


def test_a_list_of_selections_is_refused(store, tmp_path):
    with pytest.raises(UsageError, match="takes one selection, and got 2"):
        ax.copy([store["stories"], store["stories[genre = 'sports']"]], tmp_path / "copy")


def test_a_copy_is_complete_only_with_all_its_hooks(tmp_path):
    for layer in range(3):
        made = put(tmp_path / "a", random_rows(4, seed=layer), hook=f"blocks.{layer}.hook_resid_post")
    marks = itertools.count()

    def stop(key):
        if key.endswith(".complete") and next(marks):
            raise StorageError("stopped")

    with before_each_write(stop), pytest.raises(StorageError):
        ax.copy(made, tmp_path / "b")
    assert (list(ax.open_store(tmp_path / "b").info("made").table.complete), ax.verify(tmp_path / "b").failed) == (
        [True, False, False],
        True,
    )
    ax.copy(made, tmp_path / "b")
    assert files(tmp_path / "b") == files(tmp_path / "a")


@pytest.mark.parametrize(
    "pattern", ["c/1/0", "receipts/*/*/*/*1.json", "rows/*1.parquet", "sequences/*1.parquet", f"{HOOK}/zarr.json"]
)
def test_the_same_command_mends_a_damaged_copy(tmp_path, pattern):
    some = put(tmp_path / "a", random_rows(9), shard_rows=2).select(where="sequence % 2 = 0")
    ax.copy(some, tmp_path / "b")
    whole = files(tmp_path / "b")
    damage(tmp_path / "b", find(tmp_path / "b", pattern), "a stub")
    assert ax.verify(tmp_path / "b").failed
    ax.copy(some, tmp_path / "b")
    assert files(tmp_path / "b") == whole


def test_one_head_is_refused_with_the_name_of_its_hook(tmp_path, tiny):
    ax.import_activations(tmp_path / "a", random_rows(3, 32), name="z", hook="blocks.0.attn.hook_z", model=tiny)
    with pytest.raises(UsageError, match=r"all their heads\. Use `hooks='blocks.0.attn.hook_z'`"):
        ax.copy(ax.open_store(tmp_path / "a")["z"], tmp_path / "b", hooks="blocks.0.attn.hook_z:1")
