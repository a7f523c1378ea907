"""`job run`: the steps of a job file, one after another."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path

from actstore.errors import UsageError, speaking_to
from actstore.jobs.forecasts import Forecaster
from actstore.jobs.needs import check_needs
from actstore.jobs.on_gpus import runs_model_whole
from actstore.jobs.status import start_of
from actstore.jobs.steps import Job, JobStep, read_job
from actstore.jobs.variables import Set
from actstore.jobs.views import JobView
from actstore.notes import note
from actstore.options import Address, Location, Workers, checked
from actstore.printing import show
from actstore.results import Result
from actstore.runtime import Executor, ray_session
from actstore.storage import open_storage


@checked
@speaking_to("terminal")
def run_job(
    file: Location,
    *,
    store: Location | None = None,
    set: Set = None,
    dry_run: bool = False,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Check a whole job file, and then run its commands one after another.

    Each step prints its table on stderr. The job's own table has one row per step. In Python, `details["results"]`
    holds the result of each step. When a job is run again, it extracts only what is missing, reuses cached
    statistics, and gives what it would give on a fresh store.

    Args:
        file: The job file, in YAML. Paths in it are relative to the file's folder.
        store: Use this store instead of the one at the top of the file.
        dry_run: Say which steps are done, which would run, and which would be refused and why. It reads the inputs,
            fetches the models and writes nothing.

    Examples:
        actstore job run job.yaml --dry-run
        actstore job run job.yaml --store other-acts
    """
    job = read_job(file, {"store": absolute(store), "workers": workers, "address": address}, set)
    check_needs(job)
    if dry_run:
        _ray_of(job)
        return _dry_run(job)
    return run_steps(job)


def _dry_run(job: Job) -> Result:
    forecaster = Forecaster(job)
    rows = [{**_row(step), **forecaster.forecast(step)._asdict()} for step in job.steps]
    refused = [row for row in rows if row["status"] == "refused"]
    outcome = f"would end at step {refused[0]['step']}" if refused else "passed its checks"
    return Result(rows, notes=[f"{job.name} {outcome}. Nothing was run."], hidden=["outputs"], failed=bool(refused))


def absolute(store: str | Path | None) -> str | None:
    """A store that was named outside the file is relative to the working folder."""
    return None if store is None else open_storage(store).location


@speaking_to("terminal")
def run_steps(job: Job, around: Callable[[JobStep], AbstractContextManager[object]] = nullcontext) -> Result:
    """Run the steps on one Ray, up to the first that fails."""
    rows, results, view = [], [], JobView(job)
    workers, address = _ray_of(job)
    cluster = Executor(address=address)
    with ray_session(workers, cluster.address), redirect_stdout(sys.stderr):
        for step in job.steps:
            note(str(start_of(step, len(job.steps))), at_once=True)
            start = time.perf_counter()
            with step.blamed(), around(step):
                results.append(view.run(step, cluster))
                show(results[-1])
            rows.append({**_row(step), "seconds": round(time.perf_counter() - start, 2)})
            if results[-1].failed:
                notes = [f"Step {step.number} ({step.name}) failed, so the job ended there."]
                return Result(rows, notes=notes, details={"results": results}, failed=True)
    return Result(rows, details={"results": results})


def _row(step: JobStep) -> dict[str, object]:
    return {"step": step.number, "command": step.name, "outputs": ", ".join(path for _, path in step.paths("output"))}


def _ray_of(job: Job) -> tuple[int | None, str | None]:
    """The most workers that a step asks for, and the address."""
    addresses = list(dict.fromkeys(step.values["address"] for step in job.steps if "address" in step.values))
    addresses = addresses or ([job.address] if job.address and any(map(runs_model_whole, job.steps)) else [])
    if len(addresses) > 1:
        raise UsageError(f"{job.name} names the clusters {' and '.join(addresses)}. Give one `address`, at the top.")
    counts = [
        step.command.options["workers"].check(step.values["workers"]) for step in job.steps if "workers" in step.values
    ]
    return max(counts, default=None), addresses[0] if addresses else None
