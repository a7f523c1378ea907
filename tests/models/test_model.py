import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import actstore as ax
from actstore.errors import StorageError, UsageError
from actstore.extract.run.parts import Setup
from actstore.models import files
from actstore.models.engines import choose_hooks, make_engine
from actstore.models.model import find_model
from actstore.records import ModelRecord
from tests.models.checkpoints import alone, config_of, run, save, sequences_of
from tests.oracles import row_error

FIRST, SEQUENCES = "blocks.0.hook_resid_post", sequences_of(30, 12)


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def record(folder):
    return ModelRecord(**find_model(str(folder)).identity)


@pytest.fixture
def copied(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def test_a_changed_setting_is_another_model_for_the_driver_and_for_a_worker(copied, tmp_path):
    ax.extract_activations(tmp_path / "a", ["one"], name="a", model=copied)
    change(copied / "config.json", layer_norm_epsilon=0.1)
    with pytest.raises(UsageError, match=r"layer_norm_epsilon was 1e-05 and is now 0\.1"):
        ax.extract_activations(tmp_path / "a", ["two"], name="b")
    dataset = SimpleNamespace(model=ax.open_store(tmp_path / "a").model, require_visible=lambda: None)
    with pytest.raises(UsageError, match=r"not the store's model: layer_norm_epsilon .* same files on every node"):
        Setup(str(copied), dataset.model, (), "float32", "cpu").find_model()


def test_a_changed_tokenizer_is_another_model(copied, tiny):
    change(copied / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert record(tiny).difference(record(copied)) == "its tokenizer differs"


def test_what_changes_no_value_leaves_a_model_the_same(copied, tiny):
    change(copied / "config.json", transformers_version="9", use_cache=False, resid_pdrop=0.5, eos_token_id=3)
    change(copied / "tokenizer.json")
    change(copied / "tokenizer_config.json", chat_template="{{ messages }}")
    assert record(tiny).is_same(record(copied))


def test_a_setting_that_was_left_to_its_default_counts_too(tmp_path):
    save(tmp_path, "olmo2")
    before = record(tmp_path)
    change(tmp_path / "config.json", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0})
    assert "rope_parameters.rope_type" in before.difference(record(tmp_path))


def test_end_tokens_come_from_both_files(copied):
    change(copied / "generation_config.json", eos_token_id=[7, 9])
    assert find_model(str(copied)).ends == {7, 9, 256}


@pytest.mark.parametrize(("numbers", "whole"), [([0, 1, 2], True), ([1, 2], True), ([0, 2], False), ([1], False)])
def test_shards_count_from_zero_or_one(tmp_path, numbers, whole):
    for number in numbers:
        (tmp_path / f"model-{number:05}-of-00002.safetensors").touch()
    assert len(files.weight_files(tmp_path)) == len(numbers) * whole


@pytest.fixture
def hub(monkeypatch, tiny):
    """Stands in for the Hub's client. It has nothing cached, and answers with each of these statuses in turn."""
    from huggingface_hub import errors

    statuses = []

    def download(repository, local_files_only, **_):
        if local_files_only:
            raise errors.LocalEntryNotFoundError("It is not cached.")
        if (status := statuses.pop(0)) == 200:
            return tiny
        response = SimpleNamespace(status_code=401 if status == "gated" else status, headers={}, request=None)
        if status in ("gated", 401):
            raise (errors.GatedRepoError if status == "gated" else errors.HfHubHTTPError)("401.", response=response)
        raise errors.LocalEntryNotFoundError("No answer.") from errors.HfHubHTTPError("Busy.", response=response)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(files, "_PAUSES", (0, 0))
    return statuses


@pytest.mark.parametrize("status", ["gated", 401])
def test_a_gated_model_asks_for_a_login(hub, status):
    hub.append(status)
    with pytest.raises(UsageError, match=r"gated.*`hf auth login`, or set HF_TOKEN"):
        find_model("someone/model")


def test_a_passing_error_of_the_hub_is_waited_out_and_a_lasting_one_can_be_retried(hub, tiny):
    hub += [503, 429, 200, 500, 500, 500]
    assert find_model("someone/model").folder == Path(tiny)
    with pytest.raises(StorageError, match="Hub cannot be reached"):
        find_model("someone/model")


def test_a_dry_run_reads_no_weights_and_gpt2_needs_no_torch(copied, tmp_path):
    llama = Path(save(tmp_path / "llama", "llama"))
    for folder in (copied, llama):
        (folder / "model.safetensors").write_bytes(b"not weights")
    for hooks, width in (("mlp.post", 48), ("attn.z", 64)):
        how = {"model": llama, "hooks": hooks, "layers": 1, "dry_run": True}
        assert ax.extract_activations(tmp_path / "a", [[1, 5]], name="a", **how).records()[0]["bytes"] == 4 * width
    call = f"ax.extract_activations({str(tmp_path / 'a')!r}, ['a'], name='a', model={str(copied)!r}, dry_run=True)"
    program = f"import sys, actstore as ax; {call}; print({{'torch', 'transformers'}} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


def test_an_encoder_decoder_is_refused_before_anything_is_written(tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.T5Model(config).save_pretrained(tmp_path / "t5")
    with pytest.raises(UsageError, match="is an encoder-decoder model"):
        ax.extract_activations(tmp_path / "a", [[3, 4]], name="a", model=tmp_path / "t5")
    assert not (tmp_path / "a").exists()


def test_a_missing_weight_is_not_made_up_unless_it_lies_past_the_deepest_hook(tmp_path):
    model = find_model(save(tmp_path, "llama"))
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file({name: weight.clone() for name, weight in weights.items()}, tmp_path / "model.safetensors")
    make_engine(model, [FIRST], "float32", "cpu")
    with pytest.raises(UsageError, match=r"lacks .*layers\.1\.mlp\.up_proj\.weight"):
        make_engine(model, ["blocks.1.hook_resid_post"], "float32", "cpu")


def test_a_model_too_large_for_the_gpu_is_explained(tiny, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("actstore.models.engines.gpt2_forward.gpt2_weights", full)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=24 * 10**9))
    with pytest.raises(UsageError, match=r"weights take 14\d\.\d kB .* the GPU has 24\.0 GB\. Use a larger GPU"):
        make_engine(find_model(tiny), [FIRST], "float32", "cpu")


def test_a_multimodal_checkpoint_gives_its_decoder_and_installs_nothing(tmp_path, monkeypatch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.SiglipVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3_text"), vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    commands = []
    monkeypatch.setattr(subprocess, "check_call", commands.append)
    model, theirs = find_model(str(tmp_path)), alone(str(tmp_path), SEQUENCES[0])
    for hooks in ([FIRST], [FIRST, "loss"], list(choose_hooks(model, f"{FIRST},attn.z", None))):
        engine = make_engine(model, hooks, "float32", "cpu")
        assert engine.may_cut
        assert row_error(run(engine, SEQUENCES)[0][FIRST], theirs[FIRST]) < 1e-4
    assert not commands


def adapt(folder, base, loader=transformers.AutoModelForCausalLM, **settings):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(loader.from_pretrained(base, dtype=torch.float32), config).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    ("kind", "loader", "settings"),
    [
        ("llama", "AutoModelForCausalLM", {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "use_dora": True}),
        ("gpt2", "AutoModelForCausalLM", {"fan_in_fan_out": True}),
        ("gemma", "AutoModelForCausalLM", {"target_modules": ["q_proj", "lm_head"]}),  # its head is tied
        ("gemma", "AutoModelForCausalLM", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("bert", "AutoModel", {"task_type": "FEATURE_EXTRACTION"}),
        ("bert", "AutoModelForSequenceClassification", {"task_type": "SEQ_CLS"}),
    ],
)
def test_a_lora_adapter_gives_the_values_of_peft(tmp_path, kind, loader, settings):
    base = save(tmp_path / "base", kind, torch.bfloat16)
    adapted = adapt(tmp_path / "lora", base, getattr(transformers, loader), **settings)
    with torch.no_grad():
        states = [adapted(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states for ids in SEQUENCES]
    for number, hooks in enumerate([FIRST, f"{FIRST},attn.z"] if kind == "llama" else [FIRST]):
        how = {"model": tmp_path / "lora", "hooks": hooks, "no_bos": True, "dtype": "float32"}
        ax.extract_activations(tmp_path / "a", SEQUENCES, name=f"a{number}", **how)
        ours = ax.open_store(tmp_path / "a")[f"a{number}"].select(hooks=FIRST).to_numpy()
        assert row_error(ours, np.vstack([state[1][0] for state in states])) < 1e-4


def test_an_adapter_is_part_of_the_identity_and_must_fit_its_base(tmp_path):
    base, file = save(tmp_path / "base", "llama"), tmp_path / "lora/adapter_config.json"
    adapt(tmp_path / "lora", base, task_type="CAUSAL_LM")
    before = record(tmp_path / "lora")
    assert before.difference(record(base)) == "its weights differ"
    change(file, lora_alpha=99)
    assert before.difference(record(tmp_path / "lora")) == "adapter.lora_alpha was 8 and is now 99"
    change(file, task_type="FEATURE_EXTRACTION")
    with pytest.raises(UsageError, match="does not fit its base model"):
        make_engine(find_model(str(tmp_path / "lora")), [FIRST], "float32", "cpu")
    change(file, base_model_name_or_path="./gone")
    with pytest.raises(UsageError, match=r"is an adapter for .*Cannot find the model '\./gone'"):
        find_model(str(tmp_path / "lora"))
    change(file, peft_type="PROMPT_TUNING")
    with pytest.raises(UsageError, match="not a LoRA adapter"):
        find_model(str(tmp_path / "lora"))
