import shutil
import tracemalloc
from pathlib import Path

import dask
import numpy as np
import pytest

import actstore as ax
from actstore import analyze
from actstore.store.format.arrays import HookArray
from tests import oracles

HOOK = "blocks.1.hook_resid_post"


@pytest.fixture
def reads(monkeypatch):
    """The number of rows in each read of activations."""
    counts, plan = [], HookArray._plan
    monkeypatch.setattr(
        HookArray, "_plan", lambda self, rows, *rest: counts.append(len(rows)) or plan(self, rows, *rest)
    )
    return counts


def test_a_second_question_reads_no_activations(store, reads):
    stories = store["stories"]
    first = analyze.spectrum(stories)
    assert sum(reads) == len(stories.hooks) * (len(stories) - 24)
    reads.clear()
    again = ax.open_store(store.location)["stories"]
    assert analyze.spectrum(again).table.equals(first.table)
    analyze.spectrum(again, subtract_mean=True)
    analyze.cosine(again)
    analyze.feature_vector(again)
    assert reads == []


@pytest.mark.parametrize(
    "view",
    [
        {"keep_first": True},
        {"center_rows": True},
        {"pool": "last"},
        {"where": "position < 9"},
        {"sample": 50, "seed": 1},
    ],
)
def test_the_cache_tells_views_apart(store, view):
    stories = store["stories"].select(hooks=HOOK)
    for earlier in (stories, stories.select(sample=50)):
        analyze.feature_vector(earlier)
    rows = stories.select(where=None if view.get("keep_first") else "position > 0").select(**view).to_numpy("float64")
    np.testing.assert_allclose(analyze.feature_vector(stories.select(**view))[HOOK], rows.mean(axis=0), atol=1e-12)


def test_no_cached_result_survives_a_dataset_made_again(store, tiny, tmp_path):
    analyze.feature_vector(store["stories"])
    shutil.copytree(Path(store.location) / "cache", tmp_path / "cache")
    ax.remove(store.location, "stories")
    ax.extract_activations(store.location, ["other words"], name="stories", dtype="float32")
    shutil.copytree(tmp_path / "cache", Path(store.location) / "cache", dirs_exist_ok=True)
    (rows,) = oracles.rows(tiny, ["other words"], HOOK)
    np.testing.assert_allclose(analyze.feature_vector(store["stories"])[HOOK], rows[1:].mean(axis=0), atol=1e-4)


def test_a_damaged_cache_is_taken_again(store):
    expected = analyze.cosine(store["stories"]).table
    files = list(Path(store.location).glob("cache/**/*.npz"))
    for index, file in enumerate(files):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content if index % 2 else content[:40])
    assert files
    assert analyze.cosine(store["stories"]).table.equals(expected)


@pytest.mark.parametrize("view", [{}, {"keep_first": True}, {"keep_first": True, "center_rows": True}])
def test_statistics_alone_answer_as_the_rows_do(store, stories, view):
    ax.extract_activations(store.location, stories, name="summed", keep="stats", shard_rows=100)
    rows, summed = (store[name].select(**view) for name in ("stories", "summed"))
    for analysis, column in ((analyze.cosine, "cosine"), (analyze.spectrum, "singular_value")):
        np.testing.assert_allclose(analysis(summed).table[column], analysis(rows).table[column], 1e-4, 1e-3)
    np.testing.assert_allclose(analyze.feature_vector(summed)[HOOK], analyze.feature_vector(rows)[HOOK], atol=1e-5)


@pytest.mark.parametrize("ask", [analyze.tsne, analyze.geometry, lambda rows: analyze.reconstruction(rows, fit=rows)])
def test_a_question_that_needs_rows_is_refused_of_statistics(store, stories, ask):
    ax.extract_activations(store.location, stories, name="summed", keep="stats")
    with pytest.raises(ax.ActstoreError, match="`keep='stats'`, and this needs rows"):
        ask(store["summed"])


def test_an_empty_selection_is_an_error(store):
    with pytest.raises(ax.ActstoreError, match=r"No row of .* is selected"):
        analyze.cosine(store["stories[genre = 'horror']"])


def test_a_result_says_where_it_was_taken(store, tiny):
    line = analyze.cosine(store["stories"].select(hooks="resid_pre", layers=1)).records()[0]
    del line["cosine"]
    place = {"hook": "blocks.1.hook_resid_pre", "site": "resid_pre", "layer": 1, "depth": 0.5}
    assert line == {"dataset": "stories", "model": tiny, **place, "rows": len(store["stories"]) - 24}


def test_a_store_is_analysed_without_its_model(tmp_path, tiny, stories):
    shutil.copytree(tiny, tmp_path / "model")
    ax.extract_activations(tmp_path / "acts", stories, name="stories", model=tmp_path / "model")
    shutil.rmtree(tmp_path / "model")
    moved = ax.open_store((tmp_path / "acts").rename(tmp_path / "moved"))["stories"]
    vector = analyze.feature_vector(moved.select(where="genre = 'sports'"), baseline=moved)
    assert ax.classify(vector, moved, positive="genre = 'sports'").table["training_auc"].min() > 0.9
    assert "[[" in analyze.query(moved, along=vector, top=1).table["context"][0]


def test_a_spectrum_of_ten_times_the_rows_takes_the_same_memory(holding):
    def peak(rows):
        selection = holding(np.random.default_rng(0).normal(size=(rows, 64)), shard_rows=16_384)
        tracemalloc.start()
        try:
            with dask.config.set(num_workers=1):  # with more, the peak depends on how they happen to overlap
                analyze.spectrum(selection)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # loads what is loaded on first use
    assert peak(400_000) < 1.25 * peak(40_000)
