import itertools
from importlib.resources import files

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from transformers import AutoModel, AutoTokenizer

import actstore as ax
from actstore.hooks import SITES, hook_name
from actstore.models.engines import make_engine
from actstore.models.engines.gpt2_forward import Gpt2Engine
from actstore.models.engines.packed import PackedEngine
from actstore.models.model import find_model
from tests import oracles
from tests.models.checkpoints import run

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
ONEDNN = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def every_hook(layers):
    return [hook_name(0, "resid_pre"), *(hook_name(layer, site) for layer in range(layers) for site in SITES[1:])]


def lens_cache(name, sequences, hooks):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    for ids in sequences:
        with torch.no_grad():
            _, cache = bridge.run_with_cache(torch.tensor([ids]), names_filter=hooks)
        yield {hook: cache[hook][0].flatten(1).numpy() for hook in hooks}


@pytest.mark.parametrize("device", DEVICES)
@given(
    sequences=st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=64), min_size=1, max_size=6),
    budget=st.sampled_from([1, 20, 1024]),
    last_only=st.booleans(),
)
def test_rows_do_not_depend_on_batch_neighbours_or_shared_prefixes(tiny, device, sequences, budget, last_only):
    engine = make_engine(find_model(tiny), every_hook(2), "float32", device)
    engine.budget = budget
    for ids, ours in zip(sequences, run(engine, sequences, last_only), strict=True):
        theirs = oracles.activations(tiny, ids)
        assert (
            max(oracles.row_error(ours[hook], theirs[hook][-1:] if last_only else theirs[hook]) for hook in ours) < 1e-4
        )
        assert len(ours) == 9


@pytest.mark.parametrize("instructions", ["avx2", pytest.param("avx512_f", marks=ONEDNN)])
def test_the_instruction_set_alone_chooses_the_product(tiny, monkeypatch, instructions):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    engine = make_engine(find_model(tiny), every_hook(2), "float32", "cpu")
    assert engine._blocks[0].mlp.joined._weight.is_mkldnn == (instructions == "avx512_f")
    (ours,) = run(engine, [[256, 1, 2, 3]])
    theirs = oracles.activations(tiny, [256, 1, 2, 3])
    assert max(oracles.row_error(ours[hook], theirs[hook]) for hook in ours) < 1e-4


def test_the_general_engine_pads_without_a_trace_and_flattens_heads(tiny, tmp_path):
    hooks, sequences = (
        ["blocks.1.attn.hook_z", "blocks.0.mlp.hook_pre"],
        [[256, 5], [256, *range(50), 256, 7], [256, 256, 3]],
    )
    ax.extract_activations(tmp_path, sequences, name="ids", model=tiny, hooks=hooks, dtype="float32")
    theirs = list(lens_cache(tiny, sequences, hooks))
    for hook in hooks:
        ours = ax.open_store(tmp_path)["ids"].select(hooks=hook).to_numpy()
        assert oracles.row_error(ours, np.vstack([rows[hook] for rows in theirs])) < 1e-4


@pytest.fixture(scope="module")
def real_sequences():
    """Of 1 to 1,024 tokens of prose."""
    ids = oracles.tokens("gpt2", (files("actstore.commands") / "corpus/prose.jsonl").read_text()[:9000])
    return [ids[:1], ids[:2], ids[:1024], ids[:9] + ids[500:530], ids[1100:1300]]


@pytest.mark.model
@pytest.mark.parametrize("device", DEVICES)
def test_the_tuned_engine_matches_transformer_lens_on_every_hook(real_sequences, device):
    hooks = [*every_hook(12), "blocks.5.attn.hook_z", "blocks.5.mlp.hook_post"]
    exact, fast = (make_engine(find_model("gpt2"), hooks, products, device) for products in ("float32", "bfloat16"))
    assert isinstance(exact, Gpt2Engine)
    ours, rough, theirs = (
        run(exact, real_sequences),
        run(fast, real_sequences),
        lens_cache("gpt2", real_sequences, hooks),
    )
    for rows, true in zip(ours, theirs, strict=True):
        assert max(oracles.row_error(rows[hook], true[hook]) for hook in hooks) < 1e-4
    errors = [
        oracles.row_error(a[hook], b[hook])
        for a, b in zip(rough, ours, strict=True)
        for hook in hooks
        if "resid" in hook
    ]
    assert 0 < np.mean(errors) < 0.02


@pytest.mark.model
@pytest.mark.parametrize("name", ["distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_other_models_give_their_hidden_states_after_one_bos(name, tmp_path):
    texts = ["A cat.", "A much longer text, which pads the other if anything does."]
    ax.extract_activations(tmp_path, texts, name="texts", model=name, hooks="resid_post", layers=2, dtype="float32")
    ours, ids = ax.open_store(tmp_path)["texts"], [oracles.tokens(name, text) for text in texts]
    with torch.no_grad():
        theirs = [
            oracles.load(name)[0](torch.tensor([one]), output_hidden_states=True).hidden_states[3][0] for one in ids
        ]
    assert ours.rows["token_id"].tolist() == list(itertools.chain(*ids))
    assert oracles.row_error(ours.to_numpy(), np.vstack(theirs)) < 1e-4


@pytest.mark.model
@pytest.mark.parametrize("shard_rows", [8, None])
def test_bert_gives_its_hidden_states_for_each_text_alone(tmp_path, shard_rows):
    name, texts = "google-bert/bert-base-uncased", ["A cat.", "A much longer text, which spans several small parts."]
    how = {"hooks": "resid_post", "layers": 2, "dtype": "float32", "shard_rows": shard_rows}
    ax.extract_activations(tmp_path, texts, name="texts", model=name, **how)
    ours, ids = ax.open_store(tmp_path)["texts"], AutoTokenizer.from_pretrained(name)(texts).input_ids
    with torch.no_grad():
        model = AutoModel.from_pretrained(name)
        theirs = [model(torch.tensor([one]), output_hidden_states=True).hidden_states[3][0] for one in ids]
    assert ours.rows["token_id"].tolist() == list(itertools.chain(*ids))
    assert oracles.row_error(ours.to_numpy(), np.vstack(theirs)) < 1e-4


@pytest.mark.model
def test_a_hook_that_pythia_lacks_is_not_dropped_in_silence(tmp_path):
    with pytest.raises(ax.ActstoreError, match=r"has no .*resid_mid"):
        ax.extract_activations(tmp_path, ["a"], name="a", model="pythia-70m", hooks="resid_post,resid_mid")


@pytest.mark.model
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_half_keeps_the_mean_rows_error_under_its_bound_at_every_layer(name, device):
    """Pythia's last blocks are 5% off if their attention is rounded too."""
    model = find_model(name)
    ids = oracles.tokens(name, (files("actstore.commands") / "corpus/prose.jsonl").read_text()[:900])
    hooks = [hook_name(layer, "resid_post") for layer in range(model.layers - 1)]
    engine = make_engine(model, [*hooks, "blocks.4.hook_attn_out"], "float16", device)
    assert engine.warning is None
    assert isinstance(engine, Gpt2Engine | PackedEngine)
    (ours,) = run(engine, [ids])
    with torch.no_grad():
        theirs = oracles.load(name)[0](torch.tensor([ids]), output_hidden_states=True).hidden_states[1:]
    errors = [oracles.mean_row_error(ours[hook], rows[0].numpy()) for hook, rows in zip(hooks, theirs, strict=False)]
    assert 1e-4 < max(errors) < 0.0015
