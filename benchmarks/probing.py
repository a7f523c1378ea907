"""Cross-validated probes against a scikit-learn loop over arrays in memory: `python -m benchmarks.probing`.

Both get the same folds. actstore's time includes reading the store, cutting the folds and computing the intervals.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import actstore as ax
from benchmarks import measuring

Rows = NDArray[np.float32]


def made_up(labels: NDArray[np.int64], width: int, seed: int, decay: float) -> Rows:
    """Rows whose deviations along their principal axes fall as rank ** -decay."""
    random = np.random.default_rng(seed)
    rows = random.standard_normal((len(labels), width), np.float32)
    rows += np.outer(labels, random.normal(size=width) / width**0.5).astype(np.float32)
    mixing = np.arange(1, width + 1)[:, None] ** -decay * np.linalg.qr(random.normal(size=(width, width))).Q
    return np.asarray(rows @ mixing.astype(np.float32))


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """CPU seconds, and seconds on the clock."""
    cpu, clock = time.process_time(), time.perf_counter()
    work()
    return time.process_time() - cpu, time.perf_counter() - clock


def compare(title: str, selection: ax.Selection, arrays: list[Rows], rounds: int) -> None:
    """`arrays` has the rows of each of the selection's hooks."""
    with tempfile.TemporaryDirectory() as scratch:
        ax.probe(selection, label="label", predictions=Path(scratch, "ours.parquet"))
        ours = pd.read_parquet(Path(scratch, "ours.parquet"), columns=["label", "fold", "prediction"])
    first = ours[: len(arrays[0])]
    theirs = []

    def loop() -> None:
        theirs.clear()
        for rows in arrays:
            model = make_pipeline(StandardScaler(), LogisticRegression(C=8 / rows.shape[1], max_iter=2000))
            theirs.append(cross_val_predict(model, rows, first["label"].to_numpy(), cv=PredefinedSplit(first["fold"])))

    times = np.array([[timed(lambda: ax.probe(selection, label="label")), timed(loop)] for _ in range(rounds)])
    print(f"{title}: {np.mean(np.concatenate(theirs) == ours['prediction']):.2%} of the predictions agree")
    for name, (own, other) in zip(("CPU", "clock"), times.T, strict=True):
        seconds = f"actstore {measuring.spread(own, '.2f')}, scikit-learn {measuring.spread(other, '.2f')}"
        print(f"  {name} seconds: {seconds}; {measuring.spread(other / own, '.1f')} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=2000, help="for the heads and for the layers")
    parser.add_argument("--rows", type=int, default=200_000, help="for the one large probe")
    parser.add_argument("--decay", type=float, default=0.6, help="0 gives white noise, which is easiest to fit")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:

        def stored(name: str, hook: str, layers: list[Rows], model: str) -> ax.Selection:
            metadata = pd.DataFrame({"label": np.arange(len(layers[0])) % 2})
            for layer, rows in enumerate(layers):
                how = {"name": name, "hook": hook.format(layer), "model": model, "metadata": metadata}
                ax.import_activations(Path(scratch, name), rows, **how)
            return ax.open_store(Path(scratch, name))[name]

        labels = np.arange(options.texts) % 2
        heads = [made_up(labels, 64, seed, options.decay) for seed in range(144)]
        layers = [np.hstack(heads[first : first + 12]) for first in range(0, 144, 12)]
        ax.extract_activations(Path(scratch, "heads"), ["So that the store knows GPT-2's heads."], name="one", layers=0)
        selection = stored("heads", "blocks.{}.attn.hook_z", layers, "gpt2").select(hooks="blocks.*.attn.hook_z:*")
        compare(f"144 heads of {options.texts:,} × 64", selection, heads, options.rounds)

        layers = [made_up(labels, 768, seed, options.decay) for seed in range(12)]
        selection = stored("layers", "blocks.{}.hook_resid_post", layers, "made-up")
        compare(f"12 layers of {options.texts:,} × 768", selection, layers, options.rounds)

        layers = [made_up(np.arange(options.rows) % 2, 256, 0, options.decay)]
        selection = stored("large", "blocks.{}.hook_resid_post", layers, "made-up")
        compare(f"{options.rows:,} × 256", selection, layers, options.rounds)


if __name__ == "__main__":
    main()
