import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import actstore as ax
from actstore import analyze
from actstore.errors import DamagedError, NotFoundError, UsageError
from tests.store.made_up import HOOK, before_each_write, files, find, put, random_rows

READ_ALONE = """
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
import actstore as ax
store = ax.open_store(sys.argv[1])
selection = store["texts[position > 0]"].select(layers=1)
print("".join(selection.rows.token), selection.to_numpy().shape, store.info().records()[0]["complete"])
print(sorted({"torch", "ray", "transformers", "tokenizers", "huggingface_hub", "obstore"} & set(sys.modules)))
"""


def test_a_moved_store_is_read_without_its_model_its_inputs_the_network_or_torch(tmp_path, tiny):
    model = shutil.copytree(tiny, tmp_path / "model")
    ax.extract_activations(tmp_path / "acts", ["an elf"], name="texts", model=model)
    shutil.rmtree(model)
    moved = (tmp_path / "acts").rename(tmp_path / "moved")
    before = files(moved)
    output = subprocess.check_output([sys.executable, "-c", READ_ALONE, moved], text=True)
    assert output == "an elf (6, 32) True\n[]\n"
    assert files(moved) == before


def test_info_and_repr_are_a_contents_page(store, stories):
    rows = sum(len(text) + 1 for text in stories.text)
    (line,) = store.info().records()
    assert line | {"dataset": "stories", "sequences": 24, "rows": rows, "complete": True} == line
    assert f"stories: 24 sequences, {rows} rows; resid_pre 0, resid_post 0-1" in repr(store)
    hooks = store.info("stories").table
    assert list(hooks.hook) == ["blocks.0.hook_resid_pre", HOOK, "blocks.1.hook_resid_post"]
    assert set(zip(hooks.width, hooks.dtype, hooks.bytes, strict=True)) == {(32, "float32", rows * 32 * 4)}
    assert (list(store), "stories" in store, "web" in store) == (["stories"], True, False)


def test_datasets_are_listed_by_name(tmp_path):
    for name in ("web-last", "web"):
        put(tmp_path, random_rows(3), name)
    assert list(ax.open_store(tmp_path)) == ["web", "web-last"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("mdae", "Did you mean 'made'"), ("made[sequence = 1", "in brackets"), ("../catalog/made", "has no dataset")],
)
def test_an_unknown_dataset_is_named_with_those_that_exist(tmp_path, name, message):
    put(tmp_path, random_rows(3))
    with pytest.raises(NotFoundError, match=message):
        ax.open_store(tmp_path)[name]


def test_what_is_not_a_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="There is no store"):
        ax.open_store(tmp_path / "absent")
    for place in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(UsageError, match="is not a store"):
            ax.open_store(place)
        with pytest.raises(UsageError, match="is not a store"):
            put(place, random_rows(3))
    assert files(tmp_path) == {"notes.txt": b"mine"}


def test_a_later_format_and_a_damaged_record_are_refused(tmp_path):
    (tmp_path / "actstore.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UsageError, match=r"format 2.*Upgrade"):
        ax.open_store(tmp_path)
    for content in ("{", "[]", '{"format": 1}'):
        (tmp_path / "actstore.json").write_text(content)
        with pytest.raises(DamagedError, match=r"actstore\.json is damaged.*Restore"):
            ax.open_store(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        ("dataset.json", {"fingerprint": "../other"}),
        ("dataset.json", {"shard_rows": 0}),
        ("catalog/*/*/*.json", {"dataset": "other/0123456789abcdef"}),
        ("catalog/*/*/*.json", {"fingerprint": "0123456789abcdef"}),
        ("catalog/*/*/*.json", {"hooks": {"../../other": 6}}),
    ],
)
def test_a_record_that_points_elsewhere_or_makes_no_sense_is_damaged(tmp_path, pattern, change):
    put(tmp_path, random_rows(3))
    path = tmp_path / find(tmp_path, pattern)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DamagedError, match=path.name):
        ax.open_store(tmp_path)["made"]


def test_fields_and_files_that_a_later_version_adds_are_ignored(tmp_path):
    put(tmp_path, random_rows(3))
    for path in set(tmp_path.rglob("*.json")) - set(tmp_path.rglob("zarr.json")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"later": 1}))
        path.with_name("notes.later").write_text("more")
    np.testing.assert_array_equal(ax.open_store(tmp_path)["made"].to_numpy(), random_rows(3))
    assert not ax.verify(tmp_path).failed


def test_a_dataset_made_again_under_its_name_gives_its_new_values(tmp_path):
    old = put(tmp_path, random_rows(40))
    old.to_numpy(), analyze.feature_vector(old)
    cached = shutil.copytree(tmp_path / "cache", tmp_path / "kept")
    ax.remove(tmp_path, "made")
    shutil.copytree(cached, tmp_path / "cache", dirs_exist_ok=True)  # as a scan that outlived the removal would
    new = put(tmp_path, values := random_rows(40, seed=1))
    np.testing.assert_array_equal(new.to_numpy(), values)
    np.testing.assert_allclose(analyze.feature_vector(new)[HOOK], values.mean(axis=0, dtype=np.float64))
    with pytest.raises(DamagedError):
        old.to_numpy()


def test_reading_writes_nothing(store):
    written = []
    with before_each_write(written.append):
        selection = ax.open_store(store.location)["stories[genre = 'sports']"].select(layers=1, pool="mean")
        selection.to_xarray().compute(), list(selection.batches(4)), ax.verify(store.location)
    assert not written
