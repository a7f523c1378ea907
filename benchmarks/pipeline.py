"""What lies between the model and the disk: `python -m benchmarks.pipeline FOLDER`, for a folder in memory.

The model only looks up an embedding of width 4,096, so all the time is that of packing, converting, checksums and
writing. Its peer does the same look-ups, and appends them to one file as float16.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig

import actstore as ax
from benchmarks import measuring
from benchmarks.cuda import random_sequences

WIDTH, VOCABULARY, BATCH_TOKENS = 4096, 2000, 2048


def ours(model: Path, sequences: list[list[int]], folder: Path) -> None:
    how = {"hooks": "blocks.0.hook_resid_pre", "no_bos": True, "device": "cpu"}
    ax.extract_activations(folder, sequences, name="random", model=model, **how)


def plain(model: Path, sequences: list[list[int]], folder: Path) -> None:
    table = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    folder.mkdir()
    with (folder / "rows").open("wb") as file:
        for tokens in torch.from_numpy(np.concatenate(sequences)).split(BATCH_TOKENS):
            file.write(table.index_select(0, tokens).half().numpy())
        os.fsync(file.fileno())


def longest_wait(work: Callable[[], None]) -> tuple[float, float]:
    """The seconds that the work takes, and how long in 99 cases of 100 another thread waits for the GIL meanwhile."""
    waits, done = [], threading.Event()

    def watch() -> None:
        while not done.is_set():
            start = time.perf_counter()
            time.sleep(0.005)
            waits.append(time.perf_counter() - start - 0.005)

    watcher, start = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    work()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return seconds, float(np.quantile(waits, 0.99))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="such as /dev/shm")
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    sequences = random_sequences(options.gigabytes * 1e9 / (2 * WIDTH), VOCABULARY)
    size = 2 * WIDTH * sum(map(len, sequences)) / 1e9
    runs: dict[Callable[..., None], list[tuple[float, float]]] = {ours: [], plain: []}
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        model, out = Path(scratch, "model"), Path(scratch, "out")
        sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8}
        AutoModelForCausalLM.from_config(
            LlamaConfig(vocab_size=VOCABULARY, hidden_size=WIDTH, **sizes)
        ).save_pretrained(model)
        for _ in range(options.rounds):
            for contender, measured in runs.items():
                measured.append(longest_wait(lambda run=contender: run(model, sequences, out)))
                shutil.rmtree(out)
    print(f"| {size:.1f} GB | GB/s | a thread's wait, 99th percentile, ms |\n|---|---|---|")
    for contender, measured in runs.items():
        speeds, waits = [size / seconds for seconds, _ in measured], [1000 * wait for _, wait in measured]
        print(f"| {contender.__name__} | {measuring.spread(speeds, '.2f')} | {measuring.spread(waits, '.1f')} |")
    for name, pick in (("median", statistics.median), ("best", min)):
        seconds = {contender: pick([time for time, _ in measured]) for contender, measured in runs.items()}
        print(f"\nBy each one's {name} round, actstore is {seconds[plain] / seconds[ours]:.2f} times as fast.")


if __name__ == "__main__":
    main()
