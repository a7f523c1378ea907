"""examples/jobs/erase.yaml on a tiny model, against plain hooks and scikit-learn."""

import shutil

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForCausalLM, AutoTokenizer

import actstore as ax
from tests.clusters import ROOT
from tests.conftest import save_tiny_model

CORPUS = "actstore/commands/corpus/stories.jsonl"


def text_means(name, texts, erased=None):
    """Of shape (blocks, texts, width). `erased` is a unit vector to take out of block 1's output, after position 0."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    means = []

    def hook(block, inputs, output):
        if erased is not None and block is model.transformer.h[1]:
            unit = torch.tensor(erased, dtype=output.dtype)
            output[:, 1:] -= (output[:, 1:] @ unit)[..., None] * unit
        means.append(output[0, 1:].double().mean(0).numpy())

    for block in model.transformer.h:
        block.register_forward_hook(hook)
    with torch.no_grad():
        for text in texts:
            model(torch.tensor([[tokenizer.bos_token_id, *tokenizer(text).input_ids]]))
    return np.reshape(means, (len(texts), 4, -1)).swapaxes(0, 1)


def test_a_direction_is_erased_at_one_block_and_probed_at_the_later_ones(tmp_path):
    name = save_tiny_model(tmp_path / "tiny", n_layer=4, n_positions=128)
    stories = pd.read_json(ROOT / CORPUS, lines=True)
    stories["text"] = stories["text"].str[:100]
    for folder in ((tmp_path / CORPUS).parent, tmp_path / "examples/jobs"):
        folder.mkdir(parents=True)
    stories.to_json(tmp_path / CORPUS, orient="records", lines=True)
    job = shutil.copy(ROOT / "examples/jobs/erase.yaml", folder)
    ax.run_job(job, set={"model": name, "block": 1, "layers": "1-3"})

    stories = stories.query("genre != 'scifi'")
    is_sports, is_training = (stories["genre"] == "sports").to_numpy(), (stories["split"] == "train").to_numpy()
    plain = text_means(name, stories["text"])
    direction = plain[1, is_training & ~is_sports].mean(0) - plain[1, is_training & is_sports].mean(0)
    erased = text_means(name, stories["text"], direction / np.linalg.norm(direction))
    stored = ax.open_store(folder / "erase-acts")["erased-at-1[genre <> 'scifi']"]
    for block in (1, 2, 3):
        np.testing.assert_allclose(stored.select(layers=block).to_numpy(), erased[block], atol=5e-3, rtol=2e-3)
    assert np.abs(erased[3] - plain[3]).max() > 0.1

    # At the erased block itself, a probe's weights are rounding errors.
    for file, rows, blocks in (("plain", plain, (1, 2, 3)), ("at-1", erased, (2, 3))):
        table = pd.read_csv(folder / f"results/erase-{file}.csv").set_index("layer")
        assert list(table.index) == [1, 2, 3]
        for block in blocks:
            probe = make_pipeline(StandardScaler(), LogisticRegression(C=8 / 32, tol=1e-8))
            probe.fit(rows[block, is_training], is_sports[is_training])
            scores, truth = probe.decision_function(rows[block, ~is_training]), is_sports[~is_training]
            assert table.loc[block, "accuracy"] == np.mean((scores > 0) == truth)
            np.testing.assert_allclose(table.loc[block, "auc"], roc_auc_score(truth, scores))
    assert (folder / "results/erase-at-1.png").stat().st_size
