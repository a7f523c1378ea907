import tracemalloc

import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore import analyze
from actstore.commands import COMMANDS
from tests import oracles
from tests.classifiers.arrays import HOOK, along_the_first, labelled

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}|{% endfor %}"


@pytest.fixture
def vector(store):
    store.vectors["v"] = analyze.feature_vector(store["stories[genre = 'fantasy']"].select(layers=1))
    return store.vectors["v"]


def test_a_text_that_was_split_has_one_score_and_windows_stay_apart(store, stories, vector, tiny):
    texts = [(text + " ") * 7 for text in stories["text"][:10]]
    table = stories[:10].assign(text=texts)
    tokens = [
        oracles.rows(tiny, [text[start : start + 63] for start in range(0, len(text), 63)], HOOK) for text in texts
    ]
    expected = [np.concatenate([rows[1:] for rows in pieces]).mean(axis=0) @ vector[HOOK] for pieces in tokens]
    for keep in ("all", "mean"):
        ax.extract_activations(store, table, name=keep, keep=keep, layers=1, dtype="float32", shard_rows=64)
        np.testing.assert_allclose(ax.classify(vector, store[keep]).table["score"], expected, rtol=1e-4)
        assert ax.classify(vector, store[keep], positive="genre = 'fantasy'").table["rows"][0] == 10
        assert ax.classify(vector, store[keep]).table["text"].tolist() == texts
        assert ax.probe(store[keep], label="genre").table["rows"][0] == 10
    np.testing.assert_allclose(ax.classify(vector, text=texts).table["score"], expected, rtol=1e-4)
    highest = [max((rows[1:] @ vector[HOOK]).max() for rows in pieces) for pieces in tokens]
    np.testing.assert_allclose(ax.classify(vector, text=texts, pool="max").table["score"], highest, rtol=1e-4)
    ax.extract_activations(store, table, name="windows", window=33, layers=1)
    assert len(ax.classify(vector, store["windows"])) == sum(len(text) // 32 for text in texts)


def test_split_texts_that_share_only_a_piece_are_different_texts(store):
    texts = ["a" * 63 + "one", "a" * 63 + "two", "b" * 63 + "one"]
    ax.extract_activations(store, texts, name="long", layers=1, shard_rows=64)
    vector = analyze.feature_vector(store["long[document = 0]"])
    assert ax.classify(vector, store["long"]).table["seen"].tolist() == [True, False, False]


def test_texts_that_have_no_token_to_score_are_counted(store, vector):
    ax.extract_activations(store, ["a", "elf", "b", "goal", "c"], name="short", no_bos=True, keep="last", layers=1)
    result = ax.classify(vector, store["short[text != 'c']"])
    assert result.table["text"].tolist() == ["elf", "goal"]
    assert result.notes[0].startswith("Left out 2 of the 4 texts")


def test_a_text_is_a_text_even_if_a_folder_has_its_name(vector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sports").mkdir()
    (tmp_path / "sports" / "one.txt").write_text("a goal")
    assert ax.classify(vector, text="sports").table["text"].tolist() == ["sports"]
    assert ax.classify(vector, text="notes.txt").table["text"].tolist() == ["notes.txt"]


@pytest.mark.parametrize(
    "options",
    [{"where": "genre = 'sports' AND position > 2"}, {"sample": 5, "seed": 3}, {"where": "sequence > 9", "sample": 5}],
)
def test_new_texts_are_filtered_and_sampled_as_stored_ones_are(store, stories, vector, tmp_path, options):
    stories.to_csv(tmp_path / "new.csv", index=False)
    given = {"store": store.location, "vector": "v", **options}
    stored = COMMANDS["classify"].run({**given, "datasets": "stories"}).table
    new = COMMANDS["classify"].run({**given, "inputs": str(tmp_path / "new.csv")}).table
    assert len(new) == options.get("sample", 12)
    assert new["text"].tolist() == stored["text"].tolist()
    np.testing.assert_allclose(new["score"], stored["score"], rtol=1e-4)


def test_a_filter_of_new_texts_must_name_their_columns(stories, vector):
    with pytest.raises(ax.ActstoreError, match="no column 'gnere'"):
        ax.classify(vector, inputs=stories, where="gnere = 'sports'")


def test_a_probe_of_replies_decides_on_the_replies_of_new_conversations(store, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    table = pd.DataFrame({"q": [f"Q{n}?" for n in range(10)], "a": [f"{['no', 'yes'][n % 2]} {n}" for n in range(10)]})
    how = {"text_column": "q", "reply_column": "a", "system": "Be kind.", "chat_template": tmp_path / "chat.jinja"}
    ax.extract_activations(store, table.assign(label=[0, 1] * 5), name="chats", layers=1, dtype="float32", **how)
    replies = store["chats[role = 'assistant']"]
    ax.probe(replies, label="label", save="probe")
    stored = ax.classify(store.vectors["probe"], replies).table
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in table.to_numpy()]
    for inputs in (table, ({"messages": chat} for chat in chats)):
        new = ax.classify(store.vectors["probe"], inputs=inputs).table
        np.testing.assert_allclose(new["score"], stored["score"], rtol=1e-4, atol=1e-4)
        assert new["positive"].tolist() == [False, True] * 5
    turns = ax.classify(2 * store.vectors["probe"], store["chats"], per="turn")
    np.testing.assert_allclose(turns.table.query("turn == 2")["score"], 2 * stored["score"], rtol=1e-4, atol=1e-4)
    (line,) = ax.classify(2 * store.vectors["probe"], store["chats"], per="turn", positive="role = 'user'").records()
    assert (line["rows"], line["positives"]) == (30, 10)


def test_saved_scores_keep_the_users_columns(tmp_path):
    ids = [10**18 + 1, 10**18 + 2]
    a = labelled(tmp_path / "acts", "a", np.eye(8)[:2], id=ids, score=["x", "y"], positive=[5, 6], kind=[1, 2])
    b = labelled(tmp_path / "acts", "b", np.eye(8)[2:3], kind=["other"])
    ax.classify(along_the_first(a), [a, b]).save(tmp_path / "scores.parquet")
    saved = pd.read_parquet(tmp_path / "scores.parquet", dtype_backend="pyarrow")
    assert saved["id"][:2].tolist() == ids
    assert (saved["score"].tolist(), saved["input_score"][:2].tolist()) == ([1, 0, 0], ["x", "y"])
    assert (saved["input_positive"][:2].tolist(), saved["kind"].tolist()) == ([5, 6], ["1", "2", "other"])


def test_memory_holds_no_copy_of_the_texts(tmp_path):
    texts = [f"{number} " + "word " * 4000 for number in range(1000)]
    rows = np.random.default_rng(0).normal(size=(1000, 8))
    dataset = labelled(tmp_path, "long", rows, text=texts, label=np.arange(1000) % 2)
    vector = analyze.feature_vector(dataset.select(where="sequence < 500"))
    ax.classify(vector, dataset.select(sample=9), positive="label = 1")  # so that nothing is left to import
    ax.probe(dataset.select(sample=30), label="label")
    tracemalloc.start()
    ax.probe(dataset, label="label")
    ax.classify(vector, dataset, positive="label = 1")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(map(len, texts)) / 3
