import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import actstore as ax
from actstore import analyze
from tests import oracles
from tests.classifiers.arrays import HOOK, along_the_first, labelled, planted

FANTASY = "genre = 'fantasy'"


def test_each_dataset_has_a_row_unless_the_datasets_are_the_classes(tmp_path):
    made = [
        planted(tmp_path, name, shift=shift, seed=seed) for seed, (name, shift) in enumerate({"a": 1, "b": -1}.items())
    ]
    datasets = [dataset for dataset, _, _ in made]
    vector = along_the_first(datasets[0])
    result = ax.classify(vector, datasets, positive="label = 1", threshold=0.3)
    for line, (dataset, rows, labels) in zip(result.records(), made, strict=True):
        assert (line["dataset"], line["auc"]) == (dataset.name, pytest.approx(roc_auc_score(labels, rows[:, 0])))
        assert line["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, rows[:, 0] >= 0.3))
        assert line["auc_low"] < line["auc"] < line["auc_high"]
    assert "in b, it is the negative texts that score higher" in result.notes[0]
    assert len(ax.plot(result).axes[0].lines) == 3
    (line,) = ax.classify(vector, datasets, positive="dataset = 'a'").records()
    scores = np.concatenate([rows[:, 0] for _, rows, _ in made])
    assert (line["dataset"], line["auc"]) == ("a+b", pytest.approx(roc_auc_score(np.arange(240) < 120, scores)))
    with pytest.raises(ax.ActstoreError, match="other thresholds for each of its datasets"):
        ax.classify(vector, datasets, threshold=ax.classify(vector, datasets, positive="label = 1"))


def test_a_vector_of_noise_has_no_auc_on_its_own_texts(tmp_path):
    noise, _, _ = planted(tmp_path, "noise", count=40, width=300, shift=0)
    vector = analyze.feature_vector(noise.select(where="label = 1"), baseline=noise.select(where="label = 0"))
    result = ax.classify(vector, noise, positive="label = 1")
    (line,) = result.records()
    assert [line[name] for name in ("seen", "auc", "auc_low", "accuracy", "recall")] == [40, None, None, None, None]
    assert (line["training_auc"], line["training_accuracy"]) == (1, 1)
    assert "training" in ax.plot(result).legends[0].get_title().get_text()
    other, _, _ = planted(tmp_path, "other", count=40, width=300, shift=0, seed=1)
    assert ax.classify(vector, other, positive="label = 1").table["seen"][0] == 0


def test_a_threshold_is_not_judged_by_the_texts_that_chose_it(tmp_path):
    rows = np.random.default_rng(0).normal(size=(30, 60))
    noise = labelled(tmp_path, "noise", rows, label=np.arange(30) % 2)
    vectors = [along_the_first(noise, 60), *(ax.Vector({HOOK: one}, noise.model) for one in np.eye(60)[1:30])]
    table = pd.concat(ax.classify(vector, noise, positive="label = 1").table for vector in vectors)
    assert table["training_accuracy"].mean() > 0.58
    assert table["accuracy"].mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_a_saved_threshold_knows_the_texts_that_chose_it(tmp_path, suffix):
    dataset, rows, labels = planted(tmp_path / "acts", "a")
    vector = along_the_first(dataset)
    ax.classify(vector, dataset.select(where="sequence < 50"), positive="label = 1").save(tmp_path / f"cut.{suffix}")
    (line,) = ax.classify(vector, dataset, positive="label = 1", threshold=tmp_path / f"cut.{suffix}").records()
    is_right = (rows[:, 0] >= line["threshold"]) == labels
    assert (line["seen"], line["accuracy"], line["training_accuracy"]) == (
        50,
        is_right[50:].mean(),
        is_right[:50].mean(),
    )


@pytest.mark.parametrize(("fpr", "passing"), [(0.01, 1), (0.07, 7), (0.29, 29), (0.295, 29)])
def test_a_false_positive_rate_gives_the_lowest_threshold_that_keeps_it(tmp_path, fpr, passing):
    dataset, rows, labels = planted(tmp_path, "a", count=200, shift=2)
    (line,) = ax.classify(along_the_first(dataset), dataset, positive="label = 1", fpr=fpr).records()
    negatives, positives = np.float64(rows[labels == 0, 0]), np.float64(rows[labels == 1, 0])
    highest_failing = np.sort(negatives)[::-1][passing]
    assert highest_failing < line["threshold"] < highest_failing + 1e-4
    assert (negatives >= line["threshold"]).sum() == passing
    assert line["recall_low"] < line["recall"] == np.mean(positives > highest_failing) <= line["recall_high"]


@pytest.mark.parametrize("source", ["probe", "file"])
def test_a_threshold_knows_its_tokens(store, stories, tiny, tmp_path, source):
    endings = store["stories[split = 'train' AND from_end < 5]"].select(layers=1)
    ax.probe(endings, label="genre", save="probe")
    vector, options = store.vectors["probe"], {}
    if source == "file":
        vector, options = 2 * vector, {"threshold": tmp_path / "cut.csv"}
        ax.classify(vector, endings, positive="genre = 'sports'").save(options["threshold"])
    expected = np.array(
        [rows[1:][-5:].mean(axis=0) @ vector[HOOK] for rows in oracles.rows(tiny, stories["text"], HOOK)]
    )
    for texts in ({"text": stories["text"].tolist()}, {"datasets": store["stories[from_end <= 4]"]}):
        table = ax.classify(vector, **texts, **options).table
        np.testing.assert_allclose(table["score"], expected, rtol=1e-4, atol=1e-3)
        assert table["positive"].tolist() == (expected >= table["threshold"][0]).tolist()
    for other in ("stories", "stories[from_end < 3]"):
        result = ax.classify(vector, store[other], **options)
        assert "positive" not in result.table
        assert "from_end < 5" in result.notes[0]
    both = ax.classify(vector, [store["stories"], endings], **options).table
    assert both["positive"].isna().tolist() == [True] * 24 + [False] * 16


def test_a_threshold_of_all_tokens_makes_no_decision_on_some(store):
    ax.probe(store["stories"], label="genre", save="probe")
    assert "positive" not in ax.classify(store.vectors["probe"], store["stories[from_end < 5]"]).table
    assert "positive" in ax.classify(store.vectors["probe"], store["stories[position > 0]"]).table


def test_a_vector_whose_labels_are_gone_calls_none_of_its_dataset_unseen(store, stories):
    def annotate(picked):
        ax.annotate(store.location, "stories", pd.DataFrame({"text": stories["text"], "picked": picked}), on="text")

    annotate(np.arange(24) < 6)
    vector = analyze.feature_vector(store["stories[picked]"].select(layers=1))
    ax.remove(store, "stories")
    ax.extract_activations(store, stories, name="stories", dtype="float32", shard_rows=256)
    ax.extract_activations(store, ["an elf", "a goal"], name="others")
    assert ax.classify(vector, store["others"]).table["seen"].tolist() == [False, False]
    annotate(np.arange(24) >= 6)
    assert ax.classify(vector, store["stories"]).table["seen"].isna().all()
    (line,) = ax.classify(vector, store["stories"], positive=FANTASY).records()
    assert (line["seen"], line["auc"]) == (None, None)


def test_a_probe_knows_what_its_rows_were_read_through(store, stories, tiny):
    def squares(rows):
        return rows[:, :10] ** 2

    result = ax.probe(store["stories"].select(layers=1, through=squares, center_rows=True), label="genre", save="p")
    centred = [rows[1:] - rows[1:].mean(axis=1, keepdims=True) for rows in oracles.rows(tiny, stories["text"], HOOK)]
    logits = result.details["probes"][HOOK].decision_function([squares(rows).mean(axis=0) for rows in centred])
    for texts in ({"datasets": store["stories"]}, {"text": stories["text"].tolist()}):
        table = ax.classify(store.vectors["p"], **texts, through=squares).table
        np.testing.assert_allclose(table["score"] - table["threshold"], logits, atol=1e-3)
        with pytest.raises(ax.ActstoreError, match="read through squares"):
            ax.classify(store.vectors["p"], **texts)
        with pytest.raises(ax.ActstoreError, match="chosen with another `through`"):
            ax.classify(store.vectors["p"], **texts, through=lambda rows: rows[:, :10])


def test_a_probe_of_stored_means_knows_whether_they_had_massive_rows(store, stories):
    for name, keep_massive in {"with": True, "without": False}.items():
        ax.extract_activations(store, stories, name=name, keep="mean", keep_massive=keep_massive, layers=1)
        ax.probe(store[name], label="genre", save=name)
    for name in ("with", "without"):
        assert store.vectors[name].decision["view"]["keep_massive"] == (name == "with")
        (line,) = ax.classify(store.vectors[name], inputs=stories, positive=FANTASY).records()
        assert line["keep_massive"] == (name == "with")
        assert "positive" in ax.classify(store.vectors[name], [store["with"], store["without"]]).table
