"""Extraction side by side: `python -m benchmarks.extraction FOLDER`, for a folder of real .txt files.

Every contender saves each block's output for the same texts as float16, in a process of its own. They take turns.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from actstore.models.devices import multiplies_natively
from actstore.models.model import find_model
from actstore.models.precision import products_for
from benchmarks import measuring
from benchmarks.ceiling import best_flops, flops_per_token
from benchmarks.texts import SHAPES, make_texts

CPU = torch.device("cpu")
OURS = ("exact", "fast")
PEERS = ("transformer-lens", "hf-float32", "hf-bfloat16")
ELSEWHERE = ("nnsight", "interp-engine")  # peers that actstore's environment lacks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--shape", choices=SHAPES, default="mixed", help="short is 5 tokens, and long 1,024")
    parser.add_argument("--tokens", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=3)
    has_bfloat16 = multiplies_natively(torch.bfloat16, CPU)
    able = [name for name in (*OURS, *PEERS) if name not in ("fast", "hf-bfloat16") or has_bfloat16]
    parser.add_argument("--only", nargs="+", choices=[*OURS, *PEERS], default=able)
    parser.add_argument("--without", nargs="+", choices=PEERS, default=[])
    for peer in ELSEWHERE:
        parser.add_argument(f"--{peer}", dest=peer, type=Path, help=f"the Python of an environment that has {peer}")
    options = parser.parse_args()

    model = find_model(options.model)
    texts, lengths = make_texts(options.texts, model, options.shape, options.tokens)
    pythons = {peer: vars(options)[peer] for peer in ELSEWHERE if vars(options)[peer]}
    names = [*(name for name in options.only if name not in options.without), *pythons]
    runs, ceilings = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (inputs := folder / "texts.json").write_text(json.dumps(texts))
        for _ in range(options.rounds):
            for name in names:
                shutil.rmtree(folder / name, ignore_errors=True)
                if name in OURS:
                    flops = best_flops(model.width, getattr(torch, products_for(name, on_gpu=False)), CPU)
                    ceilings[name].append(flops / flops_per_token(model, lengths))
                    how = ["--model", options.model, "--hooks", "resid_post", "--precision", name, "--device", "cpu"]
                    run = measuring.actstore("extract", folder / name, inputs, "--name", "texts", *how)
                else:
                    python = pythons.get(name, sys.executable)
                    run = measuring.run(
                        python, Path(__file__).with_name("peers.py"), name, model.folder, inputs, folder / name
                    )
                runs[name].append(run)
                print(f"{name}: {run.seconds:.1f} s", file=sys.stderr)
        print(f"{len(texts):,} texts, {sum(lengths):,} tokens. Medians and ranges of {options.rounds} rounds.\n")
        report(runs, ceilings)


def report(runs: dict[str, list[measuring.Run]], ceilings: dict[str, list[float]]) -> None:
    speeds = {name: [json.loads(run.output)[0]["tokens_per_second"] for run in some] for name, some in runs.items()}
    seconds = {name: [run.seconds for run in some] for name, some in runs.items()}
    print("| contender | whole command, s | steady state, tokens/s | peak GB |\n|---|---|---|---|")
    for name, some in runs.items():
        peak = max(run.gigabytes for run in some)
        print(f"| {name} | {measuring.spread(seconds[name], '.1f')} | {measuring.spread(speeds[name])} | {peak:.1f} |")
    for name, some in ceilings.items():
        print(f"| the ceiling of {name} | | {measuring.spread(some)} | |")
    print("\n| actstore | against | whole command | steady state |\n|---|---|---|---|")
    for ours in ceilings:
        speed = statistics.median(speeds[ours])
        for peer in (name for name in runs if name not in OURS):
            whole = statistics.median(seconds[peer]) / statistics.median(seconds[ours])
            print(f"| {ours} | {peer} | {whole:.2f} | {speed / statistics.median(speeds[peer]):.2f} |")
        print(f"| {ours} | its ceiling | | {speed / statistics.median(ceilings[ours]):.0%} |")


if __name__ == "__main__":
    main()
