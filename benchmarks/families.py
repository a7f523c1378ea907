"""Other families beside Llama, with random weights at SmolLM2-135M's shape: `python -m benchmarks.families`."""

import argparse
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import actstore as ax
from benchmarks import measuring
from benchmarks.cuda import random_sequences

SHAPE = {
    "vocab_size": 2000,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "pad_token_id": 0,
}
FAMILIES = {
    "llama": {},
    "stablelm": {},
    "granite": {},
    "glm4": {},
    "gemma4_text": {"global_head_dim": 64, "hidden_size_per_layer_input": 0},
    "qwen3_5_text": {
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 64),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 3),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    sequences, speeds = random_sequences(options.tokens, SHAPE["vocab_size"]), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for kind, settings in FAMILIES.items():
            config = AutoConfig.for_model(kind, **SHAPE, **settings)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / kind)
        for _ in range(options.rounds):
            for kind in FAMILIES:
                how = {"model": folder / kind, "no_bos": True, "device": "cpu"}
                summary = ax.extract_activations(folder / "out", sequences, name="random", **how)
                speeds[kind].append(summary.records()[0]["tokens_per_second"])
                shutil.rmtree(folder / "out")
    print("| family | tokens/s | over Llama |\n|---|---|---|")
    for kind, some in speeds.items():
        ratio = statistics.median(some) / statistics.median(speeds["llama"])
        print(f"| {kind} | {measuring.spread(some)} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
