"""The time and the peak memory of a process."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    seconds: float
    gigabytes: float  # at the peak
    output: str


def run(*command: object) -> Run:
    # A child's peak starts at its parent's size, so a small process stands between the two.
    watcher = "import os, sys; _, status, used = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); "
    watcher += "print(used.ru_maxrss); sys.exit(bool(status))"
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-S", "-c", watcher, *map(str, command)], stdout=subprocess.PIPE, stderr=log, text=True
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()[-3000:]}")
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    return Run(seconds, int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e9, output)


def actstore(*arguments: object) -> Run:
    return run(sys.executable, "-m", "actstore", *arguments, "--json")


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    """The median, and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def rate(work: Callable[[], object], seconds: float = 1.0) -> float:
    """Calls a second, kept up for some time after a first call."""
    work()
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        work()
        calls += 1
    return calls / (time.perf_counter() - start)
