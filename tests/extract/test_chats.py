"""Conversations: the ids of the tokenizer's own template, each token's role and turn, and pooling some of them."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

import actstore as ax
from actstore.errors import UsageError
from actstore.extract.plan.cutting import Cutting
from actstore.extract.plan.planning import plan_corpus
from actstore.extract.plan.rendering import Form
from actstore.extract.plan.sequences import Sequencer
from actstore.inputs import Corpus
from actstore.models.chat import ChatTemplate
from actstore.models.model import find_model
from actstore.models.prompts import PromptForm
from actstore.vectors import preparation_of
from tests import oracles
from tests.extract.chatting import extractor, save_chat_model, template_ids, tokenizer_of

HOOK = "blocks.1.hook_resid_post"
# Each has « and » around what comes from a message. They are taken out for the product, and kept for the oracle.
TEMPLATES = {
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n«{{ m.content }}»<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "llama": "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}<|end|>\n\n«{{ m.content | trim }}»<|eot|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|end|>\n\n{% endif %}",
    "gemma": "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% for m in messages[has_system | int:] %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "<turn>{{ 'model' if m.role == 'assistant' else m.role }}{{ '\\n' }}"
    "{% if loop.first and has_system %}«{{ messages[0].content }}»\n\n{% endif %}«{{ m.content | trim }}»</turn>\n"
    "{% endfor %}",
    "mistral": "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex <= 2 and messages[0].role == 'system' %}«{{ messages[0].content }}»\n\n{% endif %}"
    "«{{ m.content }}» [/INST]{% elif m.role == 'assistant' %}"
    "{{ ' ' }}«{{ m.content | trim }}»{{ eos_token }}{% endif %}"
    "{% endfor %}",
    "rewriting": "{% for m in messages %}{{ m.role }}: «{{ m.content.split('</think>')[-1] | trim | upper "
    "| replace('\\n', '<br>') }}»\n{% endfor %}",
}
PHRASES = ["user", "assistant", "Hi", " Hi\n", "<|im_end|>\n", " [/INST]", "é図", "a</think>b", "\n\nHi"]
CONTENTS = st.lists(st.lists(st.sampled_from(PHRASES), min_size=1, max_size=2).map("".join), min_size=2, max_size=5)
CHATS = [
    {"mood": "glad", "messages": [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Fine!"}]},
    {"mood": "sad", "messages": [{"role": r, "content": "Grey."} for r in ("system", "user", "assistant", "user")]},
    {"mood": "sad", "messages": [{"role": "user", "content": "Anyone?"}]},
]


def unmarked(style):
    return TEMPLATES[style].replace("«", "{{ '' }}").replace("»", "{{ '' }}")


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """A tiny model with a template in the style of Llama's."""
    return save_chat_model(tmp_path_factory.mktemp("chatty"), unmarked("llama"), context=512)


@pytest.fixture
def extract(tmp_path, chatty):
    return extractor(tmp_path, model=chatty, hooks=HOOK, dtype="float32")


@functools.cache
def sequencer_of(name, written):
    return Sequencer(find_model(name), Cutting(), Form(chat=True, chat_template=written), "conversations")


def planned(name, conversations, written=None):
    with plan_corpus(Corpus(conversations), sequencer_of(name, written), per_token=True) as (plan, _):
        return pa.concat_tables(plan.parts(1 << 20)).to_pylist()


@pytest.mark.parametrize("style", TEMPLATES)
@given(contents=CONTENTS, has_system=st.booleans())
def test_ids_are_the_templates_and_each_token_has_its_messages_role(chatty, style, contents, has_system):
    roles = ["system"] * has_system + ["user", "assistant"] * 3
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    (row,) = planned(chatty, [messages], unmarked(style))
    assert row["token_ids"] == template_ids(chatty, messages, chat_template=unmarked(style))

    turns = list(range(len(messages)))
    if style == "mistral" and has_system:  # it stands before the last user's turn
        turns.insert(max(turn for turn in turns if roles[turn] == "user") - 1, turns.pop(0))
    marked = tokenizer_of(chatty).apply_chat_template(messages, chat_template=TEMPLATES[style], tokenize=False)
    expected = []
    for index, piece in enumerate(marked.replace("»", "«").split("«")):
        expected += [turns[index // 2] if index % 2 else None] * len(tokenizer_of(chatty).encode(piece))
    assert row["tokens:turn"] == expected
    assert row["tokens:role"] == [None if turn is None else roles[turn] for turn in expected]


@pytest.mark.model
def test_smollm2s_own_template():
    name, contents = "HuggingFaceTB/SmolLM2-135M-Instruct", ["You are a helpful AI", "assistant", "user\n", " Ünï 図"]
    messages = [{"role": role, "content": c} for role, c in zip(["user", "assistant"] * 2, contents, strict=True)]
    (row,), folder = planned(name, [messages]), find_model(name).folder
    assert row["token_ids"] == template_ids(folder, messages)
    ids, turns = np.array(row["token_ids"]), np.array(row["tokens:turn"])
    assert [tokenizer_of(folder).decode(ids[turns == turn]) for turn in range(4)] == contents
    assert "system" not in row["tokens:role"]  # the template's own system message is none of the conversation's
    assert tokenizer_of(folder).decode(ids[: np.flatnonzero(turns == 0)[0]]).endswith("<|im_start|>user\n")


def test_a_message_that_the_template_repeats_or_leaves_out(chatty):
    messages = [{"role": "system", "content": "S"}, {"role": "tool", "content": "T"}, {"role": "user", "content": "U"}]
    written = "{{ messages[0].content }}-{{ messages[2].content }}-{{ messages[0].content }}"
    assert planned(chatty, [messages], written)[0]["tokens:turn"] == [0, None, 2, None, 0]
    with pytest.raises(UsageError, match="a token's role cannot be told"):
        planned(chatty, [messages], written.replace("content", "content | lower"))


def test_rows_have_their_roles_and_the_models_values(extract, chatty):
    made = extract(CHATS, shard_rows=16)
    assert "".join(made.select(where="role = 'assistant' AND mood = 'glad'").rows.token) == "Fine!"
    assert "".join(made.select(where="turn = 3").rows.token) == "Grey."
    expected = [oracles.activations(chatty, template_ids(chatty, chat["messages"]))[HOOK] for chat in CHATS]
    assert oracles.row_error(made.to_numpy(), np.concatenate(expected)) < 1e-4


def test_plain_columns_become_conversations(extract, chatty):
    table = {"question": ["Who?", "Why?"], "answer": ["Me.", None], "topic": ["a", "b"]}
    made = extract(table, text_column="question", reply_column="answer", system="Be kind.", template="{topic}: {text}")
    start = [{"role": "system", "content": "Be kind."}]
    answered = [*start, {"role": "user", "content": "a: Who?"}, {"role": "assistant", "content": "Me."}]
    unanswered = template_ids(chatty, [*start, {"role": "user", "content": "b: Why?"}], add_generation_prompt=True)
    assert list(made.rows.token_id) == template_ids(chatty, answered) + unanswered
    assert "Texts without a reply, which end with the generation prompt: 1." in extract.notes
    assert not any("were not given to the model" in note for note in extract.notes)


def test_a_users_own_column_keeps_its_name(extract):
    made = extract([{**CHATS[0], "Role": "tester"}])
    assert "".join(made.select(where="role = 'tester' AND message_role = 'user'").rows.token) == "Well?"
    assert "The input has a column 'role', so each token's role is in 'message_role'." in extract.notes


@pytest.mark.parametrize("keep", ["last", "mean"])
def test_only_the_tokens_that_pass_are_pooled(extract, keep):
    whole, where = extract(CHATS, "whole"), "role = 'assistant' AND (mood = 'glad' OR token <> '.')"
    made = extract(CHATS, keep=keep, where=where, shard_rows=1)
    assert "Sequences skipped because none of their tokens passes the filter: 1." in extract.notes
    each = [whole.select(where=f"document = {number} AND {where}").to_numpy() for number in (0, 1)]
    assert list(map(len, each)) == [5, 4]
    expected = [rows[-1] if keep == "last" else rows.mean(0) for rows in each]
    assert oracles.row_error(made.to_numpy(), np.array(expected)) < 1e-4
    assert keep == "mean" or list(made.rows.token) == ["!", "y"]
    with pytest.raises(UsageError, match="`where` was"):
        extract(CHATS, keep=keep, where="role = 'user'")
    with pytest.raises(UsageError, match="`where` was"):
        extract(CHATS, keep=keep)
    again = extract(None, hooks="blocks.0.hook_resid_post", where=where).select(layers=0).to_numpy()
    early = extract(None, "whole", hooks="blocks.0.hook_resid_post").select(layers=0, where=where, pool=keep)
    assert oracles.row_error(again, early.to_numpy()) < 1e-4


@pytest.mark.parametrize("where", ["from_end < 2", "char_start >= 3 AND char_end < 6", "text LIKE 'a%'", "true"])
def test_a_filter_means_the_same_in_extract_as_in_a_selection(extract, where):
    texts = ["an elf sang", "b", "a goal"]
    expected = extract(texts, "whole").select(where=where, pool="mean").to_numpy()
    assert oracles.row_error(extract(texts, keep="mean", where=where).to_numpy(), expected) < 1e-4


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (CHATS, {"where": "role = 'user'"}, "needs `keep='last'` or `keep='mean'`"),
        (CHATS, {"keep": "last", "where": "role = 'model'"}, "No token passes"),
        (["a"], {"keep": "last", "where": "role = 'user'"}, "no column 'role'"),
        (CHATS, {"template": "Q: {text}"}, "needs plain texts"),
        ([[1, 2]], {"chat": True}, "Token ids take neither"),
        (["a"], {"chat_template": "absent.jinja"}, "Cannot read the chat template 'absent.jinja'"),
        (["a"], {"chat_template": "broken.jinja"}, "The chat template fails"),
        (
            [CHATS[0]["messages"], CHATS[0]["messages"][::-1]],
            {"chat_template": "t.json"},
            "Document 1 .*must alternate",
        ),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(extract, tmp_path, monkeypatch, inputs, options, message):
    monkeypatch.chdir(tmp_path)
    Path("t.json").write_text(json.dumps({"chat_template": unmarked("gemma")}))
    Path("broken.jinja").write_text("{% for m in messages %}")
    with pytest.raises(UsageError, match=message):
        extract(inputs, **options)
    assert not (tmp_path / "acts").exists()


def test_a_model_without_a_template_is_refused(tiny):
    with pytest.raises(UsageError, match=r"has no chat template.*chat_template=FILE"):
        ChatTemplate(find_model(tiny))


def test_a_vector_remembers_how_its_texts_were_prepared(extract, tmp_path, chatty):
    (template := tmp_path / "own" / "chat.jinja").parent.mkdir()
    template.write_text(unmarked("chatml"))
    texts, how = [" an elf ", "a goal"], {"system": "Be kind.", "chat_template": template, "strip": True}
    made = extract(texts, keep="mean", where="role = 'user'", **how)
    vector = ax.analyze.feature_vector(made.select(where="document = 0"), baseline=made.select(where="document = 1"))
    shutil.rmtree(template.parent)
    np.testing.assert_allclose(ax.classify(vector, text=texts).table.score, ax.classify(vector, made).table.score, 1e-4)

    form = PromptForm.of(preparation_of(vector))
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": " Hi "}]
    expected = template_ids(chatty, messages, chat_template=unmarked("chatml"), add_generation_prompt=True)
    assert form.ids(find_model(chatty), [" Hi "]) == [expected]
    assert "the system message 'Be kind.'" in form.notes()[0]
    assert PromptForm.of(preparation_of(vector), system="No.").system == "No."
    assert PromptForm.of({"no_bos": True}).ids(find_model(chatty), ["a"]) == [tokenizer_of(chatty).encode("a")]


def test_a_vector_of_replies_scores_files_with_replies(extract):
    table = {"question": ["Who?", "Why?"], "answer": ["Me.", "No."], "note": ["a", "b"]}
    made = extract(table, text_column="question", reply_column="answer", keep="mean", where="role = 'assistant'")
    vector = ax.analyze.feature_vector(made.select(where="document = 0"), baseline=made.select(where="document = 1"))
    np.testing.assert_allclose(
        ax.classify(vector, inputs=table).table.score, ax.classify(vector, made).table.score, 1e-4
    )
    with pytest.raises(UsageError, match=r"No token passes.*a file like the vector's"):
        ax.classify(vector, text="Who?")


def test_a_probe_of_replies_makes_no_decision_on_whole_conversations(extract, tmp_path):
    table = {"text": [f"Q{n}?" for n in range(10)], "answer": [f"{'yes' if n % 2 else 'no'} {n}" for n in range(10)]}
    made = extract(table | {"label": [0, 1] * 5}, reply_column="answer")
    replies = made.select(where="role = 'assistant'")
    ax.probe(replies, label="label", save="probe")
    probe = ax.open_store(tmp_path / "acts").vectors["probe"]
    assert ax.classify(probe, replies).table["positive"].tolist() == [False, True] * 5
    whole = ax.classify(probe, made)
    assert ("positive" in whole.table, any("they make no decision" in note for note in whole.notes)) == (False, True)


def test_a_union_cannot_mix_the_tokens_roles_with_a_users_own(extract, tmp_path):
    extract(CHATS)
    extract([{**CHATS[0], "role": "tester"}], "b")
    with pytest.raises(UsageError, match="'role' is a built-in column in 'a', and your own in 'b'"):
        ax.open_store(tmp_path / "acts")["a+b"]
