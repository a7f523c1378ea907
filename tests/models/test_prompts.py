import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from actstore.errors import worded
from actstore.models.model import Model
from actstore.models.prompts import explain_opening, prompt_ids

A, END, START, TURN, DONE = range(5)
CHAT = "{% for m in messages %}<turn>{{ m.content }}<done>{% endfor %}"


@pytest.fixture
def make_model(tmp_path):
    def make_model(bos=END, adds=False, **settings):
        tokenizer = Tokenizer(models.BPE({"a": A}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        tokenizer.add_special_tokens(["<end>", "<start>", "<turn>", "<done>"])
        if adds:
            tokenizer.post_processor = processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", START)])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        config = {"model_type": "gpt2", "vocab_size": 5, "bos_token_id": bos, "eos_token_id": DONE}
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return Model("made", tmp_path)

    return make_model


def test_a_text_gets_one_bos_whether_or_not_it_brings_it(make_model):
    texts = ["a", "<end>a", "a<end>", "", "<turn>a"]
    assert prompt_ids(make_model(), texts) == [[END, A], [END, A], [END, A, END], [END], [END, TURN, A]]
    assert prompt_ids(make_model(), texts[:2], no_bos=True) == [[A], [END, A]]


@pytest.mark.parametrize("how", [{"adds": True}, {"bos_token": "<start>"}, {"bos_token": {"content": "<start>"}}])
def test_the_tokenizers_bos_counts_as_one_where_the_config_names_another(make_model, how):
    assert prompt_ids(make_model(**how), ["a", "<start>a"]) == [[END, A], [START, A]]


def test_a_rendered_chat_gets_a_bos_only_if_its_format_has_one(make_model, tmp_path):
    chat = ["<turn>a<done>"]
    assert prompt_ids(make_model(chat_template=CHAT), [*chat, "a"]) == [[TURN, A, DONE], [END, A]]
    assert prompt_ids(make_model(chat_template="{{ bos_token }}" + CHAT), chat) == [[END, TURN, A, DONE]]
    assert prompt_ids(make_model(START, adds=True, chat_template=CHAT), chat) == [[START, TURN, A, DONE]]
    (tmp_path / "chat_template.jinja").write_text(CHAT)
    assert prompt_ids(make_model(), chat) == [[TURN, A, DONE]]


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ({"bos": START, "adds": True}, r"'<start>' \(id 2\), the BOS token in the model's config.json.$"),
        ({"bos": None}, r"'<done>' \(id 4\), the model's EOS token, because .* puts no token first; .* `no_bos=True`"),
        ({"adds": True}, r"'<end>' \(id 1\).* itself puts '<start>' \(id 2\) first; .* `bos='<start>'`"),
    ],
)
def test_the_first_token_is_named_with_its_reason(make_model, how, said):
    assert re.search(said, worded(explain_opening(make_model(**how))))
