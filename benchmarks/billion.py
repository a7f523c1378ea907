"""Small questions of a large store: `python -m benchmarks.billion FOLDER`.

It builds two stores of rows of width 4 in FOLDER, unless they are there: one of a billion rows in 61,036 parts, and one
of a tenth of that. They take 14 GB. Each question is asked in a new process, and its time leaves out the imports.
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import actstore as ax
from benchmarks import measuring
from benchmarks.synthetic import NAME, make_store

LENGTH = 128


def middle(dataset: ax.Selection) -> int:
    return len(dataset) // LENGTH // 2


def with_rows(selection: ax.Selection) -> object:
    return selection.to_numpy(), selection.rows


QUESTIONS: dict[str, Callable[[ax.Selection], object]] = {
    "one document": lambda all: with_rows(all.select(where=f"document = {middle(all)}")),
    "a range of an ordered column": lambda all: with_rows(all.select(where="day BETWEEN 3 AND 4")),
    "a sample of 10,000 rows": lambda all: all.select(sample=10_000).to_numpy(),
    "the same with its columns": lambda all: with_rows(all.select(sample=10_000)),
    "the first shuffled batch": lambda all: next(iter(all.batches(256, shuffle=True, buffer_rows=8192))),
    "`to_xarray`": lambda all: all.to_xarray(),
}


def ask(store: str, question: str) -> None:
    """Prints the seconds, and the number of the store's files that were opened."""
    import actstore.store.read.filters
    import actstore.store.read.frames  # noqa: F401

    __import__({"the first shuffled batch": "torch", "`to_xarray`": "xarray"}.get(question, "pandas"))
    opened = set[str]()
    sys.addaudithook(lambda event, about: event == "open" and str(about[0]).startswith(store) and opened.add(about[0]))
    start = time.perf_counter()
    QUESTIONS[question](ax.open_store(store)[NAME])
    print(json.dumps([time.perf_counter() - start, len(opened)]))


def question(store: Path, name: str) -> str:
    run = measuring.run(sys.executable, "-m", "benchmarks.billion", store, "--ask", name)
    seconds, files = json.loads(run.output)
    return f"{seconds:.2f} s, {run.gigabytes:.2f} GB, {files:,} files"


def command(*arguments: object) -> str:
    run = measuring.run(sys.executable, "-m", "actstore", *arguments)
    return f"{run.seconds:.1f} s, {run.gigabytes:.2f} GB"


def scan(store: Path) -> str:
    """Under a filter that passes everything, and that no earlier run has cached."""
    return command("analyze", "cosine", store, f"{NAME}[day < {time.time_ns()}]")


def annotate(store: Path) -> str:
    count = len(ax.open_store(store)[NAME]) // LENGTH
    table, random = store.with_suffix(".parquet"), np.random.default_rng(0)
    pq.write_table(pa.table({"document": random.permutation(count), "rating": random.integers(5, size=count)}), table)
    return command("annotate", store, NAME, table, "--on", "document", "--overwrite")


def explore(store: Path) -> str:
    """From starting the command to the overview on the screen, and then to the default map."""
    from benchmarks.explorer import OPEN_VIEW
    from tests.browsers import chromium
    from tests.typed import interruptible

    with chromium() as browser:
        page, start = browser.new_page(), time.perf_counter()
        with subprocess.Popen([*interruptible(), "explore", store, "--no-browser"], stdout=subprocess.PIPE) as server:
            try:
                page.goto(server.stdout.readline().decode())
                page.get_by_label(f"Map: {NAME}").wait_for()
                first = time.perf_counter() - start
                return f"{first:.1f} s; {page.evaluate(OPEN_VIEW, f'map?dataset={NAME}'):.1f} s"
            finally:
                server.send_signal(signal.SIGINT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000_000)
    parser.add_argument("--only", default="", help="measure only the rows of the table that hold these words")
    parser.add_argument("--ask", choices=QUESTIONS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ask:
        return ask(str(options.folder), options.ask)

    stores = {rows: options.folder.resolve() / str(rows) for rows in (options.rows // 10, options.rows)}
    for rows, store in stores.items():
        if not store.exists():
            make_store(store, rows, width=4, sequence_length=LENGTH)
    cases: dict[str, Callable[[Path], str]] = {
        **{name: lambda store, name=name: question(store, name) for name in QUESTIONS},
        "printing `query`, as a command": lambda store: command("query", store, NAME),
        "`explore`: the first screen; a PCA map": explore,
        "`analyze cosine` of every row": scan,
        "`annotate` of every document": annotate,
    }
    sizes = (
        f"{rows:,} rows, {ax.open_store(store).info().records()[0]['parts']:,} parts" for rows, store in stores.items()
    )
    print(f"| | {' | '.join(sizes)} |\n|---|---|---|")
    for name, case in cases.items():
        if options.only in name:
            print(f"| {name} | {' | '.join(map(case, stores.values()))} |", flush=True)
    return None


if __name__ == "__main__":
    main()
