"""The error of each precision against a float32 Hugging Face loop: `python -m benchmarks.precision FOLDER`.

On a CPU without bfloat16 instructions their arithmetic is emulated: bfloat16 in and out, summed in float32.
"""

import argparse
import contextlib
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import actstore as ax
from actstore.analyze.cosine_bias import mean_pairwise_cosine
from actstore.models.devices import multiplies_natively
from actstore.models.model import find_model
from benchmarks import peers
from benchmarks.texts import make_texts

OURS = {
    "exact": {"precision": "exact"},
    "half": {"precision": "half"},
    "fast": {"precision": "fast"},
    "exact, as int8": {"precision": "exact", "dtype": "int8"},
}


class EmulatedProducts(TorchDispatchMode):
    """torch's own emulation of a bfloat16 product is a hundred times slower."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default) and args[0].dtype == torch.bfloat16:
            return function(*(tensor.float() for tensor in args), **(kwargs or {})).bfloat16()
        return function(*args, **(kwargs or {}))


def errors(folder: Path, layers: int, lengths: list[int]) -> None:
    """Cosines and vectors leave position 0 out. The vector is the mean of the odd texts less that of the even ones."""
    later = np.concatenate([np.arange(length) > 0 for length in lengths])
    odd = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)[later]

    def measures(name: str, layer: int) -> tuple[np.ndarray, float, np.ndarray]:
        if name.startswith("hf"):
            rows = np.load(folder / name / f"{layer}.npy").astype(np.float64)
        else:
            rows = ax.open_store(folder / name)["texts"].select(layers=layer).to_numpy("float64")
        kept = rows[later]
        units = (1 / np.linalg.norm(kept, axis=1)) @ kept
        return rows, mean_pairwise_cosine(units, len(kept)), kept[odd].mean(axis=0) - kept[~odd].mean(axis=0)

    found = defaultdict(list)
    for layer in range(layers):
        true_rows, true_cosine, true_vector = measures("hf-float32", layer)
        for name in (*OURS, "hf-bfloat16"):
            rows, cosine, vector = measures(name, layer)
            error = np.linalg.norm(rows - true_rows, axis=1) / np.linalg.norm(true_rows, axis=1)
            off = np.linalg.norm(vector - true_vector) / np.linalg.norm(true_vector)
            found[name].append((error.mean(), error.max(), abs(cosine - true_cosine), off))
    print("| against hf-float32 | mean row | worst row | cosine bias, worst layer | vector, worst layer |")
    print("|---|---|---|---|---|")
    for name, lines in found.items():
        _, worst, cosine, vector = np.max(lines, axis=0)
        print(f"| {name} | {np.mean(lines, axis=0)[0]:.3%} | {worst:.2%} | {cosine:.1e} | {vector:.3%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--tokens", type=int, default=6000)
    options = parser.parse_args()

    model = find_model(options.model)
    texts, lengths = make_texts(options.texts, model, "mixed", options.tokens)
    sequences = [[model.bos, *found.ids] for found in model.encode(texts)]
    emulated = not multiplies_natively(torch.bfloat16, torch.device("cpu"))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as emulation:
        if emulated:
            emulation.enter_context(mock.patch("actstore.models.precision._has_bfloat16", return_value=True))
            emulation.enter_context(EmulatedProducts())
        folder = Path(scratch)
        for name, choices in OURS.items():
            how: dict[str, Any] = {"model": options.model, "hooks": "resid_post", **choices}
            ax.extract_activations(folder / name, texts, name="texts", device="cpu", **how)
        for peer in ("hf-float32", "hf-bfloat16"):
            (folder / peer).mkdir()
            peers.save(peers.load(peer, str(model.folder)), sequences, folder / peer, peers.BATCH_TOKENS)
        print(f"{len(texts):,} texts, {sum(lengths):,} tokens; bfloat16 {'emulated' if emulated else 'in hardware'}.\n")
        errors(folder, model.layers, lengths)
        size = sum(file.stat().st_size for file in (folder / "exact, as int8").glob("data/**/c/*/0"))
        print(f"\nThe shards of int8 take {size / (sum(lengths) * model.layers * model.width):.3f} bytes a value.")


if __name__ == "__main__":
    main()
