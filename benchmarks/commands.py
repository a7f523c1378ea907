"""Each command that needs no model, beside what a user would write for a .npy file: `python -m benchmarks.commands`.

Nothing is cached but the files' pages. In Python both sides have their imports done, and as commands each is a new
process.
"""

import argparse
import io
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stderr
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import actstore as ax
from actstore.cli.parsing import program
from benchmarks import measuring
from benchmarks.by_hand import PEERS

SHAPES = {"small": (2000, 384), "wide": (12_000, 2048), "tall": (400_000, 160)}
HOOKS = {"rows": "blocks.0.hook_resid_post", "other": "blocks.1.hook_resid_post"}
COMMANDS = {
    "query --top": "query acts made --layers 0 --along v --top 20",
    "query --unlike": "query acts made --layers 0 --unlike 'made[label = 0]' --top 20",
    "query -o": "query acts 'made[label = 1]' --layers 0 -o out.npy",
    "analyze cosine": "analyze cosine acts made --layers 0",
    "analyze norms": "analyze norms acts made --layers 0",
    "analyze spectrum": "analyze spectrum acts made --layers 0",
    "analyze reconstruction": "analyze reconstruction acts made --fit made -k 10 --layers 0",
    "analyze pca": "analyze pca acts made --layers 0",
    "analyze tsne": "analyze tsne acts made --layers 0 --max-points 1000",
    "analyze similarity": "analyze similarity acts made",
    "analyze features": "analyze features acts made --layers 0",
    "vector make": (
        "vector make acts new --dataset 'made[label = 1]' --baseline 'made[label = 0]' --layers 0 --overwrite"
    ),
    "classify": "classify acts v made --layers 0 --positive 'label = 1'",
    "probe": "probe acts made --layers 0 --label label",
    "import": f"import scratch rows.npy --name made --hook {HOOKS['rows']} --model made-up --metadata labels.parquet",
    "copy": "copy acts made scratch --layers 0",
    "annotate": "annotate acts made more.parquet --on id --overwrite",
    "verify": "verify acts",
}


def make_inputs(count: int, width: int) -> None:
    """Rows whose variance falls off by direction, as activations' does, with a label that shifts them a little."""
    random = np.random.default_rng(0)
    labels = pd.DataFrame({"id": np.arange(count), "label": random.integers(2, size=count)})
    labels.to_parquet("labels.parquet")
    vector = random.standard_normal(width, np.float32) / width**0.5
    np.save("vector.npy", vector)
    rotation = np.linalg.qr(random.standard_normal((width, width), np.float32))[0]
    for name, hook in HOOKS.items():
        values = random.standard_normal((count, width), np.float32) * (5 / np.arange(1, width + 1, dtype="f4") ** 0.5)
        values = values @ rotation + 1 + labels[["label"]].to_numpy(np.float32) * vector
        np.save(f"{name}.npy", values.astype(np.float16))
        ax.import_activations("acts", f"{name}.npy", name="made", hook=hook, model="made-up", metadata=labels)
    store = ax.open_store("acts")
    store.vectors["v"] = ax.Vector({HOOKS["rows"]: vector}, store.model)


def seconds_of(work: Callable[[], object]) -> float:
    for folder in ("acts/cache", "scratch"):
        shutil.rmtree(folder, ignore_errors=True)
    labels = pd.read_parquet("labels.parquet")
    labels[["id"]].assign(rating=np.random.default_rng().random(len(labels))).to_parquet("more.parquet")
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_this_process(words: list[str]) -> None:
    """Like a call in Python, it gives its result without printing it."""
    with mock.patch("actstore.cli.parsing.show"), redirect_stderr(io.StringIO()):
        program().main(words, standalone_mode=False)


def race(ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> str:
    times = [(seconds_of(ours), seconds_of(theirs)) for _ in range(rounds)]
    own, other = (statistics.median(some) for some in zip(*times, strict=True))
    return f"{other / own:.2f} ({own:.2g} s)"


def cells(name: str, rounds: int, as_processes: bool) -> list[str]:
    words = shlex.split(COMMANDS[name])
    here = Path.cwd()
    racers = [(lambda: in_this_process(words), lambda: PEERS[name](here))]
    for work in racers[0]:
        seconds_of(work)  # so that their imports are done
    if as_processes:
        script = [sys.executable, Path(__file__).with_name("by_hand.py"), here, name]
        racers.append((lambda: measuring.run(sys.executable, "-m", "actstore", *words), lambda: measuring.run(*script)))
    return [race(ours, theirs, rounds) for ours, theirs in racers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(COMMANDS), choices=COMMANDS)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), help="names, or ROWSxWIDTH")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python-only", action="store_true")
    options = parser.parse_args()
    table: dict[str, list[str]] = {name: [] for name in options.only}
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            make_inputs(*SHAPES.get(shape) or map(int, shape.split("x")))
            for name, line in table.items():
                line += cells(name, options.rounds, not options.python_only)
    ways = ["Python"] if options.python_only else ["Python", "command"]
    heads = [f"{shape}, {way}" for shape in options.shapes for way in ways]
    print("actstore's speed over the hand-written code's, and its time.\n")
    print(f"| | {' | '.join(heads)} |\n|{'---|' * (len(heads) + 1)}")
    for name, line in table.items():
        print(f"| `{name}` | {' | '.join(line)} |")


if __name__ == "__main__":
    main()
