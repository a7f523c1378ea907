"""How extraction scales over workers and parts, and in storage requests: `python -m benchmarks.scaling`."""

import argparse
import os
import resource
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from obstore.store import MemoryStore

import actstore as ax
from actstore.extract.run.parts import Assignment
from actstore.runtime.bars import listener
from actstore.runtime.session import ray_session
from actstore.store.format.layout import Receipt


def texts(count: int, length: int) -> Iterator[list[int]]:
    """Random token ids. With its BOS, each has `length` tokens."""
    random = np.random.default_rng(0)
    return (random.integers(256, size=length - 1).tolist() for _ in range(count))


class StandIn(Assignment):
    """Runs no model and writes only receipts, so that what is left is the cost of planning and handing out parts."""

    def __call__(self, parts: Sequence[int]) -> tuple[int, int]:
        for part in parts:
            receipt = Receipt(part=part, crcs={}, sums={})
            self.dataset.storage.write(self.extraction.receipt_key(part), receipt.encode())
        return len(parts), sum(len(self.dataset.record.rows_of(part)) for part in parts)


def without_model(folder: Path, inputs: Iterable[Any], **options: Any) -> tuple[float, float, float]:
    """The seconds of planning, of running, and of this process's CPU."""
    began: dict[str, float] = {}
    with ray_session(2, None), mock.patch("actstore.extract.run.runner.Job", StandIn):
        listening = listener.set(lambda label, _: began.setdefault(label, time.perf_counter()))
        start, cpu = time.perf_counter(), time.process_time()
        ax.extract_activations(folder, inputs, name="a", layers=0, workers=2, **options)
        end, cpu = time.perf_counter(), time.process_time() - cpu
        listener.reset(listening)
    return began["Extracting a"] - start, end - began["Extracting a"], cpu


def driver(folder: Path, model: str, parts: int) -> str:
    """The times and the peak memory of this process. Each part is one short sequence."""
    planning, running, cpu = without_model(folder, texts(parts, 4), model=model, shard_rows=4)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"| {parts:,} | {planning:.1f} | {running:.1f} | {cpu:.1f} | {peak:,.0f} |"


def speeds(folder: Path, model: str, parts: int, rounds: int) -> dict[int, list[float]]:
    """Tokens a second for one and two workers, in turn, on one Ray whose workers have a thread each and are warm."""

    def run(name: str, workers: int) -> float:
        options: dict[str, Any] = {"model": model, "shard_rows": 1024, "device": "cpu", "workers": workers}
        result = ax.extract_activations(folder, texts(8 * parts, 128), name=name, **options)
        ax.remove(folder, name)
        return float(result.records()[0]["tokens_per_second"])

    found: dict[int, list[float]] = {1: [], 2: []}
    with ray_session(2, None):
        run("warm", 2)
        for _ in range(rounds):
            for workers, rates in found.items():
                rates.append(run("timed", workers))
    return found


def requests(folder: Path, model: str, parts: int) -> Counter[str]:
    """Of an extraction of the residual stream, from its plan to its mark, by a bucket's code over objects in memory."""
    objects = mock.Mock(wraps=MemoryStore())
    with mock.patch("actstore.storage.bucket.s3_opener", return_value=lambda **options: objects):
        # Sequences of 24 tokens in parts of 32 rows: as in real corpora, most parts start within a sequence.
        given = texts(parts * 32 // 24, 24)
        ax.extract_activations(f"s3://counted/{folder.name}", given, name="a", model=model, shard_rows=32)
    return Counter(read=objects.get.call_count, write=objects.put.call_count, list=objects.list.call_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="gpt2", help="a name or a folder")
    parser.add_argument("--plan-parts", type=int, default=100_000, help="parts of the larger plan")
    parser.add_argument("--parts", type=int, default=8, help="parts of 1,024 tokens in each timed extraction")
    parser.add_argument("--rounds", type=int, default=2, help="timed extractions for each number of workers")
    given = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # so that two workers get a core each

    with tempfile.TemporaryDirectory() as scratch:
        # First, and the smaller plan first, because peak memory only ever rises.
        print("| parts | planning, s | running, s | driver's CPU, s | driver's peak, MB |\n|---|---|---|---|---|")
        for parts in (given.plan_parts // 10, given.plan_parts):
            print(driver(Path(scratch, f"plan-{parts}"), given.model, parts), flush=True)

        print("\n| workers | tokens/s, median | each round | against one |\n|---|---|---|---|")
        found = speeds(Path(scratch, "speeds"), given.model, given.parts, given.rounds)
        for workers, rates in found.items():
            median, each = statistics.median(rates), ", ".join(f"{rate:,.0f}" for rate in rates)
            print(f"| {workers} | {median:,.0f} | {each} | {median / statistics.median(found[1]):.2f} |", flush=True)

        print("\n| request | for each part | once |\n|---|---|---|")
        few, more = (requests(Path(scratch, f"requests-{parts}"), given.model, parts) for parts in (12, 24))
        for kind in more:
            print(f"| {kind} | {(more[kind] - few[kind]) / 12:.1f} | {2 * few[kind] - more[kind]} |")


if __name__ == "__main__":
    main()
