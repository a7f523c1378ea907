"""What a researcher would write without actstore, each at its best: sorted batches, no gradients and no logits.

    python benchmarks/peers.py PEER MODEL TEXTS.json FOLDER

Each saves every block's output as float16, a .npy file a layer, and prints its steady-state speed. It imports nothing
of actstore, so that it can run in an environment of its own.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

BATCH_TOKENS = 1024  # on a CPU; larger batches pad more and are no faster

Forward = Callable[[Tensor], list[Tensor]]  # from padded tokens to each block's output


def blocks_of(model: Any) -> Any:
    return model.h if hasattr(model, "h") else model.layers


def hugging_face(model: Any, only_last: bool = False) -> Forward:
    """Blocks are hooked, since the last of `hidden_states` has passed the final LayerNorm."""
    outputs: list[Tensor] = []
    for block in blocks_of(model)[-1 if only_last else 0 :]:
        block.register_forward_hook(lambda _, x, y: outputs.append(y[0] if isinstance(y, tuple) else y))

    def forward(tokens: Tensor) -> list[Tensor]:
        outputs.clear()
        model(tokens, use_cache=False)  # padding is on the right, so it needs no mask, which would slow attention
        return outputs

    return forward


def load(peer: str, name: str) -> Forward:
    if peer.startswith("hf"):
        from transformers import AutoModel

        return hugging_face(AutoModel.from_pretrained(name, dtype=getattr(torch, peer.removeprefix("hf-"))).eval())
    if peer == "interp-engine":
        from interp_engine import Address, capture, load_model

        eager = load_model(name, backend="eager", device="cpu", dtype="float32")
        points = [Address("resid_post", layer) for layer in range(eager.n_layers)]

        def captured(tokens: Tensor) -> list[Tensor]:
            cache = capture(eager, tokens, points)
            return [cache[point] for point in points]

        return captured
    if peer == "nnsight":
        from nnsight import NNsight
        from transformers import AutoModel

        traced = NNsight(AutoModel.from_pretrained(name).eval())

        def trace(tokens: Tensor) -> list[Tensor]:
            outputs = []
            with traced.trace(tokens, use_cache=False):
                for block in blocks_of(traced):
                    outputs.append(block.output)
            return [output[0] if isinstance(output, tuple) else output for output in outputs]

        return trace
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(name, device="cpu")
    hooks = [f"blocks.{layer}.hook_resid_post" for layer in range(bridge.cfg.n_layers)]

    def cached(tokens: Tensor) -> list[Tensor]:
        _, cache = bridge.run_with_cache(tokens, names_filter=hooks, stop_at_layer=len(hooks))
        return [cache[hook] for hook in hooks]

    return cached


def sorted_batches(sequences: list[list[int]], budget: int) -> Iterator[list[int]]:
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
    while order:
        size = max(budget // len(sequences[order[0]]), 1)
        yield order[:size]
        del order[:size]


@torch.inference_mode()
def save(forward: Forward, sequences: list[list[int]], folder: Path, budget: int, device: str = "cpu") -> None:
    starts, files = np.cumsum([0, *map(len, sequences)]), []
    for batch in sorted_batches(sequences, budget):
        lengths = torch.tensor([len(sequences[index]) for index in batch], device=device)
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(sequences[index]) for index in batch], True).to(device)
        mask = torch.arange(tokens.shape[1], device=device) < lengths[:, None]
        rows = np.concatenate([np.arange(starts[index], starts[index + 1]) for index in batch])
        for layer, values in enumerate(forward(tokens)):
            if layer == len(files):
                shape = (int(starts[-1]), values.shape[-1])
                files.append(np.lib.format.open_memmap(folder / f"{layer}.npy", "w+", np.float16, shape))
            files[layer][rows] = values[mask].half().cpu().numpy()
    for file in files:
        file.flush()


def main(peer: str, name: str, texts: str, folder: str) -> None:
    from transformers import AutoTokenizer

    tokenizer, forward = AutoTokenizer.from_pretrained(name), load(peer, name)
    sequences = [[tokenizer.bos_token_id, *ids] for ids in tokenizer(json.loads(Path(texts).read_bytes())).input_ids]
    Path(folder).mkdir()
    start = time.perf_counter()
    save(forward, sequences, Path(folder), BATCH_TOKENS)
    print(json.dumps([{"tokens_per_second": sum(map(len, sequences)) / (time.perf_counter() - start)}]))


if __name__ == "__main__":
    main(*sys.argv[1:])
