"""A token takes the label of the word or span that holds its first character that is not white space."""

import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

import actstore as ax
from actstore.extract.plan.cutting import Cutting
from actstore.extract.plan.planning import plan_corpus
from actstore.extract.plan.rendering import Form
from actstore.extract.plan.sequences import Sequencer
from actstore.inputs import Corpus
from actstore.models.model import find_model

BOS = "<|endoftext|>"
WORDS = st.lists(st.sampled_from(["a", "Oslo", "図", "é."]), min_size=1, max_size=20)


def planned(model, records, cutting=None, **form):
    sequencer = Sequencer(model, cutting or Cutting(), Form(token_labels="tags", **form), "texts")
    with plan_corpus(
        Corpus(records, token_labels="tags", template=form.get("template")), sequencer, per_token=True
    ) as (plan, _):
        return pa.concat_tables(plan.parts(1 << 20)).to_pylist() if plan.sequences else []


@given(st.lists(WORDS, min_size=1, max_size=3), st.sampled_from([{}, {"max_tokens": 7}, {"window": 3}]), st.data())
def test_labels_follow_their_tokens_however_the_text_is_framed_and_cut(tiny, sentences, cutting, data):
    before = data.draw(st.sampled_from(["", "Q: ", BOS]))
    records = [{"tokens": words, "tags": list(range(len(words)))} for words in sentences]
    for row in planned(find_model(tiny), records, Cutting(**cutting), template=before + "{text}!"):
        labels = [None] * len(before.removeprefix(BOS))  # a token is a byte
        for number, word in enumerate(sentences[row["document"]]):
            labels += [number] * len(word.encode()) + [None]
        assert row["tokens:tags"] == [None, *labels[row["token_offset"] :][: row["token_count"] - 1]]


def test_labels_survive_the_chunks_of_a_long_text(tiny, monkeypatch):
    monkeypatch.setattr("actstore.extract.plan.tokens.CHUNK_CHARACTERS", 256)
    monkeypatch.setattr("actstore.extract.plan.tokens.OVERLAP_CHARACTERS", 64)
    records = [{"tokens": ["ab"] * 400, "tags": list(range(400))}]
    expected = [label for number in range(400) for label in (number, number, None)][:-1]
    for cutting, kept in [(Cutting(), 1199), (Cutting(max_tokens=900), 899)]:
        rows = planned(find_model(tiny), records, cutting)
        assert [label for row in rows for label in row["tokens:tags"][1:]] == expected[:kept]


def test_labels_are_placed_inside_a_chat(tiny):
    written = "{% for m in messages %}a {{ m.content | trim }}.{% endfor %}"
    records = [{"text": " a b", "tags": [[1, 2, True], [3, 4, False]]}]
    (row,) = planned(find_model(tiny), records, chat=True, system="a", chat_template=written)
    assert row["tokens:tags"] == [*[None] * 6, True, None, False, None]


@pytest.mark.model
@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m"])  # the second trims spaces from its offsets
def test_a_token_that_starts_with_a_space_has_its_words_label(name):
    model, text = find_model(name), "We flew from New York\nto Lillehammer."
    spans = [{"start": 13, "end": 21, "label": "a"}, {"start": 25.0, "end": 36.0, "label": "b"}]
    (row,) = planned(model, [{"text": text, "tags": spans}])
    pairs = list(zip(row["token_ids"], row["tokens:tags"], strict=True))
    spelled = {label: model.decode([token for token, its in pairs if its == label]) for label in ("a", "b", None)}
    assert spelled == {"a": " New York", "b": " Lillehammer", None: f"{BOS}We flew from\nto."}


def test_labels_work_in_filters_and_in_pooling(tmp_path, tiny):
    records = [{"tokens": ["an", "elf"], "tags": ["DET", "NOUN"], "n": 1}, {"tokens": ["go"], "tags": ["VERB"], "n": 2}]
    ax.extract_activations(tmp_path, records, name="a", model=tiny, token_labels="tags", shard_rows=4)
    ax.extract_activations(tmp_path, records, name="b", token_labels="tags", keep="last", where="tags <> 'NOUN'")
    store = ax.open_store(tmp_path)
    assert "".join(store["a[tags = 'NOUN' OR n = 2 AND tags IS NOT NULL]"].rows.token) == "elfgo"
    assert store["b"].rows[["token", "tags", "text"]].to_numpy().tolist() == [
        ["n", "DET", "an elf"],
        ["o", "VERB", "go"],
    ]
