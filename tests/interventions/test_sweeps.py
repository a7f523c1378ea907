import numpy as np
import pandas as pd
import pytest
import torch

import actstore as ax
from actstore import analyze
from actstore.interventions.judges import word_judge
from actstore.interventions.sweeps import _recommend, measures, repetition
from tests import oracles
from tests.interventions.test_steering import plain_loop

SMALL = {"layers": "0-1", "coefficients": [0, 4], "samples": 6, "max_new_tokens": 8}


@pytest.fixture
def vector(store):
    return analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])


def test_perplexity_is_the_unsteered_models_of_the_steered_text(store, vector, tiny):
    prompts, losses = ["an elf", "a longer one"], []
    for prompt in prompts:
        new = plain_loop(tiny, prompt, {"transformer.h.0": 4 * vector["blocks.0.hook_resid_post"]})
        with torch.no_grad():
            logits = oracles.load(tiny)[0](torch.tensor([oracles.tokens(tiny, prompt) + new])).logits[0]
        losses += (-logits[-9:-1].log_softmax(1)[range(8), new]).tolist()
    table = ax.sweep(store, vector, **SMALL | {"samples": 2}, prompts=prompts, temperature=0).table
    assert table[["layer", "coefficient"]].to_numpy().tolist() == [[0, 0], [0, 4], [1, 0], [1, 4]]
    assert table["perplexity"][1] == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


def test_the_rate_is_the_share_that_a_users_judge_accepts(store, vector):
    result = ax.sweep(store, vector, **SMALL, judge=lambda texts: [text > "P" for text in texts])
    texts = result.details["texts"]
    expected = (texts["text"] > "P").groupby([texts["hook"], texts["coefficient"]]).mean()
    assert result.table["feature_rate"].tolist() == pytest.approx(expected.tolist())
    with pytest.raises(ax.ActstoreError, match="True or False for each"):
        ax.sweep(store, vector, **SMALL, judge=lambda texts: [0.3] * len(texts))


def test_the_default_judge_knows_words_and_not_the_vector(store, vector):
    judge, about = word_judge(store, vector, None, [], 0)
    assert judge(["a dragon cast a spell", "the coach scored a goal"]).tolist() == [True, False]
    assert "12 texts of stories[genre = 'fantasy'] against 12 others" in about


def test_a_judge_without_texts_asks_for_them(store, vector):
    with pytest.raises(ax.ActstoreError, match="against="):
        ax.sweep(store, analyze.feature_vector(store["stories"]), **SMALL)
    ax.remove(store.location, "stories")
    with pytest.raises(ax.ActstoreError, match="feature="):
        ax.sweep(store, vector, **SMALL)


def test_the_intervals():
    texts = pd.DataFrame({"feature": [True] * 3 + [False] * 7, "tokens": 2, "surprise": range(10), "repetition": 0})
    found = measures(texts, 0)
    assert (found["rate_low"], found["feature_rate"], found["rate_high"]) == pytest.approx(
        (0.1078, 0.3, 0.6032), abs=1e-4
    )
    spread = 1.96 * np.std(range(10)) / 2 / np.sqrt(10)
    logs = np.log([found["perplexity_low"], found["perplexity"], found["perplexity_high"]])
    assert logs == pytest.approx([2.25 - spread, 2.25, 2.25 + spread], abs=0.1)


def test_neither_gibberish_nor_a_loop_is_recommended():
    assert (repetition([1, 2, 1, 2, 1]), repetition([1, 2, 3]), repetition([1])) == (0.5, 0, 0)
    cells = {"coefficient": [1, 2, 3, 4], "feature_rate": [0.2, 0.5, 0.9, 1], "perplexity": [11, 25, 31, 4]}
    table = pd.DataFrame({**cells, "repetition": [0, 0, 0, 0.8], "rate_low": 0.4, "site": "resid_post", "layer": 6})
    note = _recommend(table, {"feature_rate": 0, "rate_high": 0.1, "perplexity": 10, "repetition": 0}, 3)
    assert table["recommended"].tolist() == [False, True, False, False]
    assert note.endswith("Recommended: --layers 6 --coefficient 2.")


@pytest.mark.ray
def test_a_grid_on_ray_workers_is_the_same(store, vector):
    here, there = (ax.sweep(store, vector, **SMALL, workers=workers) for workers in (None, 2))
    assert there.details["texts"]["text"].tolist() == here.details["texts"]["text"].tolist()
    pd.testing.assert_frame_equal(there.table, here.table, rtol=1e-4)
