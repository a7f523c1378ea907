"""What each release wrote, in the folder of its number. Never write those files again.

In each, `acts` is a store with its cache, and `unfinished` has extractions that were cut short. Both were made from the
texts and the random `tiny-gpt2` in `1.0.0/`.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore import analyze
from tests import oracles
from tests.store.made_up import before_each_write

KEPT = Path(__file__).with_name("1.0.0")
HOOK = "blocks.1.hook_resid_post"


def enter(release, tmp_path, monkeypatch):
    here = shutil.copytree(KEPT.with_name(release), tmp_path / "here")
    shutil.copytree(KEPT / "tiny-gpt2", here / "tiny-gpt2", dirs_exist_ok=True)
    shutil.copy(KEPT / "stories.csv", here)
    monkeypatch.chdir(here)


def resume_with_the_same_command(layers):
    options = {"model": "tiny-gpt2", "dtype": "float32", "shard_rows": 64}
    ax.extract_activations("unfinished", "stories.csv", name="stories", layers=layers, **options)
    ax.extract_activations("unfinished", "stories.csv", name="summed", keep="stats", layers=1, **options)


def resume_with_verify(layers):
    ax.verify("unfinished", repair=True)


@pytest.mark.parametrize("resume", [resume_with_the_same_command, resume_with_verify])
@pytest.mark.parametrize(("release", "layers"), [("1.0.0", None), ("1.1.0", 1), ("2.0.0", 1)])
def test_an_extraction_that_was_cut_short_resumes(resume, release, layers, tmp_path, monkeypatch):
    enter(release, tmp_path, monkeypatch)
    finished = {path.relative_to("unfinished").as_posix() for path in Path("unfinished/receipts").rglob("*.json")}
    assert not ax.open_store("unfinished").info().table["complete"].any()
    written = []
    with before_each_write(written.append):
        resume(layers)
    assert not finished.intersection(written)
    resumed, whole = ax.open_store("unfinished"), ax.open_store("acts")["stories"].select(hooks="resid")
    for hook in whole.hooks:
        expected = whole.select(hooks=hook).to_numpy()
        np.testing.assert_allclose(resumed["stories"].select(hooks=hook).to_numpy(), expected, atol=1e-4)
    cosines = [analyze.cosine(one).table["cosine"][0] for one in (resumed["summed"], whole.select(layers=1))]
    assert cosines[0] == pytest.approx(cosines[1], abs=1e-5)


@pytest.mark.parametrize(
    ("file", "label"),
    [
        ("1.0.0/cosine.csv", "Mean pairwise cosine"),
        ("1.0.0/probe.json", "Held-out accuracy"),
        ("1.1.0/probe.parquet", "Held-out accuracy"),
        ("2.0.0/probe.csv", "Held-out accuracy"),
    ],
)
def test_a_saved_result_still_plots(file, label, tmp_path):
    ax.plot(KEPT.parent / file, output=tmp_path / "figure.svg")
    assert label in (tmp_path / "figure.svg").read_text()


def test_labels_conversations_probes_and_thresholds_of_1_1_0_keep_their_values(tmp_path, monkeypatch):
    enter("1.1.0", tmp_path, monkeypatch)
    store = ax.open_store("acts")
    assert ax.verify("acts").records() == []
    assert "".join(store["tagged[tags = 'NOUN']"].rows["token"]).strip() == "elf"
    assert "".join(store["chats[role = 'assistant']"].rows["token"]) == "yes"
    decided = ax.classify(store.vectors["probe"], store["stories"]).table
    np.testing.assert_allclose(decided["score"][:3], [1.3793, 3.7873, 0.3542], atol=1e-3)
    assert decided["positive"].tolist() == [False, True] * 6
    decided = ax.classify(store.vectors["starred"], store["stories"], threshold="thresholds.csv").table
    assert decided["positive"].tolist() == [True, False] * 6
    assert decided["seen"].tolist() == [True] * 4 + [False] * 8


@pytest.fixture
def truth(tmp_path, monkeypatch):
    """Hugging Face's rows for each of the stories, in a copy of what 2.0.0 wrote."""
    enter("2.0.0", tmp_path, monkeypatch)
    return oracles.rows(str(KEPT / "tiny-gpt2"), pd.read_csv("stories.csv")["text"], HOOK)


@pytest.mark.parametrize("folder", ["acts", "unfinished"])
def test_int8_and_steered_rows_of_2_0_0_keep_their_values_and_resume(truth, folder):
    if folder == "unfinished":
        for name in ("bytes", "steered"):
            ax.extract_activations(folder, name=name)
    store = ax.open_store(folder)
    rows = np.concatenate(truth)
    assert oracles.row_error(store["bytes"].to_numpy(), rows) < 0.02
    assert oracles.row_error(store["steered"].to_numpy(), rows + 2 * store.vectors["fantasy"][HOOK]) < 1e-4


def test_the_other_datasets_of_2_0_0_keep_their_values(truth):
    store = ax.open_store("acts")
    assert ax.verify("acts").records() == []
    assert oracles.row_error(store["halves"].to_numpy(), np.concatenate(truth)) < 5e-3
    assert oracles.row_error(store["means"].to_numpy(), np.stack([rows[1:].mean(axis=0) for rows in truth])) < 1e-4
    expected = np.linalg.svd(np.concatenate([rows[1:] for rows in truth]), compute_uv=False)
    for dataset in (store["summed"], store["stories"].select(hooks=HOOK)):  # the second is cached
        np.testing.assert_allclose(analyze.spectrum(dataset).table["singular_value"], expected, atol=1e-3)
    assert store["continued[generated]"].rows["token_id"].tolist() == [75, 38, 87, 107, 225, 101, 133, 157]
    assert "".join(store["chats[message_part = 'reasoning']"].rows["token"]) == "hm"


def test_labels_heads_probes_and_thresholds_of_2_0_0_keep_their_values(truth):
    store = ax.open_store("acts")
    for name in ("stories", "bytes"):
        assert store[name].select(pool="last").rows["stars"].tolist() == [5, 1] * 6
    assert ("draft" in store["stories"].columns, "draft" in store["bytes"].columns) == (False, True)
    head = "blocks.1.attn.hook_z:2"
    fantasy, sports = (store[f"stories[stars = {n} AND position > 0]"].select(hooks=head).to_numpy() for n in (5, 1))
    np.testing.assert_allclose(store.vectors["fantasy"][head], fantasy.mean(axis=0) - sports.mean(axis=0), atol=1e-5)
    decided = ax.classify(store.vectors["probe"], store["stories"]).table
    np.testing.assert_allclose(decided["score"][:3], [4.0558, 6.5894, 3.5571], atol=1e-3)
    assert decided["positive"].tolist()[:8] == [False, True] * 4
    assert decided["seen"].tolist() == [True] * 8 + [False] * 4
    stories = store["stories"].select(hooks=HOOK)
    decided = ax.classify(store.vectors["fantasy"], stories, threshold="thresholds.csv").table
    scores = np.array([rows[1:].mean(axis=0) @ store.vectors["fantasy"][HOOK] for rows in truth])
    assert decided["positive"].tolist() == (scores >= 0.086364).tolist()
