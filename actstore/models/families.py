"""The families of decoders that the packed engine knows, and where each hook lies among their modules.

A family may be listed if its tokens meet only inside Hugging Face's attention interface. tests/models/test_families.py
holds every one against Hugging Face and TransformerLens.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Tap(NamedTuple):
    module: str  # within a block; "" is the block itself
    side: Literal["input", "output"]


BLOCK_TAPS = {"hook_resid_pre": Tap("", "input"), "hook_resid_post": Tap("", "output")}
HIDDEN_UNITS = "mlp.hook_post"


@dataclass(frozen=True)
class Family:
    """Names of modules within a block. The defaults are Llama's."""

    attention: str = "self_attn"  # its output is added to the residual stream
    mlp: str = "mlp"  # and so is this one's
    after_attention: str | None = "post_attention_layernorm"  # reads the stream between them; None if they run abreast
    mlp_down: str | None = "mlp.down_proj"  # reads the hidden units; None in a mixture of experts

    @property
    def taps(self) -> dict[str, Tap]:
        """By the end of the hook's name."""
        taps = {**BLOCK_TAPS, "hook_attn_out": Tap(self.attention, "output"), "hook_mlp_out": Tap(self.mlp, "output")}
        if self.after_attention:
            taps["hook_resid_mid"] = Tap(self.after_attention, "input")
        if self.mlp_down:
            taps[HIDDEN_UNITS] = Tap(self.mlp_down, "input")
        return taps


_LLAMA = Family()
_EXPERTS = Family(mlp_down=None)
_GEMMA_2 = Family("post_attention_layernorm", "post_feedforward_layernorm", "pre_feedforward_layernorm")
_OLMO_2 = Family("post_attention_layernorm", "post_feedforward_layernorm", "mlp")

# By `model_type`
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "ministral", "qwen2", "qwen3", "gemma", "phi3", "olmo", "smollm3"], _LLAMA),
    **dict.fromkeys(["mixtral", "qwen2_moe", "qwen3_moe", "phimoe", "olmoe", "gpt_oss"], _EXPERTS),
    **dict.fromkeys(["gemma2", "gemma3_text"], _GEMMA_2),
    **dict.fromkeys(["olmo2", "olmo3"], _OLMO_2),
    "phi": Family(after_attention=None, mlp_down="mlp.fc2"),
    "gpt_neox": Family("attention", mlp_down="mlp.dense_4h_to_h"),
    "gpt2": Family("attn", after_attention="ln_2", mlp_down="mlp.c_proj"),
}
# Multimodal checkpoints that give a text to their decoder as it is
WRAPPERS = {"gemma3", "mistral3", "llava"}
# Encoders whose rows do not change under padding with an attention mask
MASKED_ENCODERS = {"bert", "roberta", "xlm-roberta", "distilbert", "electra"}
