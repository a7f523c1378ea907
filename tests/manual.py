"""What the manual's examples must give, by a plain Hugging Face model, NumPy and scikit-learn.

A check runs after each example that holds its words. It gets a command's table, or a page's Python names.
"""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

CHECKS = {}
close = functools.partial(np.testing.assert_allclose, rtol=5e-3, atol=5e-3)  # the store holds float16


def after(words):
    return lambda check: CHECKS.setdefault(words, check)


@functools.cache
def _streams(folder, texts):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    outputs = []
    for block in model.transformer.h:
        block.register_forward_hook(lambda module, inputs, output: outputs.append(output[0].double().numpy()))
    with torch.no_grad():
        for text in texts:
            model(torch.tensor([[tokenizer.bos_token_id, *tokenizer(text).input_ids]]))
    return [outputs[start : start + 12] for start in range(0, len(outputs), 12)]


def sequences(name, layer, where="text == text"):
    """The output of a block for each text of NAME.csv that passes a pandas query. Position 0 is there."""
    table = pd.read_csv(f"{name}.csv")
    streams = _streams(str(Path("gpt2").resolve()), tuple(table["text"]))
    return [streams[number][layer] for number in table.query(where).index]


def tokens(name, layer, where="text == text"):
    return np.concatenate([rows[1:] for rows in sequences(name, layer, where)])


def direction(genre, layer):
    return tokens("stories", layer, f"genre == '{genre}' and split == 'train'").mean(0) - tokens("web", layer).mean(0)


def at(table, layer):
    return table[table["hook"] == f"blocks.{layer}.hook_resid_post"]


def mean_cosine(rows):
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return (units @ units.T)[np.triu_indices(len(rows), 1)].mean()


@after("extract first stories.csv --name stories")
def every_token_is_a_row(table):
    assert table[["sequences", "rows"]].to_numpy().tolist() == [[24, sum(map(len, sequences("stories", 5)))]]


@after("analyze cosine acts \"stories[genre = 'fantasy']\" web")
def cosines(table):
    close(
        at(table, 6)["cosine"], [mean_cosine(tokens("stories", 6, "genre == 'fantasy'")), mean_cosine(tokens("web", 6))]
    )


@after("analyze cosine acts stories+web")
def a_union_has_the_rows_of_both(table):
    close(at(table, 3)["cosine"], [mean_cosine(np.concatenate([tokens("stories", 3), tokens("web", 3)]))])


@after("analyze spectrum acts web-stats")
def statistics_give_the_spectrum_of_the_rows(table):
    close(table["singular_value"], np.linalg.svd(tokens("web", 6), compute_uv=False))


@after("query acts stories --layers 6 --neuron 7 --top 5")
def largest_values(table):
    close(table["score"], np.sort(tokens("stories", 6)[:, 7])[::-1][:5])


@after("query acts stories --layers 7 --along fantasy --top 5")
def best_scores(table):
    close(table["score"], np.sort(tokens("stories", 7) @ direction("fantasy", 7))[::-1][:5])


@after("--layers 7 --pool last -o last.npy")
def last_tokens(table):
    close(np.load("last.npy"), [rows[-1] for rows in sequences("stories", 7)])


@after("stories[rating >= 4]")
def the_rated_text(table):
    assert table[["document", "rating"]].to_numpy().tolist() == [[0, 5]]


@after("vector export acts sports --layers 4-6 -o sports.npy")
def a_difference_of_means(table):
    close(np.load("sports.npy"), [direction("sports", layer) for layer in (4, 5, 6)])


@after("classify acts fantasy \"stories[split = 'test']\" --positive")
def the_auc_of_unseen_texts(table):
    scores = [rows[1:].mean(0) @ direction("fantasy", 6) for rows in sequences("stories", 6, "split == 'test'")]
    truth = pd.read_csv("stories.csv").query("split == 'test'")["genre"] == "fantasy"
    close(at(table, 6)["auc"], [roc_auc_score(truth, scores)])


@after("values = fantasy.to_numpy()")
def plain_reads_keep_position_0(names):
    expected = sequences("stories", 7, "genre == 'fantasy'")
    close(names["values"], np.concatenate(expected))
    assert names["table"]["position"].tolist() == [position for rows in expected for position in range(len(rows))]


@after("by_genre = ")
def means(names):
    close(names["mean"], tokens("stories", 7, "genre == 'fantasy'").mean(0))
    pooled = [rows[1:].mean(0) for rows in sequences("stories", 7, "genre == 'sports'")]
    close(names["by_genre"].sel(genre="sports"), np.mean(pooled, 0))


@after("what block 7 added")
def the_change_is_that_of_one_token(names):
    added = tokens("stories", 7) - tokens("stories", 6)
    distances = np.linalg.norm(np.asarray(names["change"])[:, None] - added, axis=2).min(1)
    assert distances.max() < 0.01 * np.linalg.norm(added, axis=1).mean()


@after('cosine = result.details["results"][1].table')
def a_jobs_result(names):
    close(names["cosine"]["cosine"], [mean_cosine(tokens("stories", 6))])


@after("rows = parts.mean + parts.position")
def the_parts_add_up(names):
    import actstore as ax

    stored = ax.open_store("acts")["windows[sequence < 2]"].select(layers=6).to_numpy().reshape(2, 32, -1)
    close(names["rows"], stored[:, -names["rows"].shape[1] :])
