"""Means and statistics that are taken during extraction leave out massive rows."""

import contextlib
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import actstore as ax
from actstore import analyze
from actstore.errors import UsageError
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
