"""From texts to sequences, against a plain loop."""

import threading

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st
from transformers import AutoTokenizer

import actstore as ax
from actstore.errors import UsageError
from actstore.extract.plan.cutting import Cutting
from actstore.extract.plan.planning import plan_corpus
from actstore.extract.plan.plans import make_plan
from actstore.extract.plan.rendering import Form
from actstore.extract.plan.sequences import Sequencer
from actstore.inputs import Corpus
from actstore.models.model import find_model
from tests import oracles

BOS, HOOK = "<|endoftext|>", "blocks.1.hook_resid_post"
TEXTS = st.lists(st.text("ab1.", min_size=1, max_size=150), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def model(tiny):
    return find_model(tiny)


def planning(model, inputs, template=None, **cutting):
    corpus = Corpus(inputs, template=template)
    corpus.read_batch()
    return plan_corpus(corpus, Sequencer(model, Cutting(**cutting), Form(template), corpus.kind), per_token=True)


def ranges(length, room, window, windows_per_text):
    if not window:
        return [range(start, min(start + room, length)) for start in range(0, length, room)]
    starts = range(0, length - room + 1, room)
    if windows_per_text and starts:
        starts = np.linspace(0, length - room, min(windows_per_text, length - room + 1)).round().astype(int)
    return [range(start, start + room) for start in starts]


@settings(max_examples=60)
@given(TEXTS, st.data())
def test_sequences_are_those_of_a_plain_loop(model, texts, data):
    no_bos, max_tokens = data.draw(st.booleans()), data.draw(st.none() | st.integers(2, 99) | st.just(2**62))
    window = data.draw(st.none() | st.integers(2, 64))
    per_text = window and data.draw(st.none() | st.integers(1, 9) | st.just(2**62))
    lead = "" if no_bos else data.draw(st.sampled_from(["", BOS]))
    expected, dropped, bos = [], 0, [] if no_bos else [256]
    for number, text in enumerate(texts):
        length = min(len(text), (max_tokens or 999) - len(bos))
        kept = ranges(length, (window or 64) - len(bos), window, per_text)
        dropped += len(text) - len(set().union(*kept))
        for span in kept:
            piece = text[span.start : span.stop]
            ids = bos + [model.tokenizer.token_to_id(character) for character in piece]
            expected.append((number, span.start, piece if span.start else lead + piece, ids, f"n{number}"))
    records = [{"text": lead + text, "name": f"n{number}"} for number, text in enumerate(texts)]
    cutting = {"no_bos": no_bos, "max_tokens": max_tokens, "window": window, "windows_per_text": per_text}
    with planning(model, records, **cutting) as (plan, counts):
        rows = pa.concat_tables(plan.parts(50)).to_pylist() if plan.sequences else []
    names = ("document", "token_offset", "text", "token_ids", "name")
    assert [tuple(map(row.get, names)) for row in rows] == expected
    assert counts["dropped_tokens"] == dropped


@settings(max_examples=8)
@given(TEXTS, TEXTS, st.integers(3, 200))
def test_a_texts_rows_depend_on_neither_its_neighbours_nor_the_shard_size(tmp_path_factory, tiny, before, after, rows):
    text, store = "an elf, a goal", tmp_path_factory.mktemp("acts")
    how = {"model": tiny, "hooks": HOOK, "dtype": "float32", "shard_rows": rows * 4}
    ax.extract_activations(store, iter([*before, text, *after]), name="a", **how)
    values = ax.open_store(store)[f"a[document = {len(before)}]"].to_numpy()
    assert oracles.row_error(values, oracles.rows(tiny, [text], HOOK)[0]) < 1e-4


@pytest.mark.model
@pytest.mark.parametrize("no_bos", [False, True])
def test_an_encoders_sequences_have_its_own_special_tokens_once(no_bos):
    bert, texts = (
        find_model("google-bert/bert-base-uncased"),
        ["A café.", "[CLS] A café. [SEP]", "one two three four five"],
    )
    with planning(bert, texts, no_bos=no_bos, max_tokens=6) as (plan, _):
        (part,) = plan.parts(100)
    expected = AutoTokenizer.from_pretrained(bert.folder)([texts[0], texts[0], texts[2]], truncation=True, max_length=6)
    assert part["token_ids"].to_pylist() == expected["input_ids"]


def test_batches_keep_their_order_however_the_threads_finish(model, monkeypatch):
    monkeypatch.setattr("actstore.extract.plan.sequences._GROUP_CHARACTERS", 700)
    monkeypatch.setattr("actstore.extract.plan.sequences._TABLE_TOKENS", 300)
    table = pa.table({"text": [str(number) for number in range(5_500)], "n": range(5_500)})
    for template in ("{text}", "{text}={n}"):
        with planning(model, table, template=template) as (plan, _):
            rows = pa.concat_tables(plan.parts(1_000)).to_pydict()
        assert rows["text"] == [template.format(text=number, n=number) for number in range(5_500)]
        assert rows["document"] == rows["n"] == list(range(5_500))


def test_texts_are_tokenised_while_the_input_is_still_being_read(model, monkeypatch):
    monkeypatch.setattr(Sequencer, "__call__", lambda *_: tokenising.set() or [])
    tokenising, threads = threading.Event(), threading.active_count()

    def texts():
        yield from ["a"] * 2_500
        assert tokenising.wait(60)
        yield 3

    with pytest.raises(UsageError, match="item 2500"), planning(model, texts()):
        pass
    assert threading.active_count() <= threads + 1  # the progress bars' own may have started


def test_a_long_column_is_held_once_for_all_the_windows_of_its_document(model):
    note = "é" * 50_000
    with planning(model, [{"text": "ab" * 500, "note": note}], window=3) as (plan, _):
        (part,) = plan.parts(10_000)
        assert (len(part), part["note"][499].as_py()) == (500, note)
        assert part.get_total_buffer_size() < 200_000
        with make_plan([(part.drop_columns(["sequence", "first_row"]), {"note": part["note"]})], True) as copied:
            assert copied.digests == plan.digests
