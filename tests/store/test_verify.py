import json
import re
import shutil

import numpy as np
import pytest

import actstore as ax
from actstore.errors import DamagedError, NotFoundError, UsageError
from actstore.storage.opening import open_storage
from tests.store.made_up import DAMAGES, HOOK, before_each_write, damage, files, find, flipped, put, random_rows


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny, stories):
    """Makes a store with a dataset of rows and one of statistics. Its inputs were never in a file."""
    folder = tmp_path_factory.mktemp("original")
    for keep in ("all", "stats"):
        ax.extract_activations(folder, stories, name=keep, model=tiny, hooks="resid_post", keep=keep, shard_rows=256)
    ax.open_store(folder).vectors["v"] = ax.Vector({HOOK: np.ones(32)}, ax.open_store(folder).model)
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "acts")


def test_a_whole_store_has_an_empty_table_with_its_columns(original):
    result = ax.verify(original)
    assert (list(result.table.columns), result.to_json(), result.failed) == (
        ["dataset", "part", "problem"],
        "[]",
        False,
    )


@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_shard_is_listed_and_only_its_part_is_computed_again(original, copy, how):
    key = find(copy, f"{HOOK}/c/1/0")
    damage(copy, key, how, find(copy, f"{HOOK}/c/0/0"))
    result = ax.verify(copy)
    (line,) = json.loads(result.to_json())
    assert (line["dataset"], line["part"], key in line["problem"], result.failed) == ("all", 1, True, True)
    written = []
    with before_each_write(written.append):
        assert not ax.verify(copy, repair=True).failed
    assert sum(".zarr/" in key for key in written) == 2
    assert files(copy) == files(original)


@pytest.mark.parametrize("how", ["deleted", "a stub"])
@pytest.mark.parametrize(
    "pattern",
    [
        "vocabulary.parquet",
        "rows/00000001.parquet",
        "receipts/all/*/*/00000002.json",
        f"{HOOK}/zarr.json",
        "*.zarr/zarr.json",
        f"*.stats/{HOOK}.parquet",
    ],
)
def test_whatever_follows_from_the_tokens_is_repaired(original, copy, pattern, how):
    damage(copy, key := find(copy, pattern), how)
    (problem,) = ax.verify(copy).table.problem
    assert key in problem
    assert not ax.verify(copy, repair=True).failed
    assert files(copy) == files(original)


@pytest.mark.parametrize("keep", ["all", "stats"])
@pytest.mark.parametrize("pattern", ["catalog/{}/dataset.json", "catalog/{}/*/*.json", "catalog/{}/*/*.complete"])
def test_a_lost_record_is_reported_and_the_first_command_restores_it_without_computing(
    original, copy, stories, keep, pattern
):
    damage(copy, find(copy, pattern.format(keep)), "deleted")
    assert set(ax.verify(copy).table.dataset) == {keep}
    result = ax.extract_activations(copy, stories, name=keep, hooks="resid_post", keep=keep, shard_rows=256)
    assert result.table.tokens_per_second[0] == 0
    assert files(copy) == files(original)


@pytest.mark.parametrize("how", ["deleted", "truncated", "flipped", "swapped"])
def test_lost_tokens_need_the_inputs(original, copy, stories, how):
    key = find(copy, "all/*/sequences/00000001.parquet")
    damage(copy, key, how, find(copy, "all/*/sequences/00000000.parquet"))
    with pytest.raises(DamagedError, match=re.escape(key)):
        len(ax.open_store(copy)["all"].rows)
    (problem,) = ax.verify(copy, repair=True).table.problem
    assert "Run the command that made the dataset again" in problem
    ax.extract_activations(copy, stories, name="all", hooks="resid_post")
    assert files(copy) == files(original)


def test_a_damaged_vector_is_listed(copy):
    path = copy / "vectors/v.parquet"
    path.write_bytes(flipped(path.read_bytes(), 41))
    (problem,) = ax.verify(copy, repair=True).table.problem
    assert "vectors/v.parquet is damaged" in problem


def test_a_repair_takes_the_same_weights_from_anywhere_and_no_others(original, copy, tiny, other_tiny, tmp_path):
    damage(copy, find(copy, f"{HOOK}/c/1/0"), "deleted")
    before = files(copy)
    with pytest.raises(UsageError, match="holds activations of"):
        ax.verify(copy, repair=True, model=other_tiny)
    assert files(copy) == before
    assert not ax.verify(copy, repair=True, model=shutil.copytree(tiny, tmp_path / "moved")).failed
    assert files(copy) == files(original)


def test_a_shard_in_a_bucket_is_repaired(bucket, original, stories, tiny):
    ax.extract_activations(bucket, stories, name="all", model=tiny, hooks="resid_post", shard_rows=256)
    damage(bucket, key := find(bucket, f"{HOOK}/c/2/0"), "deleted")
    assert list(ax.verify(bucket).table.part) == [2]
    assert not ax.verify(bucket, repair=True).failed
    assert open_storage(bucket).read(key) == files(original)[key]


def test_a_repair_that_cannot_mend_an_import_changes_nothing_and_the_import_mends_it(place):
    values, storage = random_rows(100), open_storage(place)
    put(place, values, shard_rows=32)
    damage(place, find(place, "c/1/0"), "flipped")
    before = {key: storage.read(key) for key in storage.keys("")}
    (problem,) = ax.verify(place, repair=True).table.problem
    assert "Run the import that made it again" in problem
    assert {key: storage.read(key) for key in storage.keys("")} == before
    np.testing.assert_array_equal(ax.open_store(place)["made[sequence >= 64]"].to_numpy(), values[64:])
    np.testing.assert_array_equal(put(place, values).to_numpy(), values)


@pytest.mark.parametrize(
    ("pattern", "how"),
    [(None, None), ("a/dataset.json", "a stub"), ("a/dataset.json", "deleted"), ("catalog/a/*/*.json", "empty")],
)
def test_remove_takes_all_of_a_dataset_in_any_state_and_nothing_else(place, pattern, how):
    storage = open_storage(place)
    put(place, random_rows(5), name="a.b")
    before = storage.keys("")
    put(place, random_rows(5), name="a")
    storage.write("cache/a/x.npz", b"")
    if pattern:
        damage(place, find(place, pattern), how)
        assert list(ax.verify(place).table.dataset) == ["a"]
    assert list(ax.remove(place, "a").table.dataset) == ["a"]
    assert storage.keys("") == before
    for name in ("a", "", ".", "a.b/.."):
        with pytest.raises(NotFoundError, match=r"it has a\.b"):
            ax.remove(place, name)


@pytest.mark.parametrize("option", ["model", "device"])
def test_the_options_of_a_repair_are_refused_without_one(original, option):
    with pytest.raises(UsageError, match=f"`{option}` is only used by `repair=True`"):
        ax.verify(original, **{option: "cpu"})
