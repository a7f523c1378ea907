"""Every benchmark for a CPU, one after another: `python -m benchmarks TEXTS STORES`."""

import argparse
import subprocess
import sys

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", help="a folder of real .txt files")
parser.add_argument("stores", help="a folder with 14 GB free, where the large stores are kept")
options = parser.parse_args()
texts = options.texts

smol = ["extraction", texts, "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--without", "transformer-lens"]
for name, *arguments in (
    ["extraction", texts, "--tokens", "20000"],
    *(["extraction", texts, "--shape", shape, "--tokens", "6000"] for shape in ("short", "long")),
    [*smol, "--tokens", "15000"],
    [*smol, "--tokens", "15000", "--model", "HuggingFaceTB/SmolLM2-360M-Instruct"],
    *([*smol, "--shape", shape, "--tokens", "4000"] for shape in ("short", "long")),
    [*smol, "--shape", "prompted", "--tokens", "44400", "--rounds", "1"],
    ["families"],
    ["pipeline", "/dev/shm"],
    ["precision", texts],
    ["precision", texts, "--model", "HuggingFaceTB/SmolLM2-135M-Instruct"],
    ["planning", texts],
    ["reading"],
    ["analysis"],
    ["readouts", texts],
    ["probing"],
    ["commands"],
    ["memory"],
    ["steering"],
    ["preferences"],
    ["generation"],
    ["explorer"],
    ["scaling"],
    ["bucket"],
    ["billion", options.stores],
):
    print(f"\n## {' '.join([name, *arguments])}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)
