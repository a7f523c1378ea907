"""Reading through an SAE and the logit lens: `python -m benchmarks.readouts TEXTS`."""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.saes.sae import SAEMetadata
from transformers import AutoModel, AutoModelForCausalLM, LlamaConfig

import actstore as ax
from actstore import analyze
from benchmarks import measuring
from benchmarks.synthetic import NAME, make_store
from benchmarks.texts import read_pages

LAYER = 6
HOOK = f"blocks.{LAYER}.hook_resid_post"
BATCH = 512


def make_sae(folder: Path, rows: torch.Tensor, features: int, hook: str) -> Any:
    """A random one, whose biases make about 60 features active in each of these rows."""
    config = StandardSAEConfig(rows.shape[1], features, metadata=SAEMetadata(hook_name=hook))
    sae = StandardSAE(config).requires_grad_(False)
    sae.b_dec.copy_(rows.mean(dim=0))
    inputs = ((rows[:256] - sae.b_dec) @ sae.W_enc).flatten()
    sae.b_enc.fill_(-inputs.topk(256 * 60).values[-1].item())
    sae.save_model(folder)
    return sae


def speeds(texts: Path, scratch: Path, windows: int, rounds: int) -> None:
    options = {"model": "gpt2", "hooks": HOOK, "window": 128, "windows_per_text": windows}
    ax.extract_activations(scratch / "acts", ["\n".join(read_pages(texts))], name="web", **options)
    dataset = ax.open_store(scratch / "acts")["web"]
    rows = dataset.select(where="position > 0").to_torch()
    ids = torch.tensor(dataset.rows["token_id"].to_numpy()).view(-1, 128).long()
    sae = make_sae(scratch / "sae", rows, 24_576, HOOK)
    model = AutoModel.from_pretrained("gpt2", n_layer=LAYER + 1)
    model.ln_f = torch.nn.Identity()
    vector = analyze.feature_vector(dataset)

    def features() -> None:
        shutil.rmtree(scratch / "acts" / "cache", ignore_errors=True)
        analyze.features(dataset.select(through=scratch / "sae"))

    def encode() -> None:
        for batch in rows.split(BATCH):
            sae.encode(batch)

    def run_again() -> None:
        for batch in ids.split(BATCH // 128):
            sae.encode(model(batch).last_hidden_state)

    contenders: dict[str, Callable[[], object]] = {
        "`analyze features`": features,
        "the bare encoder, on rows in memory": encode,
        "GPT-2 again up to that layer, and the encoder": run_again,
        "one feature's top examples": lambda: analyze.query(dataset.select(through=scratch / "sae"), neuron=7, top=20),
        "`query --along`": lambda: analyze.query(dataset, along=vector, top=20),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    dataset.select(through=scratch / "sae")  # loads it
    with torch.no_grad():
        for _ in range(rounds):
            for name, work in contenders.items():
                start = time.perf_counter()
                work()
                seconds[name].append(time.perf_counter() - start)
    print(f"{len(rows):,} rows of GPT-2, and 24,576 features.\n\n| | seconds |\n|---|---|")
    for name, some in seconds.items():
        print(f"| {name} | {measuring.spread(some, '.3g')} |")


def memory(scratch: Path, rows: int) -> None:
    config = LlamaConfig(vocab_size=128_000, hidden_size=256, num_hidden_layers=1, intermediate_size=64)
    AutoModelForCausalLM.from_config(config).save_pretrained(scratch / "llama")
    print("\n| `analyze features` through | rows | peak GB | the readout's weights, GB |\n|---|---|---|---|")
    for count in (rows // 10, rows):
        wide = make_store(scratch / f"wide-{count}", count)
        if count < rows:
            make_sae(scratch / "wide", wide[NAME].to_torch(), 131_072, wide[NAME].hooks[0])
        peak = measuring.actstore("analyze", "features", wide.location, NAME, "--through", scratch / "wide").gigabytes
        print(f"| 131,072 features | {count:,} | {peak:.2f} | {2 * 131_072 * 768 * 4 / 1e9:.2f} |")
    for count in (rows // 10, rows):
        ids = torch.randint(128_000, (count // 100, 100)).tolist()
        ax.extract_activations(scratch / "lens", ids, name=f"n{count}", model=scratch / "llama", hooks="resid_post")
        peak = measuring.actstore("analyze", "features", scratch / "lens", f"n{count}", "--through", "logits").gigabytes
        print(f"| logits of 128,000 tokens | {count:,} | {peak:.2f} | {128_000 * 256 * 4 / 1e9:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a folder of real .txt files")
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--rows", type=int, default=10_000, help="of the larger runs that show memory")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        speeds(options.texts, Path(scratch), options.windows, options.rounds)
        memory(Path(scratch), options.rows)


if __name__ == "__main__":
    main()
