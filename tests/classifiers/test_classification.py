import numpy as np
import pytest
from hypothesis import given, strategies as st

import actstore as ax
from actstore import analyze
from actstore.classifiers.cuts import best_threshold
from tests import oracles
from tests.classifiers.arrays import labelled

HOOK, FANTASY = "blocks.1.hook_resid_post", "genre = 'fantasy'"


@pytest.fixture
def vector(store):
    training = store["stories[split = 'train']"]
    return analyze.feature_vector(training.select(where=FANTASY), baseline=training)


def expected_scores(tiny, texts, vector, pool="mean"):
    rows = oracles.rows(tiny, texts, HOOK)
    return np.array([(text[1:].mean(axis=0) if pool == "mean" else text[-1]) @ vector[HOOK] for text in rows])


@pytest.mark.parametrize("pool", [None, "last"])
def test_a_score_is_the_pooled_row_times_the_vector_stored_or_not(store, stories, vector, tiny, pool):
    expected = expected_scores(tiny, stories["text"], vector, pool or "mean")
    stored = ax.classify(vector, store["stories"], layers=1, pool=pool).table
    new = ax.classify(vector, text=stories["text"].tolist(), layers=1, pool=pool).table
    for table in (stored, new):
        np.testing.assert_allclose(table["score"], expected, rtol=1e-4, atol=1e-3)
        assert table["text"].tolist() == stories["text"].tolist()
    assert list(store) == ["stories"]


def test_auc_is_the_share_of_pairs_in_the_right_order(store, stories, vector, tiny):
    scores, labels = expected_scores(tiny, stories["text"], vector), np.arange(24) % 3 == 0
    table = ax.classify(vector, store["stories"], positive="sequence % 3 = 0", layers=1).table
    for column, some in {"training_auc": slice(16), "auc": slice(16, 24)}.items():
        positives, negatives = scores[some][labels[some]], scores[some][~labels[some]]
        assert table[column][0] == pytest.approx(np.mean(positives[:, None] > negatives))
    assert table["training_accuracy"][0] == np.mean((scores >= table["threshold"][0]) == labels)


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans())))
def test_no_threshold_between_scores_beats_the_best(pairs):
    scores, labels = map(np.array, zip((0, True), (1, False), *pairs, strict=True))

    def balanced(threshold):
        return np.mean(scores[labels] >= threshold) + np.mean(scores[~labels] < threshold)

    assert balanced(best_threshold(scores, labels)) == pytest.approx(max(map(balanced, np.unique(scores)[1:])))


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_a_saved_threshold_brings_its_hooks_and_pooling(store, stories, vector, tiny, tmp_path, suffix):
    chosen = ax.classify(vector, store["stories[split = 'train']"], positive=FANTASY, layers=1, pool="last")
    chosen.save(file := tmp_path / f"thresholds.{suffix}")
    expected = expected_scores(tiny, stories["text"], vector, "last") >= chosen.table["threshold"][0]
    for given_texts in ({"datasets": store["stories"]}, {"text": stories["text"].tolist()}):
        assert ax.classify(vector, **given_texts, threshold=file).table["positive"].tolist() == expected.tolist()
    with pytest.raises(ax.ActstoreError, match="with pool last, not mean"):
        ax.classify(vector, store["stories"], threshold=file, pool="mean")
    with pytest.raises(ax.ActstoreError, match="another vector"):
        ax.classify(2 * vector, store["stories"], threshold=file)
    with pytest.raises(ax.ActstoreError, match="another vector"):
        ax.classify(-vector, store["stories"], threshold=file)


def test_texts_that_the_vector_saw_are_pointed_out_under_any_name(store, stories, vector):
    held_out = ax.classify(vector, store["stories[split = 'test']"], positive=FANTASY)
    assert held_out.table["seen"].max() == 0
    assert held_out.table["training_auc"].isna().all()
    ax.extract_activations(store.location, stories[12:], name="copy")
    leaky = ax.classify(vector, store["copy"], positive=FANTASY)
    assert leaky.table["seen"].min() == 4
    assert leaky.table["auc"].tolist() == held_out.table["auc"].tolist()
    assert ax.classify(vector, text=[stories["text"][0], "new"], layers=1).table["seen"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive": "true"}, "All of the 24 texts"),
        ({"positive": "genre = 'horror'"}, "None of the 24 texts"),
        ({"text": "a"}, "one thing to score"),
        ({"layers": 1}, "The vector has no resid_post 1"),
        ({"device": "cpu"}, "without running a model"),
        ({"seed": 1}, "only decides which texts"),
        ({"fpr": 0.1}, "chooses a threshold"),
        ({"fpr": 0.05, "positive": FANTASY}, "at least 20 negative texts, and stories has 12"),
    ],
)
def test_mistakes_are_explained(store, vector, options, message):
    with pytest.raises(ax.ActstoreError, match=message):
        ax.classify(vector.select(layers=0), store["stories"], **options)


def test_a_probe_on_a_test_set_is_scikit_learns(tmp_path):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score

    random = np.random.default_rng(0)
    labels = random.choice(3, 300, p=[0.5, 0.3, 0.2])
    rows, names = np.eye(5)[labels] + random.normal(size=(300, 5)), np.array(["a", "b", "c"])[labels]
    training, test = (
        labelled(tmp_path, n, rows[s], kind=names[s]) for n, s in (("x", slice(200)), ("y", slice(200, 300)))
    )
    scaled = (rows - rows[:200].mean(axis=0)) / rows[:200].std(axis=0)
    theirs = LogisticRegression(C=0.5).fit(scaled[:200], labels[:200])
    (line,) = ax.probe(training, label="kind", test=test, regularization=2).records()
    assert line["accuracy"] == theirs.score(scaled[200:], labels[200:])
    assert line["auc"] == pytest.approx(
        roc_auc_score(labels[200:], theirs.predict_proba(scaled[200:]), multi_class="ovr"), abs=1e-3
    )
    assert (line["majority"], line["seen"]) == (np.bincount(labels[200:]).max() / 100, 0)


def test_groups_and_copies_stay_on_one_side(tmp_path):
    random, groups = np.random.default_rng(0), np.repeat(np.arange(60), 4)
    rows, labels = random.normal(size=(60, 100))[groups], groups % 2  # only memory can tell a label
    near = rows + 0.01 * random.normal(size=rows.shape)
    related = labelled(tmp_path, "related", near, label=labels, city=groups)
    copies = labelled(tmp_path, "copies", near, label=labels, text=groups.astype(str))
    assert ax.probe(related, label="label", regularization=1).table["accuracy"][0] > 0.95
    assert ax.probe(related, label="label", regularization=1, group="city").table["accuracy"][0] < 0.7
    for same in (copies, labelled(tmp_path, "equal", rows, label=labels)):
        assert ax.probe(same, label="label", regularization=1).table["accuracy"][0] < 0.7


def test_a_probe_says_when_it_was_tested_on_its_own_texts(store):
    result = ax.probe(store["stories[sequence < 18]"], label="genre", test=store["stories[split = 'test']"])
    assert "2 of the 8 scored rows share a text" in result.notes[0]


def test_a_probe_tells_datasets_apart(store):
    table = ax.probe([store[f"stories[{FANTASY}]"], store[f"stories[NOT {FANTASY}]"]], label="dataset").table
    assert table["auc"].min() > 0.9


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (f"stories[{FANTASY}]", {"label": "genre"}, r"1 class \(fantasy\)"),
        ("stories", {"label": "gnere"}, "Did you mean 'genre'"),
        ("stories", {"label": "genre", "group": "genre"}, "too few groups"),
        ("stories", {"label": "position"}, "Add `tokens=True`"),
        ("stories", {"label": "genre", "regress": True}, "needs a column of numbers"),
        ("stories", {"label": "genre", "overwrite": True}, "replaces a saved probe"),
        ("stories", {"label": "genre", "predictions": "p.txt"}, "Cannot tell the format"),
    ],
)
def test_labels_that_cannot_be_probed_are_explained(store, dataset, options, message):
    with pytest.raises(ax.ActstoreError, match=message):
        ax.probe(store[dataset], **options)


@pytest.mark.parametrize("width", [2, 16])
def test_a_narrow_probe_finds_a_rare_class(tmp_path, width):
    labels = np.arange(100) < 20
    rows = np.random.default_rng(0).normal(size=(100, width)) + 10 * np.outer(labels, np.eye(width)[0])
    hook = "blocks.0.hook_resid_post"
    ax.import_activations(tmp_path / "planted", rows, name="a", hook=hook, model="m", metadata={"label": labels})
    assert ax.probe(ax.open_store(tmp_path / "planted")["a"], label="label").table["accuracy"][0] == 1


def test_a_probes_test_set_is_pooled_as_its_training_set(store):
    training, test = store["stories[split = 'train']"].select(pool="last"), store["stories[split = 'test']"]
    found = [ax.probe(training, label="genre", test=some).table for some in (test, test.select(pool="last"))]
    assert found[0].equals(found[1])


def test_a_vector_of_last_tokens_scores_last_tokens(store, stories, tiny):
    vector = analyze.feature_vector(store["stories"].select(pool="last", layers=1))
    expected = expected_scores(tiny, stories["text"], vector, "last")
    for given_texts in ({"datasets": store["stories"]}, {"text": stories["text"].tolist()}):
        np.testing.assert_allclose(ax.classify(vector, **given_texts).table["score"], expected, rtol=1e-4, atol=1e-3)


def test_a_missing_label_is_explained(store, stories):
    ax.extract_activations(store, stories.assign(genre=[None, *stories["genre"][1:]]), name="gappy", layers=1)
    with pytest.raises(ax.ActstoreError, match="'genre' is empty in 1 rows"):
        ax.probe(store["gappy"], label="genre")


def test_new_texts_are_prepared_as_the_vectors_were(store, stories, tiny):
    ax.extract_activations(store, stories, name="cut", strip=True, max_tokens=9, template="Q{text}", layers=1)
    vector = analyze.feature_vector(store["cut"])
    result = ax.classify(vector, text="  a wizard and a dragon ")
    np.testing.assert_allclose(result.table["score"], expected_scores(tiny, ["Qa wizar"], vector), rtol=1e-4)
    assert "`template='Q{text}'` `strip=True` `max_tokens=9`" in result.notes[0]


def test_a_source_that_is_gone_is_named_once(store, stories, vector):
    ax.extract_activations(store, stories[:4], name="few")
    ax.remove(store, "stories")
    result = ax.classify(vector, store["few"])
    assert result.notes[0].endswith("that it was made from (stories).")
    assert result.table["seen"].isna().all()


@pytest.mark.parametrize(
    "view", [{}, {"pool": "last"}, {"pool": "max"}, {"center_rows": True, "keep_first": True}, {"sample": 14}]
)
def test_a_saved_probe_makes_the_probes_own_decisions(store, stories, view):
    ax.extract_activations(store, stories.assign(odd=np.arange(24) % 3 == 0), name="odd", dtype="float32")
    result = ax.probe(store["odd[split = 'train']"].select(**view), label="odd", regularization=0.1, save="p")
    rows = store["odd"].select(hooks=HOOK, **{"pool": "mean", **view, "sample": None}).to_numpy()
    logits = result.details["probes"][HOOK].decision_function(rows)
    table = ax.classify(store.vectors["p"], store["odd"], layers=1).table
    np.testing.assert_allclose(table["score"] - table["threshold"], logits, atol=1e-3)
    assert table["positive"].tolist() == (logits > 0).tolist()
    assert table["seen"].sum() == view.get("sample", 16)
    new = ax.classify(store.vectors["p"], text=stories["text"].tolist(), layers=1).table
    assert new["positive"].tolist() == table["positive"].tolist()
    assert "positive" not in ax.classify(-store.vectors["p"], store["odd"]).table


def test_a_saved_probe_names_its_classes_and_needs_two(store):
    ax.probe(store["stories"], label="genre", save="p")
    assert (
        store.vectors["p"].origin
        == """probe(stories["genre" = 'sports'] (mean) - stories["genre" = 'fantasy'] (mean))"""
    )
    with pytest.raises(ax.ActstoreError, match="needs two classes"):
        ax.probe(store["stories"], label="token", tokens=True, save="q")


@pytest.fixture
def partly_labelled(tmp_path):
    """Each text's one value is its score. The unlabelled ones score highest."""
    tables = {
        "news": {"Tense": ["past", "now", "past", "now", None, None], "flagged": [True, None, True, None, None, None]},
        "web": {"other": range(6)},
    }
    for number, (name, table) in enumerate(tables.items()):
        rows = np.array([[3], [1], [4], [2], [5], [6]], np.float32) - 10 * number
        ax.import_activations(tmp_path, rows, name=name, hook=HOOK, model="made-up", metadata=table)
    store = ax.open_store(tmp_path)
    return store, ax.Vector({HOOK: np.ones(1)}, store.model)


@pytest.mark.parametrize(
    ("dataset", "positive", "rows", "auc"),
    [
        ("news", "tense = 'past'", 4, 1),
        ("news", "(tense = 'past') IS TRUE", 6, 0.5),
        ("news", "flagged", 6, 0.5),
        ("news+web", "tense = 'past' -- a comment", 10, 1),
        ("news[tense IS NOT NULL]", "tense = 'past'", 4, 1),
    ],
)
def test_texts_without_a_label_are_left_out_where_others_are_negative(partly_labelled, dataset, positive, rows, auc):
    store, vector = partly_labelled
    result = ax.classify(vector, store[dataset], positive=positive)
    assert result.table[["dataset", "rows", "auc"]].to_numpy().tolist() == [[dataset, rows, auc]]
    assert any(note.startswith("Left out 2 of the") for note in result.notes) == (rows < len(store[dataset]))
