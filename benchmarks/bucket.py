"""A store on a real S3 server that is 20 ms away: `python -m benchmarks.bucket`. It needs SeaweedFS.

The server, the proxy that adds the delay and actstore all share this machine's cores.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import actstore as ax
from actstore import analyze
from actstore.extract.run.parts import write_parts
from actstore.models.packing import Packing, prefix_batches
from benchmarks.distance import Proxy, delaying
from benchmarks.synthetic import NAME, make_store, plan_dataset
from tests.s3 import BUCKET, seaweedfs

WIDTH, LENGTH = 768, 128


class FastModel:
    """An engine that packs its batches as the real ones do, and then only waits, as the CPU does for a GPU."""

    device, budget, may_cut, warning = torch.device("cpu"), 16_384, True, None

    def __init__(self, tokens_per_second: float, hook: str) -> None:
        self.busy = 0.0
        self._speed, self._hook, self._values = tokens_per_second, hook, torch.randn(self.budget, WIDTH).half()

    def batches(self, sequences: Sequence[Any]) -> list[list[int]]:
        return prefix_batches(sequences, self.budget)

    def prepare(self, sequences: Sequence[Any], last_only: bool) -> Callable[[Any], None]:
        count = len(Packing.of(sequences).rows(last_only))

        def run(take: Any) -> None:
            time.sleep(count / self._speed)
            self.busy += count / self._speed
            take(self._hook, self._values[:count], None)

        return run


def measure(proxy: Proxy, name: str, work: Callable[[], object], megabytes: float = 0) -> None:
    proxy.requests.value = proxy.most_in_flight.value = 0
    start, cpu = time.perf_counter(), time.process_time()
    work()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    speed = f"{megabytes / seconds:.0f}" if megabytes else ""
    print(
        f"| {name} | {seconds:.2f} | {cpu:.2f} | {proxy.requests.value:,} | {proxy.most_in_flight.value} | {speed} |",
        flush=True,
    )


def documents_in_a_batch(dataset: ax.Selection) -> float:
    batches = dataset.batches(4096, shuffle=True, dtype="float16", columns="document")
    return statistics.mean(rows["document"].nunique() for _, rows in batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=int, default=64, help="of 16,384 rows of width 768")
    parser.add_argument("--speed", type=float, default=50_000, help="of the stand-in for a model, in tokens a second")
    options = parser.parse_args()
    rows = options.parts * 16_384
    megabytes = rows * WIDTH * 2 / 1e6
    with (
        tempfile.TemporaryDirectory() as folder,
        seaweedfs(Path(folder)) as environment,
        delaying(int(environment["AWS_ENDPOINT_URL"].rpartition(":")[2]), 0.02) as proxy,
    ):
        os.environ |= environment | dict.fromkeys(
            ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], f"http://127.0.0.1:{proxy.port}"
        )
        print("| | seconds | actstore's CPU, s | requests | most in flight | MB/s |\n|---|---|---|---|---|---|")

        dataset = plan_dataset(f"s3://{BUCKET}/written", rows, WIDTH, 1, LENGTH)
        (extraction,) = dataset.extractions
        model, parts, start = (
            FastModel(options.speed, *extraction.hooks),
            range(dataset.record.parts),
            time.perf_counter(),
        )
        measure(proxy, "extracting one hook", lambda: write_parts(dataset, extraction, model, parts, 1, int), megabytes)
        busy = model.busy / (time.perf_counter() - start)

        def opened(name: str) -> ax.Selection:
            return ax.open_store(f"s3://{BUCKET}/{name}")[NAME]

        make_store(f"s3://{BUCKET}/wide", rows, WIDTH)
        make_store(f"s3://{BUCKET}/narrow", 10 * rows, 4)
        opened("wide").select(where="document = 0").to_numpy()  # for the imports
        for name, count in (("wide", options.parts), ("narrow", 10 * options.parts)):
            one = f"document = {rows // LENGTH // 2}"
            measure(proxy, f"one document of {count} parts", lambda: opened(name).select(where=one).to_numpy())  # noqa: B023
        for name, shuffle in (("an ordered epoch", False), ("a shuffled epoch", True)):
            batches = opened("wide").batches(4096, shuffle=shuffle, dtype="float16")
            measure(proxy, name, lambda: sum(map(len, batches)), megabytes)  # noqa: B023
        measure(proxy, "`analyze cosine`", lambda: analyze.cosine(opened("wide")), megabytes)
        make_store(Path(folder, "local"), rows, WIDTH)
        sources = {"the bucket": opened("wide"), "a folder": ax.open_store(Path(folder, "local"))[NAME]}
        print()
        for name, dataset in sources.items():
            print(
                f"A shuffled batch of 4,096 from {name} holds rows of {documents_in_a_batch(dataset):,.0f} documents."
            )
        print(f"The stand-in for a model of {options.speed:,.0f} tokens a second was busy {busy:.0%} of the time.")


if __name__ == "__main__":
    main()
