"""Tools, reasoning and the other arguments of a chat template; and the token that is put first."""

import datetime
import itertools
import json

import pyarrow as pa
import pytest

import actstore as ax
from actstore.errors import UsageError
from actstore.extract.plan.cutting import Cutting
from actstore.extract.plan.planning import plan_corpus
from actstore.extract.plan.rendering import Form
from actstore.extract.plan.sequences import Sequencer
from actstore.inputs import Corpus
from actstore.models import chat
from actstore.models.model import find_model
from actstore.models.prompts import PromptForm
from tests.extract.chatting import extractor, save_chat_model, template_ids, tokenizer_of

TOOLS = [{"type": "function", "function": {"name": "moon", "parameters": {"type": "object"}}}]
CALLS = [("moon", {"town": "Tromsø", "days": 3}), ("moon", {})]
AGENT = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Is the moon <think>full</think>?"},
    {
        "role": "assistant",
        "reasoning_content": "Ask moon.",
        "content": None,
        "tool_calls": [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in CALLS],
    },
    {"role": "tool", "content": "full"},
    {"role": "assistant", "content": "<think>\nIt says full.\n</think>\n\nYes."},
]
# A call as each kind of template writes it, and the part of that which comes from the message
CALL_STYLES = {
    "json": (
        "<call>{{ call | tojson }}</call>",
        [json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in CALLS],
    ),
    "sorted": (
        "<call>{{ call | tojson(sort_keys=true) }}</call>",
        [json.dumps({"name": n, "arguments": a}, ensure_ascii=False, sort_keys=True) for n, a in CALLS],
    ),
    "named": (
        "<to>{{ call.name }}<with>{{ call.arguments | tojson }}<end>",
        ['moon<with>{"town": "Tromsø", "days": 3}', "moon<with>{}"],
    ),
}
TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% elif m.role == 'assistant' and enable_thinking is false %}<think></think>{% endif %}{{ CONTENT }}"
    "{% for call in m.tool_calls or [] %}{% set call = call.function %}CALL{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PLAIN = TEMPLATE.replace("CONTENT", "m.content or ''").replace("CALL", CALL_STYLES["json"][0])
DATED = "\n  {% set day = strftime_now('%-d %b %Y, 100%% %A') %}{{ day }}" + PLAIN
PEAR = [{"role": "user", "content": "A fruit?"}, {"role": "assistant", "content": "A pear."}]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("agent"), PLAIN, context=1024)


@pytest.fixture
def extract(tmp_path, agent):
    return extractor(tmp_path, model=agent, layers=0)


def parts(folder, record, written):
    """Each run of tokens that has a part, as its turn, its role, its part and its text."""
    sequencer = Sequencer(find_model(folder), Cutting(), Form(chat=True, chat_template=written), "conversations")
    with plan_corpus(Corpus([record]), sequencer, per_token=True) as (plan, _):
        (row,) = pa.concat_tables(plan.parts(1 << 20)).to_pylist()
    assert row["token_ids"] == template_ids(
        folder, record["messages"], tools=record.get("tools"), chat_template=written
    )
    tokens = zip(row["tokens:turn"], row["tokens:role"], row["tokens:message_part"], row["token_ids"], strict=True)
    runs = itertools.groupby(tokens, lambda token: token[:3])
    return [(*key, tokenizer_of(folder).decode([token[3] for token in run])) for key, run in runs if key[2]]


@pytest.mark.parametrize("content", ["m.content or ''", "(m.content or '') | replace('Yes', 'YES')"])
@pytest.mark.parametrize("style", CALL_STYLES)
def test_reasoning_and_calls_have_their_messages_role_and_turn(agent, style, content):
    call, expected_calls = CALL_STYLES[style]
    written = TEMPLATE.replace("CONTENT", content).replace("CALL", call)
    assert parts(agent, {"messages": AGENT, "tools": TOOLS}, written) == [
        (0, "developer", "content", "Be brief."),
        (1, "user", "content", "Is the moon <think>full</think>?"),
        (2, "assistant", "reasoning", "Ask moon."),
        *((2, "assistant", "tool_call", text) for text in expected_calls),
        (3, "tool", "content", "full"),
        (4, "assistant", "reasoning", "It says full."),
        (4, "assistant", "content", "YES." if "replace" in content else "Yes."),
    ]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Hm.</think>No.", [("reasoning", "Hm."), ("content", "No.")]),
        ("<think>Hm, and", [("reasoning", "Hm, and")]),
        ("Write <think> first.", [("content", "Write <think> first.")]),
        ("So <think>a</think> b", [("content", "So"), ("reasoning", "a"), ("content", "b")]),
    ],
)
def test_think_tags(agent, reply, expected):
    got = parts(agent, {"messages": [{"role": "assistant", "content": reply}]}, PLAIN)
    assert [run[2:] for run in got] == expected


def test_a_template_that_keeps_only_the_last_reasoning(agent):
    written = (
        "{% for m in messages %}{% set pieces = m.content.split('</think>') %}<{{ m.role }}>{% if loop.last %}"
        "<think>\n{{ pieces[0].split('<think>')[-1].strip() if pieces[1:] else '' }}\n</think>\n\n{% endif %}"
        "{{ pieces[-1].lstrip() }}<end>{% endfor %}"
    )
    messages = [{"role": "assistant", "content": f"<think>Hm {n}.</think>\nNo {n}."} for n in range(2)]
    got = [(turn, part, text) for turn, _, part, text in parts(agent, {"messages": messages}, written)]
    assert got == [(0, "content", "No 0."), (1, "reasoning", "Hm 1."), (1, "content", "No 1.")]


def test_tools_and_arguments_reach_the_template(extract, agent):
    records = [
        {"messages": AGENT, "tools": TOOLS},
        {"messages": PEAR, "chat_template_kwargs": {"enable_thinking": False}},
    ]
    made = extract(records)
    expected = template_ids(agent, AGENT, tools=TOOLS) + template_ids(agent, PEAR, enable_thinking=False)
    assert list(made.rows.token_id) == expected
    assert "".join(made.select(where="message_part = 'reasoning' AND turn = 2").rows.token) == "Ask moon."
    assert not any("not given to the model" in note for note in extract.notes)


@pytest.mark.parametrize("option", ["enable_thinking=False", ["enable_thinking=false"], {"enable_thinking": False}])
def test_a_chat_option_holds_for_all_conversations_and_for_prompts(extract, agent, option):
    made = extract([{"messages": PEAR, "chat_template_kwargs": {"enable_thinking": True}}], chat_option=option)
    assert list(made.rows.token_id) == template_ids(agent, PEAR, enable_thinking=False) != template_ids(agent, PEAR)
    assert PromptForm.of(made.record.settings).chat_options == {"enable_thinking": False}


def test_a_templates_own_bos_can_be_left_out(extract, agent):
    made = extract([PEAR], template_text="{{ bos_token }}" + PLAIN, chat_option="bos_token=")
    assert list(made.rows.token_id) == template_ids(agent, PEAR)


def test_conversations_win_over_the_prompts_beside_them_if_there_is_a_template(extract, agent, tiny, tmp_path):
    records = [{"prompt": "A fruit?", "messages": PEAR}]
    assert list(extract(records).rows.token_id) == template_ids(agent, PEAR)
    assert extract(records, "named", text_column="prompt").rows.text[0] == "A fruit?"
    assert extract(records, "filled", template="{text}!").rows.text[0] == "A fruit?!"
    ax.extract_activations(tmp_path / "base", records, name="a", model=tiny, layers=0)
    assert ax.open_store(tmp_path / "base")["a"].rows.text[0] == "A fruit?"


def test_each_text_can_have_its_own_system_message(extract, agent):
    table = {"text": ["Hi", "Ho"], "persona": ["Be rude.", None]}
    made = extract(table, system_column="persona", system="Be kind.")
    chats = [
        [{"role": "system", "content": s}, {"role": "user", "content": t}]
        for s, t in [("Be rude.", "Hi"), ("Be kind.", "Ho")]
    ]
    assert list(made.rows.token_id) == [*itertools.chain(*template_ids(agent, chats, add_generation_prompt=True))]


def test_a_dataset_keeps_to_the_date_on_which_it_was_made(extract, agent, monkeypatch):
    made, today = extract([PEAR], template_text=DATED), datetime.date.today()
    assert list(made.rows.token_id) == template_ids(agent, PEAR, chat_template=DATED)
    assert made.record.settings["chat_option"] == {"today": today.isoformat()}

    class Later(datetime.date):
        today = staticmethod(lambda: datetime.date(2040, 3, 4))

    monkeypatch.setattr(chat, "date", Later)
    again = extract([PEAR], template_text=DATED, layers=1)
    assert (again.record.fingerprint, len(again.hooks)) == (made.record.fingerprint, len(made.hooks) + 1)
    (prompt,) = PromptForm.of(made.record.settings).ids(find_model(agent), ["Hi"])
    assert today.strftime("%b %Y") in tokenizer_of(agent).decode(prompt)
    assert "4 Mar 2040, 100% Sunday" in extract([PEAR], "new", template_text=DATED).rows.text[0]
    assert "1 Jan 2001" in extract([PEAR], "set", template_text=DATED, chat_option="today=2001-01-01").rows.text[0]


@pytest.mark.parametrize("bos", ["!", "0", 0])
def test_another_token_can_be_put_first(extract, agent, bos):
    expected = tokenizer_of(agent).encode("!ab", add_special_tokens=False)
    made = extract(["ab", "!ab"], bos=bos)
    assert list(made.rows.token_id) == expected * 2
    assert PromptForm.of(made.record.settings).ids(find_model(agent), ["ab"]) == [expected]
    with pytest.raises(UsageError, match="`bos` was"):
        extract(["ab", "!ab"])


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["a"], {"bos": "<s>"}, r"not one token .* special tokens are: <\|endoftext\|>"),
        (["a"], {"bos": 257}, "an id below 257"),
        (["a"], {"bos": "!", "no_bos": True}, "Give only one"),
        ([PEAR], {"no_bos": True, "template_text": "{{ bos_token }}" + PLAIN}, "`chat_option='bos_token='`"),
        ([PEAR], {"bos": "!"}, "writes its own first token"),
        ([PEAR], {"chat_option": "enable_thinkin=false"}, "Did you mean 'enable_thinking'"),
        ([PEAR], {"chat_option": "enable_thinking"}, "with its value"),
        ([PEAR], {"chat_option": "today=2001-01-01"}, "does not use 'today'"),
        ([PEAR], {"chat_option": "today=soon", "template_text": DATED}, "'soon' is not a date"),
        ([{"messages": PEAR, "chat_template_kwargs": {"chat_template": "x"}}], {}, "cannot be an argument"),
        (
            [AGENT[:2]],
            {"template_text": "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"},
            "no place for the role 'developer'",
        ),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(extract, tmp_path, inputs, options, message):
    with pytest.raises(UsageError, match=message):
        extract(inputs, **options)
    assert not (tmp_path / "acts").exists()
