"""Steering and scoring on decoders that differ in how they treat padding, caches, masks and lengths."""

import shutil

import numpy as np
import pytest
import torch

import actstore as ax
from actstore.models.model import find_model
from actstore.records import ModelRecord
from tests import oracles
from tests.interventions.test_sweeps import CHOICES, QUESTIONS, log_probabilities, preference
from tests.models import checkpoints

BYTES = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "num_hidden_layers": 3, "layer_types": None}
BLOCKS = {"opt": "model.decoder.layers", "bloom": "transformer.h", "mamba": "backbone.layers"}
KINDS = ["llama", "mixtral", "gemma2", "gpt_oss", "phi3", "opt", "bloom", "mamba", "lfm2"]
HOOK, PROMPTS = "blocks.1.hook_resid_post", ["an elf", "a longer prompt!", "x"]
DIRECTION = np.random.default_rng(0).normal(size=32)
CHANGES = {
    "add": lambda x: x + 2 * DIRECTION,
    "ablate": lambda x: x - 2 * np.outer(x @ DIRECTION, DIRECTION) / (DIRECTION @ DIRECTION),
}


@pytest.fixture(scope="module", params=KINDS)
def family(request, tmp_path_factory, tiny):
    """The model's folder, the path of its second block, and a vector."""
    kind, folder = request.param, tmp_path_factory.mktemp(request.param)
    mixed = {"layer_types": ["conv", "full_attention", "conv"]} if kind == "lfm2" else {}
    checkpoints.save(folder, kind, **BYTES | mixed)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{tiny}/{name}", folder)
    return (
        str(folder),
        f"{BLOCKS.get(kind, 'model.layers')}.1",
        ax.Vector({HOOK: DIRECTION}, ModelRecord(**find_model(str(folder)).identity)),
    )


def greedy(name, prompt, module, change):
    ids = oracles.tokens(name, prompt)
    start = len(ids)
    while len(ids) < start + 5 and (len(ids) == start or ids[-1] != 256):
        ids.append(int(log_probabilities(name, ids, module, change, slice(start - 1, None))[-1].argmax()))
    return [token for token in ids[start:] if token != 256]


@pytest.mark.parametrize("mode", CHANGES)
def test_steering_is_a_plain_hook_on_each_prompt_alone(family, mode):
    name, module, vector = family
    (model, tokenizer), options = oracles.load(name), {"coefficient": 2, "mode": mode, "at": "last"}
    expected = [greedy(name, prompt, module, CHANGES[mode]) for prompt in PROMPTS]
    table = ax.steer(vector, PROMPTS, temperature=0, max_new_tokens=5, **options).table
    assert table["steered"].tolist() == [tokenizer.decode(ids) for ids in expected]
    assert mode == "ablate" or table["steered"].tolist() != table["plain"].tolist()

    ids = torch.tensor([oracles.tokens(name, PROMPTS[2])])
    with ax.steering(model, vector, **options):
        new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, do_sample=False)
    assert [token for token in new[0, 2:].tolist() if token != 256] == expected[2]


@pytest.mark.parametrize("mode", CHANGES)
def test_preferences_are_those_of_each_answer_alone(family, mode, tiny, tmp_path):
    name, module, vector = family
    ax.extract_activations(tmp_path, ["a"], name="a", model=tiny)
    result = ax.sweep(ax.open_store(tmp_path), vector, coefficients=2, mode=mode, choices=CHOICES)
    expected = [
        preference(name, question, "all" if mode == "add" else "after 0", module=module, change=CHANGES[mode])
        for question in QUESTIONS
    ]
    assert result.details["preferences"]["preference"].tolist() == pytest.approx(expected, rel=2e-3)


def test_an_encoder_is_not_steered(tmp_path):
    name = checkpoints.save(tmp_path, "bert")
    with pytest.raises(ax.ActstoreError, match="is an encoder, so it cannot continue a text"):
        ax.steer(ax.Vector({HOOK: DIRECTION}, ModelRecord(**find_model(name).identity)), "a")
