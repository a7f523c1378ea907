import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import actstore as ax
from tests.classifiers.arrays import HOOK, labelled, planted


def logistic(penalty):
    return make_pipeline(StandardScaler(), LogisticRegression(C=1 / penalty, tol=1e-9, max_iter=5000))


def like_activations(random, signal, width):
    """Correlated rows far from 0, with a constant coordinate and one that a single row sets."""
    rows = random.normal(size=(len(signal), width)) + signal @ random.normal(size=(signal.shape[1], width)) / 3
    rows = (rows / np.arange(1, width + 1) ** 0.6) @ np.linalg.qr(random.normal(size=(width, width))).Q + 20
    rows[:, 0] = 0.1
    rows[:, 1] = 3 * (np.arange(len(rows)) == 7)
    return rows.astype(np.float32)


@pytest.mark.parametrize(
    ("count", "width", "classes", "penalty"),
    [(400, 16, 2, None), (90, 200, 2, 1), (300, 80, 3, None), (400, 12, 20, 0.1)],
)
def test_held_out_predictions_are_scikit_learns(tmp_path, count, width, classes, penalty):
    random = np.random.default_rng(0)
    labels = random.permutation(np.arange(count) % classes)
    rows = like_activations(random, np.eye(classes)[labels], width)
    ids = 10**18 + np.arange(count)
    dataset = labelled(tmp_path / "acts", "a", rows, label=labels, id=ids)
    result = ax.probe(dataset, label="label", regularization=penalty, predictions=tmp_path / "held-out.parquet")
    saved = pd.read_parquet(tmp_path / "held-out.parquet")
    theirs = logistic(penalty or width / 8)
    chances = cross_val_predict(
        theirs, np.float64(rows), labels, cv=PredefinedSplit(saved["fold"]), method="predict_proba"
    )
    np.testing.assert_allclose(saved["probability"], chances.max(axis=1), atol=0.01)
    assert np.mean(saved["prediction"] == chances.argmax(axis=1)) >= 0.99
    assert (saved["id"].tolist(), saved["label"].tolist()) == (ids.tolist(), labels.tolist())
    (line,) = result.records()
    assert line["accuracy"] == saved["correct"].mean() == np.mean(saved["prediction"] == labels)
    assert line["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, saved["prediction"]))
    auc = roc_auc_score(labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    assert line["auc"] == pytest.approx(auc, abs=2e-3)
    whole = theirs.fit(np.float64(rows), labels).predict_proba(rows)
    np.testing.assert_allclose(result.details["probes"][HOOK].predict_proba(np.float64(rows)), whole, atol=0.01)


@pytest.mark.parametrize(("count", "width"), [(200, 16), (40, 100)])
def test_a_regression_is_scikit_learns(tmp_path, count, width):
    random = np.random.default_rng(0)
    ages = 50 + 9 * random.normal(size=count + 30)
    rows = like_activations(random, ages[:, None] / 9, width)
    training = labelled(tmp_path / "acts", "a", rows[:count], age=ages[:count])
    test = labelled(tmp_path / "acts", "b", rows[count:], age=ages[count:])
    theirs = make_pipeline(StandardScaler(), Ridge(width / 8))
    result = ax.probe(training, label="age", regress=True, predictions=tmp_path / "held-out.csv")
    saved = pd.read_csv(tmp_path / "held-out.csv")
    expected = cross_val_predict(theirs, np.float64(rows[:count]), ages[:count], cv=PredefinedSplit(saved["fold"]))
    np.testing.assert_allclose(saved["prediction"], expected, rtol=1e-5)
    assert result.table["r2"][0] == pytest.approx(r2_score(ages[:count], expected), abs=1e-5)
    expected = theirs.fit(np.float64(rows[:count]), ages[:count]).predict(np.float64(rows[count:]))
    result = ax.probe(training, label="age", regress=True, test=test)
    assert result.table["r2"][0] == pytest.approx(r2_score(ages[count:], expected), abs=1e-5)
    np.testing.assert_allclose(result.details["probes"][HOOK].predict(np.float64(rows[count:])), expected, rtol=1e-5)
    assert ax.plot(result).axes[0].get_ylabel() == "Held-out R²"


def test_each_test_set_has_a_row_and_a_union_pools_them(tmp_path):
    training, rows, labels = planted(tmp_path, "a", shift=2)
    tests = [
        planted(tmp_path, name, shift=shift, seed=seed)
        for seed, (name, shift) in enumerate({"b": 2, "c": -2}.items(), 1)
    ]
    theirs = logistic(1).fit(rows, labels)
    result = ax.probe(training, label="label", test=[test for test, _, _ in tests])
    assert result.table[["dataset", "test"]].to_numpy().tolist() == [["a", "b"], ["a", "c"]]
    expected = [roc_auc_score(labels, theirs.decision_function(rows)) for _, rows, labels in tests]
    np.testing.assert_allclose(result.table["auc"], expected, atol=1e-3)
    assert "in c, what the probe has learnt goes with the opposite label" in result.notes[0]
    (line,) = ax.probe(training, label="label", test=ax.open_store(tmp_path)["b+c"]).records()
    assert (line["test"], line["rows"]) == ("b+c", 240)
    with pytest.raises(ax.ActstoreError, match="takes the place of cross-validation"):
        ax.probe(training, label="label", test=tests[0][0], folds=3)


def test_the_majority_is_the_test_sets(tmp_path):
    rows = np.random.default_rng(0).normal(size=(100, 4))
    training = labelled(tmp_path, "a", rows[:50], label=np.arange(50) < 40)
    test = labelled(tmp_path, "b", rows[50:], label=np.arange(50) < 15)
    assert ax.probe(training, label="label", test=test).table["majority"][0] == 0.7


def test_imported_rows_are_seen_if_their_values_were_trained_on(tmp_path):
    a, rows, labels = planted(tmp_path, "a", count=40, width=200, shift=0)
    b, other_rows, _ = planted(tmp_path, "b", count=40, width=200, shift=0, seed=1)
    assert a.record.fingerprint == b.record.fingerprint
    assert ax.probe(a, label="label", test=b).table["seen"][0] == 0
    (line,) = ax.probe(ax.open_store(tmp_path)["a+b"], label="label", test=b).records()
    assert (line["seen"], line["accuracy"], line["auc"], line["training_accuracy"]) == (40, None, None, 1)
    mixed = labelled(tmp_path, "c", np.vstack([rows[:10], other_rows[10:]]), label=labels)
    (line,) = ax.probe(a, label="label", test=mixed).records()
    expected = logistic(25).fit(rows, labels).score(other_rows[10:], labels[10:])
    assert (line["seen"], line["accuracy"], line["training_accuracy"]) == (10, expected, 1)


def test_rows_that_are_all_alike_give_chance_and_no_error(tmp_path):
    dataset = labelled(tmp_path, "a", np.ones((40, 100)), label=np.arange(40) % 2)
    assert ax.probe(dataset, label="label").table[["accuracy", "auc"]].to_numpy().tolist() == [[0.5, 0.5]]


def test_an_interval_below_chance_names_the_column_that_ties_the_folds(tmp_path):
    random, cities = np.random.default_rng(0), np.repeat(np.arange(100), 2)
    rows = random.normal(size=(100, 150))[cities] + 0.1 * random.normal(size=(200, 150))
    columns = {"label": np.arange(200) % 2, "city": cities, "id": np.arange(200), "batch": random.integers(3, size=200)}
    dataset = labelled(tmp_path, "a", rows, **columns)
    result = ax.probe(dataset, label="label")
    assert result.table["accuracy_high"][0] < 0.5
    assert result.table["tied_by"][0] == "city"
    assert "Use `group='city'`" in result.notes[-1]
    assert "tied_by" not in ax.probe(dataset, label="label", group="city").table


def test_each_head_has_the_probe_of_its_own_coordinates(store, stories, tmp_path):
    ax.extract_activations(store, name="stories", hooks="blocks.*.attn.hook_z")
    heads = store["stories"].select(hooks="blocks.*.attn.hook_z:*")
    table = ax.probe(heads, label="genre", predictions=tmp_path / "held-out.parquet").table
    assert table[["layer", "head"]].to_numpy().tolist() == [[layer, head] for layer in range(2) for head in range(4)]
    saved = pd.read_parquet(tmp_path / "held-out.parquet").query("layer == 1 and head == 2")
    rows = store["stories"].select(hooks="blocks.1.attn.hook_z", pool="mean").to_numpy("float64")[:, 16:24]
    split = PredefinedSplit(saved["fold"])
    expected = cross_val_predict(logistic(1), rows, stories["genre"], cv=split, method="decision_function")
    np.testing.assert_allclose(saved["score"], expected, atol=0.01)


def test_results_of_several_probes_are_drawn_as_a_transfer_matrix(tmp_path):
    shifts = {"a": 3, "b": 1, "c": -3}
    datasets = {name: planted(tmp_path, name, shift=shifts[name], seed=seed)[0] for seed, name in enumerate(shifts)}
    results, expected = [], np.zeros((3, 3))
    for row, (name, training) in enumerate(datasets.items()):
        results += [ax.probe(training, label="label", test=[datasets[other] for other in shifts if other != name])]
        results += [ax.probe(training, label="label")]
        expected[row] = np.insert(results[-2].table["accuracy"], row, results[-1].table["accuracy"][0])
    files = [tmp_path / f"{number}.{suffix}" for number, suffix in enumerate(["csv", "json", "parquet"] * 2)]
    for result, file in zip(results, files, strict=True):
        result.save(file)
    axes = ax.plot(files).axes[0]
    np.testing.assert_allclose(axes.images[0].get_array(), expected)
    assert [label.get_text() for label in (*axes.get_yticklabels(), *axes.get_xticklabels())] == [*"abcabc"]
    assert (axes.get_ylabel(), axes.get_xlabel()) == ("Trained on", "Tested on")


def spelled_apart(folder):
    rows = np.random.default_rng(0).standard_normal((2, 40, 4), np.float32)
    rows[:, ::2] += 9
    for some, name, column in zip(rows, "ab", ("Tense", "tense"), strict=True):
        metadata = {column: ["past", "now"] * 20, "rating": np.arange(40) / 7}
        ax.import_activations(folder, some, name=name, hook="blocks.0.hook_resid_post", model="x", metadata=metadata)
    return ax.open_store(folder)


def test_a_label_is_found_in_any_case_as_it_is_in_a_filter(tmp_path):
    store = spelled_apart(tmp_path)
    assert ax.probe(store["a"], label="tense", test=store["b"]).table["accuracy"].tolist() == [1]
    result = ax.probe([store["a"], store["b"]], label="TENSE")
    assert result.table[["rows", "accuracy"]].to_numpy().tolist() == [[80, 1]]
    assert "One probe was trained on a, b together. To compare them, probe each." in result.notes


def test_a_label_of_many_fractions_asks_for_a_regression(tmp_path):
    with pytest.raises(ax.ActstoreError, match=r"40 different fractions.* add `regress=True`"):
        ax.probe(spelled_apart(tmp_path)["a"], label="rating")
