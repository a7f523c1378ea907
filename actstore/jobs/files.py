"""`job run`: the steps of a job file, one after another."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path

from actstore.errors import UsageError
from actstore.jobs.needs import check_needs
from actstore.jobs.status import start_of
from actstore.jobs.steps import Job, Step, read_job
from actstore.options import Address, Location, Workers, checked
from actstore.printing import show
from actstore.results import Result
from actstore.runtime.progress import note
from actstore.runtime.session import ray_session
from actstore.store.storage import open_storage


@checked
def run_job(
    file: Location,
    *,
    store: Location | None = None,
    dry_run: bool = False,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Run a file of commands, after checking all of it.

    Each step's table goes to stderr, and the job's own table has a line a step; in Python, `details["results"]` holds
    the steps' results. Run again, a job extracts only what is missing and scans only what is not cached.

    Args:
        file: The job, in YAML. Its paths are relative to it.
        store: Use this store instead of the one at the top of the file.
        dry_run: Check the job and list its steps, but run nothing.
    """
    job = read_job(file, {"store": absolute(store), "workers": workers, "address": address})
    check_needs(job)
    if dry_run:
        _ray_of(job)
        return Result([_line(step) for step in job.steps], notes=[f"{file} is in order. Nothing was run."])
    return run_steps(job)


def absolute(store: str | Path | None) -> str | None:
    """A store that was named outside the file is relative to the working folder."""
    return None if store is None else open_storage(store).location


def run_steps(job: Job, around: Callable[[Step], AbstractContextManager[object]] = nullcontext) -> Result:
    """Run the steps on one Ray, up to the first that fails."""
    lines, results = [], []
    with ray_session(*_ray_of(job)), redirect_stdout(sys.stderr):
        for step in job.steps:
            note(str(start_of(step, len(job.steps))))
            start = time.perf_counter()
            with step.blamed(), around(step):
                results.append(step.command.run(step.values))
                show(results[-1])
            lines.append({**_line(step), "seconds": round(time.perf_counter() - start, 2)})
            if results[-1].failed:
                notes = [f"Step {step.number} ({step.name}) failed, so the job ended there."]
                return Result(lines, notes=notes, details={"results": results}, failed=True)
    return Result(lines, details={"results": results})


def _line(step: Step) -> dict[str, object]:
    return {"step": step.number, "command": step.name, "outputs": ", ".join(path for _, path in step.paths("output"))}


def _ray_of(job: Job) -> tuple[int | None, str | None]:
    """The most workers that a step asks for, and the address."""
    addresses = list(dict.fromkeys(step.values["address"] for step in job.steps if "address" in step.values))
    if len(addresses) > 1:
        raise UsageError(f"{job.name} names the clusters {' and '.join(addresses)}. Give one `address`, at the top.")
    counts = [
        step.command.options["workers"].check(step.values["workers"]) for step in job.steps if "workers" in step.values
    ]
    return max(counts, default=None), addresses[0] if addresses else None
