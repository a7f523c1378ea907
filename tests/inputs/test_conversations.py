"""Conversations and token labels, as people save them."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from actstore.errors import UsageError, speaking_to
from actstore.inputs import Corpus, Structured

CHAT = [{"role": "user", "content": 'It\'s "me".\nHi'}, {"role": "assistant", "content": "Hello."}]
SHARED = [{"from": "human", "value": CHAT[0]["content"]}, {"from": "gpt", "value": "Hello.", "weight": None}]
WORDS, TAGS = ["New", "York", "sleeps"], ["city", "city", "verb"]


def documents(inputs, **options):
    return [Structured.decode(held) for batch in Corpus(inputs, **options) for held in batch.texts.to_pylist()]


def as_csv(**columns):
    return pd.DataFrame([columns]).to_csv(index=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"persona": "kind", "messages": CHAT})),
        ("a.jsonl", json.dumps({"messages": []}) + "\n" + json.dumps({"messages": CHAT, "rejected": SHARED})),
        ("a.json", json.dumps([{"id": "c", "conversations": SHARED}], indent=1)),
        ("a.json", json.dumps({"id": "c", "messages": CHAT})),
        ("a.json", json.dumps([CHAT])),
        ("a.jsonl", json.dumps(CHAT) + "\nnull\n"),
        ("a.jsonl", json.dumps({"dialogue": [{**message, "role": message["role"].title()} for message in CHAT]})),
        (
            "a.jsonl",
            json.dumps({"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]}),
        ),
        ("a.csv", as_csv(persona="kind", messages=CHAT)),
        ("a.csv", as_csv(persona="kind", messages=json.dumps(SHARED))),
        ("a.parquet", pd.DataFrame([{"persona": "kind", "messages": SHARED}]).to_parquet()),
        ("a.parquet", pd.DataFrame([{"persona": "kind", "messages": json.dumps(CHAT)}]).to_parquet()),
    ],
    ids=lambda value: value if value in ("a.json", "a.jsonl", "a.csv", "a.parquet") else "",
)
def test_a_conversation_is_found_however_it_is_saved(write, name, content):
    assert documents(write(name, content)) == [Structured(messages=CHAT)]


@pytest.mark.parametrize(
    "wrap", [list, pd.DataFrame, pa.Table.from_pylist, lambda _: [CHAT], lambda _: {"messages": [CHAT]}]
)
def test_conversations_come_from_python(wrap):
    assert documents(wrap([{"messages": CHAT}])) == [Structured(messages=CHAT)]


def test_a_column_of_texts_may_hold_what_looks_like_messages(read):
    assert read([{"text": json.dumps(CHAT)}])["texts"] == [json.dumps(CHAT)]


def test_a_tool_call_needs_no_content():
    messages = [CHAT[0], {"role": "assistant", "tool_calls": [{"name": "add"}]}, {"role": "tool", "content": "3"}]
    assert documents([messages])[0].messages == messages


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_prompt_and_its_completion_are_one_conversation(write, name):
    frame = pd.DataFrame([{"prompt": CHAT[:1], "completion": CHAT[1:]}])
    saved = {"a.jsonl": frame.to_json(orient="records", lines=True), "a.csv": frame.to_csv(index=False)}
    path = write(name, saved.get(name) or frame.to_parquet())
    assert documents(path) == [Structured(messages=CHAT)]
    assert documents(path, text_column="prompt") == [Structured(messages=CHAT[:1])]


def test_tools_do_not_gain_the_fields_that_arrow_fills_in(write):
    tools = [[{"name": "add", "takes": {"n": "number"}}], [{"name": "find", "takes": {"word": "string"}}], None]
    records = [{"messages": CHAT, "tools": own} for own in tools]
    expected = [{"tools": tools[0]}, {"tools": tools[1]}, {}]
    spelled = pd.DataFrame({"messages": [CHAT] * 3, "tools": [own and json.dumps(own) for own in tools]})
    parquet = write("a.parquet", pd.DataFrame(records).to_parquet())
    for source in (records, pa.Table.from_pylist(records), parquet, write("a.csv", spelled.to_csv(index=False))):
        assert [item.arguments for item in documents(source)] == expected


@pytest.mark.parametrize("label", ["hammer", ["saw"], True, 2])
def test_a_column_of_tools_that_defines_none_is_a_label(label):
    assert documents([{"messages": CHAT, "tools": label}]) == [Structured(messages=CHAT)]


def test_a_reply_is_kept_as_it_was_written_even_if_its_column_is_not(write):
    table = write("a.csv", "question,answer,n\nAgent?,007,1\nPrice?,1.50,2\nWell?,,3\n")
    got = documents(table, reply_column="Answer", columns=["n"])
    assert [item.text for item in got] == ["Agent?", "Price?", "Well?"]
    assert [[message["content"] for message in item.messages] for item in got] == [["007"], ["1.50"], []]
    assert documents([{"prompt": CHAT[:1], "completion": CHAT[1:]}], reply_column="completion")[0].messages == CHAT


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"id": "a", "tokens": WORDS, "lemmas": WORDS, "tags": TAGS})),
        ("a.jsonl", json.dumps({"text": " ".join(WORDS), "tags": " ".join(TAGS)})),
        ("a.jsonl", json.dumps({"text": " ".join(WORDS), "tags": [[9, 15, "verb"], [0, 3, "city"], [4, 8, "city"]]})),
        ("a.csv", as_csv(tokens=WORDS, tags=TAGS)),
        ("a.parquet", pd.DataFrame([{"words": WORDS, "tags": TAGS}]).to_parquet()),
    ],
    ids=lambda value: value if value in ("a.jsonl", "a.csv", "a.parquet") else "",
)
def test_tags_are_found_however_they_are_saved(write, name, content):
    spans = [[0, 3, "city"], [4, 8, "city"], [9, 15, "verb"]]
    assert documents(write(name, content), token_labels="tags") == [Structured("New York sleeps", spans=spans)]


def test_spans_move_with_a_text_that_is_stripped():
    record = {"text": "  Oslo ", "spans": [{"start": 1, "end": 7, "label": "city"}]}
    assert documents([record], token_labels="spans", strip=True) == [Structured("Oslo", spans=[[0, 4, "city"]])]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"messages": [{"role": 3, "content": "a"}]}, {}, "item 0, message 0: the role is 3"),
        ({"messages": CHAT, "chat_template_kwargs": "off"}, {}, "'chat_template_kwargs' is 'off'. Give an object"),
        ({"messages": CHAT, "tools": '[{"name": '}, {}, "'tools' is .* not a list in JSON"),
        ({"text": "a", "s": "b"}, {"system_column": "system"}, "no column 'system', which --system-column names"),
        ({"messages": [CHAT[0], {"role": "user", "content": 3}]}, {}, "message 1: the content is 3, which is not text"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "which is not text"),
        ({"messages": [{"role": "user"}]}, {}, "the content is None"),
        ({"messages": [CHAT[0], "Hello."]}, {}, "message 1: 'Hello.' has no role"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, {}, "lone surrogate"),
        ({"messages": str(np.array(CHAT))}, {}, "not a list in JSON"),
        ({"chosen": CHAT, "rejected": CHAT, "note": "a"}, {}, "unclear which column"),
        ({"text": "a", "reply": {"a": 1}}, {"reply_column": "reply"}, "'reply' is .* not text"),
        ({"text": "a", "reply": "b"}, {"reply_column": "replay"}, "no column 'replay', which --reply-column names"),
        ({"text": "a"}, {"reply_column": "text"}, "names 'text', which holds the texts"),
        ({"tokens": WORDS}, {}, "with --token-labels, a list of words"),
        ({"tokens": WORDS, "t": TAGS[:2]}, {"token_labels": "t"}, "2 tags, but 'tokens' has 3 words"),
        ({"tokens": str(np.array(WORDS)), "t": TAGS}, {"token_labels": "t"}, "not a list in JSON"),
        ({"tokens": WORDS, "t": [[0, 3, "a"]]}, {"token_labels": "t"}, "holds spans of characters"),
        ({"text": "Oslo", "t": [[0, 5, "a"]]}, {"token_labels": "t"}, "does not lie in the text"),
        ({"text": "Oslo", "t": [[0, 3, "a"], [2, 4, "b"]]}, {"token_labels": "t"}, "overlap at character 2"),
        ({"text": "Oslo", "t": [{"begin": 0}]}, {"token_labels": "t"}, "is not a span"),
        (
            {"text": "🦉 Oslo!", "t": [{"start": 3, "end": 7, "label": 1, "text": "Oslo"}]},
            {"token_labels": "t"},
            "'slo!'",
        ),
        ({"text": "Oslo", "t": [[0, 4, ["a", "b"]]]}, {"token_labels": "t"}, "cannot be stored"),
        ({"messages": CHAT, "t": []}, {"token_labels": "t"}, "needs plain texts"),
    ],
)
def test_a_mistake_is_named(record, options, message):
    with speaking_to("terminal"), pytest.raises(UsageError, match=message):
        documents([record], **options)


def test_texts_and_conversations_are_not_mixed():
    with pytest.raises(UsageError, match="item 1: conversations and texts are mixed"):
        documents([CHAT, "a text"])
