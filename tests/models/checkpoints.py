"""Tiny random checkpoints of many families, with their unusual features switched on, and an oracle for them."""

import functools

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from actstore.models.devices import full_float32

LAYERS, VOCABULARY, BOS = 2, 50, 1
WINDOW = {"sliding_window": 5}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FEW = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LLAMA_4 = {"num_local_experts": 2, "intermediate_size_mlp": 48}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 20}
LONG_ROPE = {"original_max_position_embeddings": 20, **rope("longrope", **FACTORS, original_max_position_embeddings=20)}
PACKED = {
    "llama": {**rope("llama3", **SCALED, low_freq_factor=1.0, high_freq_factor=4.0), "mlp_bias": True, "head_dim": 16},
    "mistral": {**WINDOW, **rope("dynamic", factor=2.0), "head_dim": 8},
    "ministral": {**MIXED, "head_dim": 8},
    "qwen2": {**MIXED, "use_sliding_window": True, **rope("yarn", **SCALED)},
    "qwen3": {**MIXED, "use_sliding_window": True, "head_dim": 8, **rope("linear", factor=2.0)},
    "gemma": {"head_dim": 8},
    "phi3": {**WINDOW, **LONG_ROPE},
    "olmo": {"clip_qkv": 0.5},
    "smollm3": {"no_rope_layers": [0, 1]},
    "mixtral": {**WINDOW, **FEW, "num_local_experts": 4},
    "qwen2_moe": {**MIXED, **FEW, "use_sliding_window": True, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {**FEW, "num_experts": 4, "mlp_only_layers": [0]},
    "phimoe": {
        **WINDOW,
        "num_local_experts": 4,
        **rope("longrope", **FACTORS, original_max_position_embeddings=20, short_mscale=1.1, long_mscale=1.5),
    },
    "olmoe": {**FEW, "num_experts": 4, "num_key_value_heads": 4},
    "gpt_oss": {**MIXED, **FEW, "num_local_experts": 4, "head_dim": 8, **rope("yarn", **SCALED)},
    "gemma2": {
        **MIXED,
        "head_dim": 8,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 5,
    },
    "gemma3_text": {**MIXED, "head_dim": 8, "query_pre_attn_scalar": 5},
    "olmo2": {},
    "olmo3": MIXED,
    "phi": {"partial_rotary_factor": 0.5},
    "gpt_neox": {"num_key_value_heads": None},
    "gpt2": {"num_key_value_heads": None, "n_inner": 48, "activation_function": "relu"},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "cohere2": {**MIXED, "logit_scale": 0.3},
    "stablelm": {"partial_rotary_factor": 0.5, "use_qkv_bias": True},
    "glm4": {"head_dim": 8},
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.2, "logits_scaling": 4.0},
    "gemma4_text": {
        **MIXED,
        "head_dim": 8,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "deepseek_v3": {
        **FEW,
        **dict.fromkeys(["n_routed_experts", "num_key_value_heads", "qk_rope_head_dim", "v_head_dim"], 4),
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_nope_head_dim"], 8),
        **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    },
    # Only past the trial's 12 tokens are its queries scaled.
    "ministral3": {"head_dim": 8, **rope("yarn", **SCALED, llama_4_scaling_beta=0.5)},
}
PADDED = {
    "mamba": {"state_size": 4},
    "bloom": {},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 8,
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_num_value_heads"], 4),
        "linear_num_key_heads": 2,
    },
    # Past the trial's 12 tokens, its attention ends at a chunk's border, and its queries are scaled by their index.
    "llama4_text": {"attention_chunk_size": 16, "floor_scale": 16, "no_rope_layers": [1, 0], "head_dim": 8, **LLAMA_4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
ENCODERS = {"bert": {}, "roberta": {}, "xlm-roberta": {}, "distilbert": {"hidden_dim": 48}, "electra": {}, "mpnet": {}}


def config_of(kind, **changed):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "max_position_embeddings": 80}
    tokens = {"bos_token_id": BOS, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.2}
    settings = sizes | tokens | (PACKED | PADDED | ENCODERS).get(kind, {}) | changed
    return AutoConfig.for_model(kind, **{name: value for name, value in settings.items() if value is not None})


def save(folder, kind, dtype=torch.float32, **changed):
    torch.manual_seed(0)
    model = (AutoModel if kind in ENCODERS else AutoModelForCausalLM).from_config(config_of(kind, **changed))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases of 0 and gains of 1 would hide their misuse
                parameter += 0.1 * torch.randn_like(parameter)
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder)
    return str(folder)


def sequences_of(*lengths):
    """Random sequences that start with the BOS. Every second one shares half of itself with the one before."""
    random, sequences = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        start = sequences[-1][: max(length // 2, 1)] if number % 2 else [BOS]
        sequences.append([*start, *random.integers(3, VOCABULARY, length - len(start)).tolist()])
    return sequences


@functools.cache
def _reference(folder, loader):
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def alone(folder, ids, loader=AutoModelForCausalLM):
    """Block 0's input and output, and a decoder's losses, as Hugging Face gives them for one sequence."""
    model = _reference(folder, loader) if isinstance(folder, str) else folder
    with torch.no_grad():
        output = model(input_ids=torch.tensor([ids]), output_hidden_states=True)
    states = [state[0].numpy() for state in output.hidden_states]
    if model.config.model_type == "mamba":  # its list starts with block 0's output
        states.insert(0, model.get_input_embeddings().weight[ids].detach().numpy())
    values = {"blocks.0.hook_resid_pre": states[0], "blocks.0.hook_resid_post": states[1]}
    if "logits" in output:
        chosen = output.logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        values["loss"] = np.append(0, -chosen.numpy())[:, None]
    return values


def run(engine, sequences, last_only=False):
    """For each sequence, an engine's rows by hook."""
    rows, arrays = [{} for _ in sequences], [np.array(ids) for ids in sequences]

    def take(batch, hook, values, wanted):
        values = values if wanted is None else values[wanted]
        ends = np.cumsum([1 if last_only else len(sequences[index]) for index in batch])
        for index, some in zip(batch, np.split(values.float().cpu().numpy().copy(), ends[:-1]), strict=True):
            rows[index][hook] = some

    with full_float32():
        for batch in engine.batches(arrays):
            engine.prepare([arrays[index] for index in batch], last_only)(functools.partial(take, batch))
    return rows
