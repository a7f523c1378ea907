"""The peak memory of whole commands, at one size and at a tenth of it: `python -m benchmarks.memory`."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from actstore.hooks import hook_name
from benchmarks import measuring
from benchmarks.synthetic import NAME, make_store


def extraction(folder: Path, rows: int) -> measuring.Run:
    """A model of two narrow blocks, so that what grows with the corpus would show, and soon."""
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=64)).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained("gpt2").save_pretrained(folder / "model")
    random, words = np.random.default_rng(0), np.array([" the", " of", " and", " cat", " ran", " far", " blue", " is"])
    with (folder / "texts.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": "".join(random.choice(words, 127))}) + "\n" for _ in range(rows // 128))
    return measuring.actstore(
        "extract", folder / "acts", folder / "texts.jsonl", "--name", NAME, "--model", folder / "model"
    )


def long_context(folder: Path, tokens: int) -> measuring.Run:
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64, "intermediate_size": 128}
    LlamaForCausalLM(LlamaConfig(vocab_size=50_257, max_position_embeddings=16_384, **sizes)).save_pretrained(
        folder / "model"
    )
    AutoTokenizer.from_pretrained("gpt2").save_pretrained(folder / "model")
    (folder / "text.txt").write_text(" the" * (tokens - 1))
    return measuring.actstore(
        "extract", folder / "acts", folder / "text.txt", "--name", NAME, "--model", folder / "model"
    )


def analysis(folder: Path, rows: int, command: str) -> measuring.Run:
    make_store(folder, rows // 512 * 512, sequence_length=512)
    return measuring.actstore("analyze", command, folder, NAME)


def extra_large(folder: Path, rows: int) -> measuring.Run:
    make_store(folder, rows, 1600, [hook_name(0, "resid_pre"), *(hook_name(n, "resid_post") for n in range(48))])
    return measuring.actstore("analyze", "spectrum", folder, NAME)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    rows = parser.parse_args().rows
    cases = [
        *((f"extract, {n:,} tokens", extraction, n) for n in (rows // 2, 5 * rows)),
        *((f"extract, one text of {n:,} tokens", long_context, n) for n in (1000, 10_000)),
        *((f"analyze spectrum, {n:,} rows of 768", analysis, n, "spectrum") for n in (rows // 10, rows)),
        *((f"analyze geometry, {n // 512:,} windows of 512", analysis, n, "geometry") for n in (rows // 10, rows)),
        (f"analyze spectrum, 49 hooks of {rows // 60:,} rows of 1,600", extra_large, rows // 60),
    ]
    print("| command | peak GB | seconds |\n|---|---|---|")
    for name, case, *arguments in cases:
        with tempfile.TemporaryDirectory() as folder:
            run = case(Path(folder), *arguments)
        print(f"| {name} | {run.gigabytes:.2f} | {run.seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
