"""`extract --generate`: the stored ids are the sampled ones, and the stored values are theirs."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import actstore as ax
from actstore.errors import UsageError
from actstore.extract import sampler
from actstore.extract.plan.messages import reply_stretches
from actstore.models.steering.generation import Generator
from tests import oracles
from tests.conftest import save_tiny_model
from tests.extract.chatting import extractor, save_chat_model
from tests.models import checkpoints
from tests.pretend_gpu import pretend_gpu

HOOK = "blocks.1.hook_resid_post"
END = 256
ENDS = [END, *range(0, 256, 10)]
SAMPLED = {"seed": 3, "temperature": 1.2, "top_p": 0.7}
TEXTS = ["An elf", "A goal in the rain", "é"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A tiny chat model whose replies end at different lengths, since a tenth of its tokens end one."""
    folder = save_chat_model(tmp_path_factory.mktemp("talker"), TEMPLATE, context=160)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": ENDS}))
    return folder


@pytest.fixture
def extract(tmp_path, talker):
    return extractor(tmp_path, model=talker, hooks=HOOK, dtype="float32")


@pytest.fixture
def asked(monkeypatch):
    """The number of replies in each call of the generator."""
    calls, generate = [], Generator.generate

    def counted(self, requests, *more):
        calls.append(len(requests))
        return generate(self, requests, *more)

    monkeypatch.setattr(Generator, "generate", counted)
    return calls


@functools.cache
def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def prompts_and_replies(made):
    sequences = (rows for _, rows in made.rows.groupby("sequence"))
    return [(list(rows.token_id[~rows.generated]), list(rows.token_id[rows.generated])) for rows in sequences]


def greedy(folder, prompt, count):
    ids = loaded(folder)[0].generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count, pad_token_id=END)
    return ids[0, len(prompt) :].tolist()


def test_greedy_replies_are_hugging_faces_and_so_are_their_values(extract, talker):
    made = extract(TEXTS, generate=9, temperature=0, shard_rows=16)
    prompts = [[END, *loaded(talker)[1].encode(text)] for text in TEXTS]
    expected = [(prompt, greedy(talker, prompt, 9)) for prompt in prompts]
    assert prompts_and_replies(made) == expected
    values = np.concatenate([oracles.activations(talker, prompt + reply)[HOOK] for prompt, reply in expected])
    assert oracles.row_error(made.to_numpy(), values) < 1e-4
    assert all(text.startswith(prompt) for text, prompt in zip(made.rows.text.unique(), TEXTS, strict=True))
    assert not ax.verify(made.union.storage.location).failed


def check_sampled(made, folder, count, samples):
    """Against each text alone without a cache, so sharing prompts and dropping rows must change nothing."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    got = prompts_and_replies(made)
    assert len({len(reply) for _, reply in got}) > 2
    for number, (prompt, reply) in enumerate(got):
        random, expected = np.random.default_rng((3, number % samples, *prompt)), []
        while len(expected) < count and not set(ENDS).intersection(expected):
            with torch.no_grad():
                logits = model(torch.tensor([prompt + expected]), use_cache=False).logits[0, -1]
            chances = (logits.double() / 1.2).softmax(0).numpy()
            likelier = (chances > chances[:, None]) @ chances
            expected.append(int(np.argmax(chances * (likelier < 0.7) / random.standard_exponential(257, np.float32))))
        assert reply == expected


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2", "mamba"])
def test_families_with_other_caches_sample_alike(extract, tmp_path, kind):
    checkpoints.save(tmp_path / kind, kind, vocab_size=257, bos_token_id=END, eos_token_id=END)
    (tmp_path / kind / "generation_config.json").write_text(json.dumps({"eos_token_id": ENDS}))
    prompts = [list(range(1, 20)), [5, 6]]
    check_sampled(extract(prompts, model=tmp_path / kind, generate=12, samples=4, **SAMPLED), tmp_path / kind, 12, 4)


def test_a_gpu_samples_alike(extract, talker):
    with pretend_gpu():
        made = extract(TEXTS, generate=12, samples=3, precision="exact", **SAMPLED)
    check_sampled(made, talker, 12, 3)


def test_a_sampled_reply_is_what_one_text_alone_gives_with_its_own_random_numbers(extract, talker):
    made = extract(TEXTS, generate=70, samples=6, **SAMPLED)
    check_sampled(made, talker, 70, 6)
    table = made.select(pool="last", per="document").rows
    assert list(zip(table.document, table["sample"], strict=True)) == [(d, s) for d in range(3) for s in range(6)]


def test_a_long_reply_outgrows_the_caches_first_room(extract, tmp_path):
    model = save_tiny_model(tmp_path / "long", n_positions=160)
    ((prompt, reply),) = prompts_and_replies(extract(["ab"], model=model, generate=150, temperature=0))
    assert (len(reply), reply) == (150, greedy(model, prompt, 150))


def test_a_reply_is_the_assistants_next_turn(extract, talker):
    chats = [[{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")[:count]] for count in (1, 3)]
    table = {"messages": chats, "persona": ["Be kind.", None], "generated": ["by hand", "by hand"]}
    rows = extract(table, system_column="persona", generate=30, samples=3).rows
    chats[0].insert(0, {"role": "system", "content": "Be kind."})
    for (document, _), one in rows.groupby(["document", "sample"]):
        prompt = loaded(talker)[1].apply_chat_template(chats[document], add_generation_prompt=True, return_dict=False)
        assert list(one.token_id[~one.message_generated]) == prompt
        reply = one[one.message_generated]
        has_ended = reply.token_id.iloc[-1] in ENDS
        said = reply.iloc[: len(reply) - has_ended]
        assert set(zip(said.role, said.turn, said.message_part, strict=True)) <= {
            ("assistant", 2 + document, "content")
        }
        assert reply.role.count() == len(said)
    assert set(rows.turn[rows.message_generated].dropna()) == {2, 3}


@pytest.mark.parametrize(
    ("reply", "is_thinking", "expected"),
    [
        ("<think>Hm.</think> No.", False, [("reasoning", "Hm."), ("content", "No.")]),
        ("Hm, and", True, [("reasoning", "Hm, and")]),
        (
            "Hm.</think>So <tool_call>\n{}\n</tool_call>",
            True,
            [("reasoning", "Hm."), ("content", "So"), ("tool_call", "{}")],
        ),
    ],
)
def test_the_parts_of_a_reply(reply, is_thinking, expected):
    stretches = reply_stretches(reply, 1, is_thinking)
    assert [(part, reply[start:end]) for start, end, _, part in stretches if part] == expected


def test_replies_can_be_pooled_alone_and_repeating_the_command_samples_nothing(extract, asked):
    how = {"chat": True, "generate": 4, "samples": 20}
    whole = extract(TEXTS, "whole", **how).select(where="role = 'assistant'", pool="mean", keep_massive=True)
    how |= {"keep": "mean", "where": "role = 'assistant'", "keep_massive": True}
    made = extract(TEXTS, **how)
    assert 0 < len(made) < 60  # some replies are empty
    assert oracles.row_error(made.to_numpy(), whole.to_numpy()) < 1e-4
    asked.clear()
    assert len(extract(TEXTS, **how, hooks="blocks.0.hook_resid_post").hooks) == 2
    assert len(extract(None, hooks="blocks.0.hook_resid_pre", seed=0).hooks) == 3
    for inputs, change, message in [(TEXTS, {"seed": 1}, "`seed` was 0"), (TEXTS[::-1], {}, "the texts differ")]:
        with pytest.raises(UsageError, match=message):
            extract(inputs, **how | change)
    assert asked == []


def test_finished_replies_survive_a_kill(extract, asked, monkeypatch, tmp_path):
    monkeypatch.setattr(sampler, "FILE_REPLIES", 2)
    monkeypatch.setitem(sampler.FILES_IN_A_TASK, "cpu", 1)
    expected = prompts_and_replies(extract(TEXTS, "whole", generate=5, samples=3))
    asked.clear()
    generate = Generator.generate
    with monkeypatch.context() as dying:
        dying.setattr(Generator, "generate", lambda *given: [generate][len(asked) // 3](*given))
        with pytest.raises(IndexError):
            extract(TEXTS, generate=5, samples=3)
    damaged, *_ = saved = sorted((tmp_path / "acts/cache/a").rglob("*.json"))
    damaged.write_text(damaged.read_text().replace("[[[", "[[[1, "))
    asked.clear()
    assert prompts_and_replies(extract(TEXTS, generate=5, samples=3)) == expected
    assert (len(saved), sum(asked)) == (3, 9 - 2 * 2)
    assert not any(path.exists() for path in saved)


def test_replies_that_were_sampled_at_another_precision_are_not_reused(extract, asked, monkeypatch):
    with monkeypatch.context() as dying:
        dying.setattr("actstore.extract.extraction._run", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            extract(TEXTS, generate=5, precision="fast")
    asked.clear()
    extract(TEXTS, generate=5, precision="exact")
    assert sum(asked) == len(TEXTS)


def test_the_model_writes_under_the_intervention(extract, talker, tmp_path):
    plain = extract(TEXTS, "plain")
    vector = ax.analyze.feature_vector(plain.select(where="document = 0"), baseline=plain.select(where="document = 1"))
    made = extract(TEXTS, generate=8, temperature=0, steer=vector, steer_layers=1, coefficient=5)
    got = prompts_and_replies(made)
    unsteered = [greedy(talker, prompt, 8) for prompt, _ in got]
    shift = 5 * torch.tensor(np.array(vector[HOOK]), dtype=torch.float32)
    with loaded(talker)[0].transformer.h[1].register_forward_hook(lambda module, inputs, output: output + shift):
        assert [reply for _, reply in got] == [greedy(talker, prompt, 8) for prompt, _ in got] != unsteered
    values = np.concatenate([oracles.activations(talker, prompt + reply)[HOOK] for prompt, reply in got])
    assert oracles.row_error(made.to_numpy(), values + shift.numpy()) < 1e-4


@pytest.mark.ray
def test_workers_give_the_same_replies(extract):
    texts = [f"Text {number}" for number in range(50)]
    here = prompts_and_replies(extract(texts, "here", generate=4, samples=6))
    assert prompts_and_replies(extract(texts, generate=4, samples=6, workers=2)) == here


def test_a_dry_run_samples_nothing(extract, asked, tmp_path):
    extract(["ab"], generate=3, dry_run=True)
    assert (asked, (tmp_path / "acts").exists()) == ([], False)
    assert any(note.count("?") == 3 for note in extract.notes)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["a"] * 1500 + ["a" * 155], {"generate": 5}, r"Document 1,500 .* room for 4 new tokens.*`generate=4`"),
        (["a" * 400], {"generate": 1}, "room for 0 new tokens"),
        (TEXTS, {"samples": 2}, "Add `generate=N`"),
        (TEXTS, {"generate": 5, "window": 4}, "cuts them up"),
        (TEXTS, {"generate": 5, "chat": True, "max_tokens": 9}, "cut off the generation prompt"),
        ({"text": ["a"], "answer": ["b"]}, {"generate": 5, "reply_column": "answer"}, "Give only one"),
        (TEXTS, {"generate": 5, "keep": "mean", "where": "generatd"}, "Did you mean 'generated'"),
    ],
)
def test_a_mistake_is_refused_before_the_model_runs(extract, asked, tmp_path, inputs, options, message):
    with pytest.raises(UsageError, match=message):
        extract(inputs, **options)
    assert (asked, (tmp_path / "acts").exists()) == ([], False)


def test_an_encoder_is_refused(extract, tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(vocab_size=20, hidden_size=8, num_hidden_layers=2, num_attention_heads=1, intermediate_size=8)
    BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    with pytest.raises(UsageError, match="is an encoder, so it cannot continue"):
        extract([[1, 2]], model=tmp_path / "bert", generate=3, no_bos=True)
