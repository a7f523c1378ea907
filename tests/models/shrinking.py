"""Any language model that transformers knows, shrunk to a tiny random checkpoint."""

import contextlib
import copy
import warnings
from string import ascii_letters

import torch
import transformers
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMaskedLM
from transformers.models.auto import modeling_auto

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
FAMILIES = {
    "causal": sorted(_CAUSAL),
    "masked": sorted(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "multimodal": sorted(_CAUSAL & modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys()),
}
LOADERS = {"causal": AutoModelForCausalLM, "masked": AutoModelForMaskedLM, "multimodal": AutoModelForImageTextToText}
LAYERS, VOCABULARY, CONTEXT = 4, 50, 80
MOST_WEIGHTS = 20_000_000

# Each size, with the names that the families give it
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    CONTEXT: "max_position_embeddings n_positions max_seq_len context_length max_target_positions",
    32: """hidden_size d_model n_embd dim embedding_size word_embed_proj_dim emb_dim lru_width attention_hidden_size
        embedding_dim input_embedding_size output_embedding_size block_dim out_hidden_size vision_output_dim
        projector_input_dim projector_output_dim""",
    48: """intermediate_size ffn_dim n_inner d_inner dff hidden_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim
        intermediate_size_mlp shared_intermediate_size dense_intermediate_size prefix_dense_intermediate_size dim_ff""",
    16: """moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank
        q_lora_rank expert_ffn_hidden_size global_head_dim mamba_d_head mamba_head_dim""",
    8: """head_dim d_head dim_head kv_channels v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        hidden_size_per_layer_input mamba_d_state state_size ssm_state_size index_head_dim chunk_size mamba_chunk_size
        swa_head_dim""",
    5: "sliding_window attention_chunk_size attention_window_size window_size sliding_window_size",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_value_heads mamba_n_heads mamba_num_heads
        qk_rope_head_dim qk_nope_head_dim rotary_dim linear_num_heads zero_expert_num swa_num_attention_heads
        num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        depth num_global_layers attention_heads""",
    2: """num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads top_k_experts index_n_heads
        swa_num_key_value_heads num_experts_per_token eos_token_id num_kv_shared_layers""",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id attn_layer_offset
        num_expert_group""",
    0: "pad_token_id",
}
CHANGED = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deberta-v2": {"conv_kernel_size": 3},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48},
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 8},
    "esm": {"vocab_size": VOCABULARY},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 4},
    "luke": {"entity_vocab_size": 8},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [2]},
    "neomme": {"head_dim": 16},
    "reformer": {"axial_pos_shape": [8, 10], "axial_pos_embds_dim": [16, 16], "attn_layers": ["local"] * LAYERS},
    "rwkv": {"rescale_every": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"attention_hidden_size": 64, "num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    """The settings that make a configuration small, those of its parts too."""
    written = config.to_dict()
    settings = {}
    for size, names in SIZES.items():
        for name in names.split():
            if name in written and (
                isinstance(written[name], int) or name.endswith(("token_id", "value_heads", "per_tok"))
            ):
                settings[name] = size
    if "kv_lora_rank" in settings:  # latent attention has no groups of heads, and derives their width
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = 4
    if written.get("head_dim", 0) is None:
        settings["head_dim"] = 8
    for name in ("layer_types", "mlp_layer_types", "layers_block_type"):
        if isinstance(written.get(name), list):
            kinds = list(dict.fromkeys(written[name]))
            settings[name] = (kinds * LAYERS)[:LAYERS]
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = {"model_type": part.model_type, **_shrunk(part)}
    if "initializer_range" in written:
        settings["initializer_range"] = 0.2
    return settings | CHANGED.get(config.model_type, {})


def shrunk_model(kind, group):
    """Return the model in float32, or None if these sizes do not give one that runs."""
    loader = LOADERS[group]
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), torch.no_grad():
        usual = AutoConfig.for_model(kind)
        settings = _shrunk(usual)
        if group == "causal" and (kind in FAMILIES["masked"] or kind == "bert-generation"):
            settings["is_decoder"] = True
        config = AutoConfig.for_model(kind, **settings)
        with torch.device("meta"):
            if loader.from_config(config).num_parameters() > MOST_WEIGHTS:
                return None
        torch.manual_seed(0)
        model = loader.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():  # zeros, and gains of 1, would hide their misuse
                parameter += 0.1 * torch.randn_like(parameter)
        if copy.deepcopy(model)(input_ids=torch.arange(3, 40)[None], use_cache=False).logits.isfinite().all():
            return model
    return None


def save_shrunk(folder, kind, group="causal"):
    """Save it in bfloat16, as most are, with a token for each of some letters. Return what loads, or None."""
    transformers.logging.disable_progress_bar()
    if (model := shrunk_model(kind, group)) is None:
        return None
    model.to(torch.bfloat16).save_pretrained(folder)
    letters = Tokenizer(models.BPE({letter: token for token, letter in enumerate(ascii_letters[:VOCABULARY])}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    return type(model).from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()
