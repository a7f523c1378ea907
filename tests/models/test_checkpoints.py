"""Checkpoints and hardware that would give wrong values unless they are handled or refused."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import actstore as ax
from actstore.errors import UsageError
from actstore.models import files
from actstore.models.configs import NO_LIMIT
from actstore.models.devices import gpu_fault
from actstore.models.model import find_model, recorded_model
from actstore.records import ModelRecord
from tests.models.checkpoints import alone, save
from tests.models.shrinking import save_shrunk
from tests.models.test_model import FIRST, SEQUENCES, change, record
from tests.oracles import row_error
from tests.pretend_gpu import pretend_gpu

COMMIT = "c0" * 20


def extracted(store, model, **options):
    options = {"hooks": FIRST, "no_bos": True, "dtype": "float32", "precision": "exact"} | options
    ax.extract_activations(store, SEQUENCES, name="a", model=model, **options)
    return ax.open_store(store)["a"]


def assert_refused(store, model, words, **options):
    with pytest.raises(UsageError, match=words):
        extracted(store, model, **options)
    assert not store.exists()


def in_fp8(folder, scale_name, settings):
    """Quantise the projections of a Llama, and return the first block's outputs with the weights that this means."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save(folder, "llama")).eval()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        tiles = weights[name].unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
        scales = tiles.abs().amax(dim=(1, 3), keepdim=True) / 448
        rounded = (tiles / scales).to(torch.float8_e4m3fn)
        model.get_parameter(name).data = (rounded.float() * scales).view_as(weights[name])
        weights |= {name: rounded.view_as(weights[name]), f"{name}_{scale_name}": scales[:, 0, :, 0].contiguous()}
    save_file(weights, folder / "model.safetensors")
    change(folder / "config.json", **({"quantization_config": settings} if settings else {}))
    return np.vstack([alone(model, ids)[FIRST] for ids in SEQUENCES])


@pytest.mark.parametrize("hooks", [FIRST, f"{FIRST},attn.v"])
def test_fp8_is_widened_even_where_the_gpu_could_multiply_it(tmp_path, monkeypatch, hooks):
    theirs = in_fp8(tmp_path / "m", "scale_inv", {"quant_method": "fp8", "weight_block_size": [16, 16]})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    ours = extracted(tmp_path / "a", tmp_path / "m", device="cpu", hooks=hooks)
    assert row_error(ours.select(hooks=FIRST).to_numpy(), theirs) < 1e-4


@pytest.mark.parametrize(
    ("scale_name", "settings", "words"),
    [
        ("scale", {"quant_method": "modelopt"}, "is quantised with modelopt"),
        ("scale", {"quant_method": "fp8", "weight_block_size": [16, 16]}, r"has .*down_proj\.weight_scale, "),
        ("scale", None, r"has .*layers\.0\.mlp\.down_proj\.weight_scale, .*does not use"),
        ("scale_inv", {"quant_method": "fp8", "weight_block_size": [20, 20]}, "blocks of 20, which do not divide"),
    ],
)
def test_other_quantised_weights_are_refused(tmp_path, scale_name, settings, words):
    in_fp8(tmp_path / "m", scale_name, settings)
    assert_refused(tmp_path / "a", tmp_path / "m", words)


def test_mxfp4_is_widened(tmp_path):
    folder = save(tmp_path / "m", "gpt_oss", torch.bfloat16, intermediate_size=64)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    weights = {name: weight.clone() for name, weight in load_file(f"{folder}/model.safetensors").items()}
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        powers = torch.randint(-5, -2, codes.shape[:-1])
        meant = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** powers[..., None]
        model.get_parameter(name).data = meant.flatten(2).transpose(1, 2).contiguous()
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        weights[f"{name}_scales"] = (powers + 127).byte()
    theirs = np.vstack([alone(model, ids)[FIRST] for ids in SEQUENCES])
    save_file(weights, tmp_path / "quantised")
    shutil.move(tmp_path / "quantised", tmp_path / "m/model.safetensors")
    change(tmp_path / "m/config.json", quantization_config={"quant_method": "mxfp4"})
    assert row_error(extracted(tmp_path / "a", folder).to_numpy(), theirs) < 1e-4


def add_tensors(folder, *names):
    weights = {name: weight.clone() for name, weight in load_file(f"{folder}/model.safetensors").items()}
    save_file(weights | {name: torch.ones(32) for name in names}, f"{folder}/model.safetensors")


@pytest.mark.parametrize(
    ("kind", "harmless", "unused"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.self_attn.o_proj.bias"),
        ("llama", "model.layers.1.self_attn.o_proj.bias", "model.embed_tokens.weight_scale"),
        ("llama", "vision_model.layers.0.mlp.weight", "model.layers.0.self_attn.q_norm.weight"),
        ("tiny", "transformer.h.0.attn.masked_bias", "transformer.h.0.mlp.c_fc.SCB"),
    ],
)
def test_a_tensor_that_a_block_leaves_unused_is_refused(tmp_path, tiny, kind, harmless, unused):
    folder = str(shutil.copytree(tiny, tmp_path / "m")) if kind == "tiny" else save(tmp_path / "m", kind)
    theirs = np.vstack([alone(folder, ids)[FIRST] for ids in SEQUENCES])
    add_tensors(folder, harmless)
    assert row_error(extracted(tmp_path / "a", folder).to_numpy(), theirs) < 1e-4
    add_tensors(folder, unused)
    assert_refused(tmp_path / "b", folder, f"has .*{unused.partition('.')[2]}, which its architecture does not use")


def test_transformer_lens_is_refused_where_it_attends_differently(tmp_path):
    folder = save(tmp_path / "m", "falcon", alibi=True, multi_query=False, num_key_value_heads=None, ffn_hidden_size=48)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    ours = extracted(tmp_path / "a", folder, hooks=f"{FIRST},attn_out").select(hooks=FIRST).to_numpy()
    assert row_error(ours, np.vstack([alone(model, ids)[FIRST] for ids in SEQUENCES])) < 1e-4
    assert_refused(tmp_path / "b", folder, "TransformerLens, whose run .* does not agree", hooks=f"{FIRST},mlp.pre")


@pytest.mark.parametrize("hooks", ["mlp.post", "mlp.pre", "mlp.post,attn.v"])
def test_a_mixture_of_experts_has_no_hidden_units(tmp_path, hooks):
    assert_refused(tmp_path / "a", save(tmp_path / "m", "mixtral"), "has no hook 'mlp.p", hooks=hooks)


@pytest.mark.parametrize(
    ("kind", "settings", "context"),
    [
        ("mpt", {"max_seq_len": 8192, "max_position_embeddings": None}, 8192),
        ("mamba", {"max_position_embeddings": None}, NO_LIMIT),
        ("data2vec-text", {"pad_token_id": 1}, 78),
    ],
)
def test_the_context_is_the_models_own_or_none(tmp_path, kind, settings, context):
    assert find_model(save(tmp_path, kind, **settings)).context == context


@pytest.fixture
def longer_tokenizer(tiny, tmp_path):
    """A copy of the tiny model whose tokenizer has one token more."""
    folder = Path(shutil.copytree(tiny, tmp_path / "m"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["wte", "lm_head"]}, {"target_modules": ["wte"]}])
def test_an_adapter_brings_its_added_token(tiny, longer_tokenizer, tmp_path, settings):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    base.resize_token_embeddings(258, mean_resizing=False)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **settings)).eval()
    adapted.save_pretrained(tmp_path / "lora")
    for file in longer_tokenizer.glob("token*"):
        shutil.copy(file, tmp_path / "lora")
    ax.extract_activations(tmp_path / "a", ["<new>"], name="a", model=tmp_path / "lora", hooks=FIRST, dtype="float32")
    assert row_error(ax.open_store(tmp_path / "a")["a"].to_numpy(), alone(adapted, [256, 257])[FIRST]) < 1e-4


def test_an_end_token_that_only_the_tokenizer_names_ends_a_text(longer_tokenizer):
    change(longer_tokenizer / "tokenizer_config.json", eos_token="<new>")
    assert find_model(str(longer_tokenizer)).ends == {256, 257}


@pytest.fixture
def xet_cache(tiny, tmp_path, monkeypatch):
    """The tiny model as `someone/model@refs/pr/1`, laid out as the Hub's client does with Xet."""
    repository, shared = tmp_path / "hub/models--someone--model", tmp_path / "hub/blobs/ab" / ("ab" * 32)
    snapshot = Path(shutil.copytree(tiny, repository / "snapshots" / COMMIT))
    blob = repository / "blobs" / hashlib.sha256((snapshot / "model.safetensors").read_bytes()).hexdigest()
    for folder in (shared.parent, blob.parent, repository / "refs/refs/pr"):
        folder.mkdir(parents=True)
    (snapshot / "model.safetensors").rename(shared)
    blob.symlink_to(f"../../blobs/ab/{shared.name}")
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs/refs/pr/1").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return "someone/model@refs/pr/1"


def test_the_same_bytes_have_one_digest_and_an_old_xet_digest_still_matches(xet_cache, tiny, other_tiny):
    cached = record(xet_cache)
    assert cached.weights == record(tiny).weights
    old = ModelRecord(name=xet_cache, weights=hashlib.sha256(b"ab" * 32).hexdigest()[:32])
    assert old.is_same(cached)
    assert cached.is_same(old)
    assert not cached.is_same(record(other_tiny))


def test_a_store_records_the_commit_and_names_it_once_the_branch_has_moved(xet_cache, other_tiny, tmp_path):
    extracted(tmp_path / "a", xet_cache)
    repository = tmp_path / "hub/models--someone--model"
    shutil.copytree(other_tiny, repository / "snapshots" / ("d1" * 20))
    (repository / "refs/refs/pr/1").write_text("d1" * 20)
    with pytest.raises(UsageError, match=f"weights differ .it was someone/model@{COMMIT}"):
        extracted(tmp_path / "a", xet_cache, hooks="mlp_out")
    assert "blocks.0.hook_mlp_out" in extracted(tmp_path / "a", f"someone/model@{COMMIT}", hooks="mlp_out").hooks
    stored = ax.open_store(tmp_path / "a").model
    assert recorded_model(stored).weights == stored.weights
    assert find_model(stored.name, commit="e2" * 20).folder.name == "d1" * 20


def test_a_file_that_is_merely_named_like_a_digest_is_read(tmp_path):
    (tmp_path / ("ab" * 32)).write_bytes(b"weights")
    (tmp_path / "model.safetensors").symlink_to("ab" * 32)
    assert files.digest(tmp_path / "model.safetensors") == hashlib.sha256(b"weights").hexdigest()


@pytest.mark.parametrize(("capability", "step"), [((7, 0), "whl/cu126"), ((13, 0), "--upgrade")])
def test_a_gpu_that_torch_has_no_kernels_for_is_explained(tiny, tmp_path, monkeypatch, capability, step):
    def no_kernel(*_):
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")

    with pretend_gpu(capability):
        assert gpu_fault() is None
        monkeypatch.setattr(torch.Tensor, "add_", no_kernel)
        assert_refused(tmp_path / "a", tiny, f"has no kernels for this GPU.*{step}.*device='cpu'")


@pytest.mark.parametrize(("kind", "expected"), [("bert", True), ("llama", False)])
def test_a_record_tells_an_encoder(tmp_path, kind, expected):
    assert record(save(tmp_path, kind)).is_encoder == expected


def test_a_token_without_an_embedding_is_refused_before_any_write(longer_tokenizer, tmp_path):
    with pytest.raises(UsageError, match=r"token '<new>', which the tokenizer .* 257 embeddings lack"):
        ax.extract_activations(tmp_path / "a", ["fine", "a <new> one"], name="a", model=longer_tokenizer)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(("kind", "group", "layer"), [("rwkv", "causal", 2), ("deberta-v2", "masked", 1)])
def test_a_blocks_input_has_a_second_name_only_if_it_is_the_output_before(tmp_path, kind, group, layer):
    model = save_shrunk(tmp_path / "m", kind, group)
    block = model.get_submodule("deberta.encoder.layer" if group == "masked" else "rwkv.blocks")[layer]
    inputs = []
    with torch.no_grad(), block.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0])):
        for ids in SEQUENCES:
            model(torch.tensor([ids]))
    dataset = extracted(tmp_path / "a", tmp_path / "m", hooks="resid")
    assert dataset.select(hooks="resid_pre", layers=3).to_numpy().shape == (42, 32)
    with pytest.raises(UsageError, match=f"has no layer {layer} of resid_pre"):
        dataset.select(hooks="resid_pre", layers=layer)
    dataset = extracted(tmp_path / "a", tmp_path / "m", hooks="resid_pre")
    assert row_error(dataset.select(hooks=f"blocks.{layer}.hook_resid_pre").to_numpy(), np.vstack(inputs)) < 1e-4
