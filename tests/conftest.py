import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

import actstore as ax

pytest_plugins = ["tests.s3", "tests.clusters", "tests.browsers"]

settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if "reference_data" in item.fixturenames:
            item.add_marker("reference")
    items.sort(key=lambda item: item.path.name != "test_reference.py")  # the longest file first, beside the others


def save_tiny_model(folder, seed=0, **changed):
    """A random GPT-2 of 2 layers, 4 heads, width 32 and context 64. A token is a byte; 256 is BOS and EOS."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_byte.decoder = decoders.ByteLevel()
    end = "<|endoftext|>"
    PreTrainedTokenizerFast(tokenizer_object=by_byte, bos_token=end, eos_token=end).save_pretrained(folder)
    sizes = {"vocab_size": 257, "n_positions": 64, "n_layer": 2, "n_head": 4, "n_embd": 32} | changed
    torch.manual_seed(seed)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=256, eos_token_id=256, initializer_range=0.2))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases of 0 and gains of 1 would hide their misuse
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def other_tiny(tmp_path_factory):
    """The same shape with other weights."""
    return save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="session")
def stories():
    """24 short texts of two genres that share few words."""
    random = np.random.default_rng(0)
    words = {"fantasy": ["elf", "wizard", "spell", "dragon", "quest"], "sports": ["goal", "MATCH", "10-0", "coach"]}
    genres = ["fantasy", "sports"] * 12
    texts = [f"{i} " + " ".join(random.choice(words[g], random.integers(2, 8))) for i, g in enumerate(genres)]
    return pd.DataFrame({"text": texts, "genre": genres, "split": ["train"] * 16 + ["test"] * 8})


@pytest.fixture
def store(tmp_path, tiny, stories):
    """A new store with the dataset `stories`: the residual stream in float32, in several parts."""
    ax.extract_activations(tmp_path / "acts", stories, name="stories", model=tiny, dtype="float32", shard_rows=256)
    return ax.open_store(tmp_path / "acts")


@pytest.fixture(scope="session")
def reference_data():
    """The folder of public data. Its parent holds reference.json."""
    if not os.environ.get("ACTSTORE_REFERENCE_DIR"):
        pytest.skip("needs the public data: set ACTSTORE_REFERENCE_DIR to its folder")
    return Path(os.environ["ACTSTORE_REFERENCE_DIR"]).resolve()


@pytest.fixture(scope="session")
def reference(reference_data):
    return json.loads((reference_data.parent / "reference.json").read_text())
