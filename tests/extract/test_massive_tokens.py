"""Means and statistics that are taken during extraction leave out massive rows."""

import contextlib
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import actstore as ax
from actstore import analyze
from actstore.errors import UsageError
from actstore.store.read.left_out import MassiveRows
from tests import oracles
from tests.pretend_gpu import pretend_gpu

HOOK, BRANCH = "blocks.0.hook_resid_post", "blocks.0.hook_mlp_out"
TEXTS = ["an elf! and a wizard", "a goal", "the coach! the match! the end"]


@pytest.fixture(scope="module")
def loud(tiny, tmp_path_factory):
    """A model in which '!' has a massive row."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("loud") / "model")
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    weights["transformer.wte.weight"][oracles.tokens(tiny, "!", bos=False)] *= 100
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def extract(store, model, **options):
    ax.extract_activations(store, TEXTS, name="a", model=model, hooks=[HOOK, BRANCH], precision="exact", **options)
    return ax.open_store(store)["a"]


def rows_of(model, hook, massive, first=False):
    each = zip(oracles.rows(model, TEXTS, hook), TEXTS, strict=True)
    return [rows[[first, *(massive or letter != "!" for letter in text)]] for rows, text in each]


@pytest.mark.parametrize(
    ("options", "bound"),
    [({}, 1e-3), ({"keep_massive": True}, 1e-3), ({"keep_first": True}, 1e-3), ({"dtype": "int8"}, 0.02)],
)
def test_a_stored_mean_has_massive_rows_only_if_asked(loud, tmp_path, options, bound):
    dataset = extract(tmp_path, loud, keep="mean", **options)
    for hook in (HOOK, BRANCH):
        massive = hook == BRANCH or "keep_massive" in options or "keep_first" in options
        means = np.stack([rows.mean(axis=0) for rows in rows_of(loud, hook, massive, "keep_first" in options)])
        assert oracles.row_error(dataset.select(hooks=hook).to_numpy(), means) < bound


@pytest.mark.parametrize("device", [contextlib.nullcontext, pretend_gpu])
def test_statistics_are_kept_with_and_without_massive_rows(loud, tmp_path, device):
    with device():
        dataset = extract(tmp_path, loud, keep="stats")
    for options in ({}, {"keep_massive": True}, {"keep_first": True}):
        rows = np.vstack(rows_of(loud, HOOK, bool(options), "keep_first" in options))
        ours = analyze.spectrum(dataset.select(hooks=HOOK, **options)).table["singular_value"]
        np.testing.assert_allclose(ours[:5], np.linalg.svd(rows, compute_uv=False)[:5], rtol=1e-4)


def test_a_copy_is_repaired_without_them_too(loud, tmp_path):
    means = extract(tmp_path / "a", loud, keep="mean").select(hooks=HOOK)
    ax.copy(means, tmp_path / "b")
    next((tmp_path / "b").glob("data/**/c/0/0")).unlink()
    ax.verify(tmp_path / "b", repair=True)
    np.testing.assert_allclose(ax.open_store(tmp_path / "b")["a"].to_numpy(), means.to_numpy(), rtol=2e-3)


def test_keeping_them_is_a_setting_of_means(loud, tmp_path):
    with pytest.raises(UsageError, match="works only with `keep='mean'`"):
        extract(tmp_path, loud, keep_massive=True)
    extract(tmp_path, loud, keep="mean")
    with pytest.raises(UsageError, match="`keep_massive` was not given and is now given"):
        extract(tmp_path, loud, keep="mean", keep_massive=True)


def ordinary_means(tokens, column):
    """By NumPy, from a dataset that has every token."""
    table, rows = tokens.rows, tokens.to_numpy().astype(np.float64)
    kept = (table["position"] > 0) & (table["token"] != "!")
    return np.stack([rows[kept & (table[column] == key)].mean(axis=0) for key in table[column].unique()])


@pytest.mark.parametrize("device", [contextlib.nullcontext, pretend_gpu])
def test_a_documents_mean_weighs_each_stored_mean_by_its_ordinary_tokens(loud, tmp_path, device):
    texts = ["an elf!!!!a!b! and a wizard", "a goal for the coach", "ab!!cd!e"]  # one window is all massive
    options = {"model": loud, "hooks": HOOK, "window": 4, "dtype": "float32", "precision": "exact", "shard_rows": 4}
    ax.extract_activations(tmp_path / "a", texts, name="tokens", **options)
    with device():
        ax.extract_activations(tmp_path / "a", texts, name="means", keep="mean", **options)
    store = ax.open_store(tmp_path / "a")
    expected = ordinary_means(store["tokens"], "document")
    assert oracles.row_error(store["means"].select(per="document").to_numpy(), expected) < 1e-5
    ax.copy(store["means[document != 1]"], tmp_path / "b")
    copied = ax.open_store(tmp_path / "b")["means"]
    assert oracles.row_error(copied.select(per="document").to_numpy(), expected[[0, 2]]) < 1e-5


@pytest.mark.parametrize("options", [{}, {"where": "token != 'a'", "keep_first": True}])
def test_a_documents_loss_weighs_each_stored_mean_by_its_tokens(tiny, tmp_path, options):
    text = "a wizard and an elf " * 8  # split for its length, into unequal sequences
    ax.extract_activations(tmp_path, [text], name="tokens", model=tiny, hooks=HOOK, loss=True)
    ax.extract_activations(tmp_path, [text], name="means", hooks=HOOK, loss=True, keep="mean", **options)
    store = ax.open_store(tmp_path)
    tokens = store["tokens"].select(where=options.get("where")).rows
    assert tokens["sequence"].value_counts().nunique() > 1
    np.testing.assert_allclose(store["means"].select(per="document").rows["loss"], [tokens["loss"].mean()], 1e-5)


def test_means_are_subtracted_only_where_they_are_of_the_same_tokens(loud, tiny, tmp_path):
    ours = extract(tmp_path / "loud", loud, keep="mean", dtype="float32").select(hooks=HOOK)
    difference = ours.select(minus=extract(tmp_path / "tiny", tiny, keep="mean", dtype="float32").select(hooks=HOOK))
    with pytest.raises(UsageError, match=r"sequence 0 .* leave out different tokens"):
        difference.to_numpy()
    expected = rows_of(loud, HOOK, True)[1].mean(axis=0) - rows_of(tiny, HOOK, True)[1].mean(axis=0)
    np.testing.assert_allclose(difference.select(where="sequence = 1").to_numpy(), [expected], atol=1e-5)
    assert not ours.select(minus=ours).to_numpy().any()


def test_a_pooled_mean_and_its_note_find_the_cutoffs_once(loud, tmp_path, monkeypatch):
    samples, sample = [], MassiveRows._sample
    monkeypatch.setattr(MassiveRows, "_sample", lambda *arguments: samples.append(1) or sample(*arguments))
    result = analyze.spectrum(extract(tmp_path, loud).select(where="sequence != 1", pool="mean"))
    assert (len(samples), ["Left out 3" in note for note in result.notes]) == (1, [True])
