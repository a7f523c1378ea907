"""The stores in `1/` and `1.1/` were written by releases 1.0.0 and 1.1. Never write them again.

`1.npy` holds what Hugging Face's forward pass gave for TEXTS at HOOK, with the same small random GPT-2. Both stores
hold the same datasets. The later one also has a loss, an annotation, a conversation and a whitened vector.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import actstore as ax
from actstore import analyze
from tests.store.made_up import HOOK, files

TEXTS = ["an elf", "a long match, with a goal in its last minute", "a spell"]
GENRES = ["fantasy", "sports", "fantasy"]
LOSSES = [5.81669, 4.68792, 5.49827, 7.43546, 5.58832, 6.37184]  # Hugging Face's, for the first text
SEQUENCES = np.split(np.load(Path(__file__).with_name("1.npy")).astype(np.float64), [7, 52])


@pytest.fixture(params=["1", "1.1"])
def kept(request, tmp_path):
    return ax.open_store(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "kept"))


def test_it_is_whole(kept):
    table = kept.info().table.query("dataset != 'replies'")
    assert table[["dataset", "keep", "sequences", "rows", "complete"]].to_numpy().tolist() == [
        ["imported", "pooled", 3, 3, True],
        ["lasts", "last", 3, 3, True],
        ["means", "mean", 3, 3, True],
        ["stories", "all", 3, 60, True],
        ["summed", "stats", 3, 60, True],
    ]
    assert kept["stories"].hooks == ("blocks.0.hook_mlp_out", HOOK)
    assert (kept.model.name, kept.model.layers, kept.model.width) == ("tiny-gpt2", 2, 32)
    assert ax.verify(kept.location).records() == []


def test_its_tokens_have_their_values_and_columns(kept):
    stories = kept["stories"].select(hooks=HOOK)
    np.testing.assert_allclose(stories.to_numpy(), np.concatenate(SEQUENCES), rtol=1e-3, atol=1e-4)
    assert "".join(stories.rows.token) == "".join(f"<|endoftext|>{text}" for text in TEXTS)
    lasts = stories.select(pool="last").rows
    assert (list(lasts.text), list(lasts.genre), list(lasts.position)) == (TEXTS, GENRES, [6, 44, 7])


def test_its_pooled_rows_have_their_values(kept):
    np.testing.assert_allclose(kept["means"].to_numpy(), [rows[1:].mean(axis=0) for rows in SEQUENCES], atol=1e-4)
    np.testing.assert_allclose(kept["lasts"].to_numpy(), [rows[-1] for rows in SEQUENCES], atol=1e-4)
    assert kept["imported[genre = 'fantasy']"].to_numpy().tolist() == [[0, 1], [4, 5]]


def test_its_statistics_are_those_of_the_rows(kept):
    rows = np.concatenate([rows[1:] for rows in SEQUENCES])
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    cosine = (units @ units.T)[np.triu_indices(len(rows), 1)].mean()
    assert analyze.cosine(kept["summed"]).table.cosine[0] == pytest.approx(cosine, abs=1e-5)
    singular_values = analyze.spectrum(kept["summed"]).table.singular_value
    np.testing.assert_allclose(singular_values, np.linalg.svd(rows, compute_uv=False), atol=1e-3)


def test_its_vector_has_its_values_and_origin(kept):
    fantasy = np.concatenate([SEQUENCES[0][1:], SEQUENCES[2][1:]]).mean(axis=0)
    np.testing.assert_allclose(kept.vectors["fantasy"][HOOK], fantasy - SEQUENCES[1][1:].mean(axis=0), atol=2e-3)
    assert kept.vectors["fantasy"].origin == "stories[genre = 'fantasy'] - stories[genre = 'sports']"


def test_the_command_that_made_a_dataset_still_recognises_it(kept):
    before, values = files(kept.location), np.arange(6, dtype=np.float32).reshape(3, 2)
    metadata = {"text": TEXTS, "genre": GENRES}
    ax.import_activations(kept.location, values, name="imported", hook=HOOK, model="tiny-gpt2", metadata=metadata)
    assert files(kept.location) == before


@pytest.mark.parametrize("kept", ["1.1"], indirect=True)
def test_what_release_1_1_added_has_its_values(kept):
    rows = kept["stories"].rows
    assert rows.drop_duplicates("sequence")["stars"].tolist() == [5, 1, 4]
    assert "".join(rows["token"][rows["part"] == "noun"]) == "elf"
    np.testing.assert_allclose(rows["loss"][1:7], LOSSES, rtol=1e-4)
    # The template only joins the messages, so the conversation has the tokens of the first text.
    np.testing.assert_allclose(kept["replies"].to_numpy(), [SEQUENCES[0][4:].mean(axis=0)], atol=1e-4)
    whitened, mean = kept.vectors["whitened"], kept.vectors["fantasy"]
    assert (whitened.method, np.linalg.norm(whitened[HOOK])) == ("whitened", pytest.approx(np.linalg.norm(mean[HOOK])))
