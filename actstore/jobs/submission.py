"""`job submit`, and the commands that follow a submitted job. They speak to Ray's own job system."""

from __future__ import annotations

import datetime
import secrets
import shlex
import sys
import tempfile
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from actstore.drafts import replacing
from actstore.errors import ActstoreError, ClusterError, UsageError, listing, speaking_to, suggestion
from actstore.jobs.files import absolute
from actstore.jobs.shipping import Shipment, pack
from actstore.jobs.status import last_status, repeats_outcome, without_data
from actstore.jobs.steps import read_job
from actstore.jobs.variables import Set
from actstore.notes import note
from actstore.options import Location, checked
from actstore.printing import harmless
from actstore.results import Result
from actstore.storage import open_storage

if TYPE_CHECKING:
    from ray.job_submission import JobDetails, JobSubmissionClient

Dashboard = Annotated[
    str | None,
    Field(description="The address of the cluster's Ray dashboard. Default: RAY_ADDRESS, or http://127.0.0.1:8265."),
]
JobId = Annotated[str, Field(description="The job's id, which `job submit` and `job list` print.")]

_FILE = "actstore_job"  # in a job's metadata
_STOP_SECONDS = 60


@checked
@speaking_to("terminal")
def submit_job(
    file: Location, *, address: Dashboard = None, store: Location | None = None, set: Set = None, wait: bool = False
) -> Result:
    """Run a job file on a Ray cluster. The file and up to 100 MB of its local inputs are sent to the cluster.

    If the cluster can see the file's folder, outputs with relative paths are written there. If it cannot, they are
    written to jobs/ID/ in the store, and --wait then copies them to the file's folder.

    Args:
        file: The job file, in YAML. Paths in it are relative to the file's folder.
        store: Use this store instead of the one at the top of the file.
        wait: Show the job's log until it ends. Exit with an error unless the job succeeds.

    Examples:
        actstore job submit job.yaml --address http://127.0.0.1:8265 --wait
    """
    job = read_job(file, {"store": absolute(store)}, set)
    id = f"actstore-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as scratch:
        shipment, left = pack(job, id, archive := Path(scratch, "job.zip"))
        with _client(address) as client:
            client.submit_job(
                entrypoint=_entrypoint(Path(job.folder, job.name)),
                submission_id=id,
                runtime_env={"working_dir": str(archive)},
                metadata={_FILE: job.name},
            )
            notes = [f"These inputs were not sent, so the cluster must have them: {listing(left)}."] if left else []
            if not wait:
                follow = f"Follow it with `actstore job status {id} --address {client.get_address()}`."
                row = _row(client.get_job_info(id))
                return Result([row], notes=[*notes, *_destination(shipment), follow])
            for message in [f"Submitted {id}.", *notes]:
                note(harmless(message), at_once=True)
            details, log = _follow(client, id)
    notes = [*_fetch(shipment, log), *_failure(details, log)]
    return Result([_row(details)], notes=notes, failed=details.status != "SUCCEEDED")


@checked
def list_jobs(*, address: Dashboard = None) -> Result:
    """List the jobs that actstore has submitted to a cluster, oldest first.

    Examples:
        actstore job list --address http://127.0.0.1:8265
    """
    with _client(address) as client:
        jobs = sorted(_ours(client), key=lambda job: job.start_time or 0)
    return Result([_row(job) for job in jobs], notes=[] if jobs else ["No job has been submitted to this cluster."])


@checked
def job_status(id: JobId, *, address: Dashboard = None) -> Result:
    """Show which step a job is running, how much of that step is done, and how long the rest of it will take.

    Examples:
        actstore job status actstore-1a2b3c4d --address http://127.0.0.1:8265
    """
    with _client(address) as client:
        details, log = _find(client, id), client.get_job_logs(id)
    status = last_status(log)
    notes = [f"Relative outputs go to {status.outputs}."] if status.outputs else []
    row = {**_row(details), **status.progress.model_dump()}
    if details.status.is_terminal():
        row["seconds_left"] = None
    return Result([row], notes=[*notes, *_failure(details, log)], hidden=["file", "started"])


@checked
def job_logs(id: JobId, *, address: Dashboard = None) -> Result:
    """Print a job's log so far.

    Examples:
        actstore job logs actstore-1a2b3c4d --address http://127.0.0.1:8265
    """
    with _client(address) as client:
        details, log = _find(client, id), without_data(client.get_job_logs(id))
    return Result([{**_row(details), "log": log}], notes=log.expandtabs(1).splitlines(), hidden=["log"])


@checked
def stop_job(id: JobId, *, address: Dashboard = None) -> Result:
    """Stop a job. What it has finished is kept, so it resumes when it is submitted again.

    Examples:
        actstore job stop actstore-1a2b3c4d --address http://127.0.0.1:8265
    """
    with _client(address) as client:
        if (details := _find(client, id)).status.is_terminal():
            return Result([_row(details)], notes=["The job had already ended."])
        client.stop_job(id)
        deadline = time.monotonic() + _STOP_SECONDS
        while not (details := client.get_job_info(id)).status.is_terminal():
            if time.monotonic() > deadline:
                raise ClusterError(f"{id} was told to stop, but is still running. See `actstore job logs {id}`.")
            time.sleep(0.2)
    return Result([_row(details)], notes=["Submit the file again to resume."])


def _client(address: str | None) -> AbstractContextManager[JobSubmissionClient]:
    from actstore.runtime import jobs_client

    return jobs_client(address)


def _entrypoint(file: Path) -> str:
    """A head that shares the file and this Python uses it, since its own PATH may lack the virtual environment."""
    ours = shlex.quote(sys.executable)
    choose = f"python=python; test -f {shlex.quote(str(file))} && test -x {ours} && python={ours}"
    # Ray would hold the work on the head to one thread. The job sets the limit again if it was the user's.
    return f'{choose}; unset OMP_NUM_THREADS; exec "$python" -m actstore.jobs.submitted'


def _ours(client: JobSubmissionClient) -> list[JobDetails]:
    return [job for job in client.list_jobs() if job.submission_id and _FILE in (job.metadata or {})]


def _find(client: JobSubmissionClient, id: str) -> JobDetails:
    jobs = {str(job.submission_id): job for job in _ours(client)}
    if id not in jobs:
        raise UsageError(f"The cluster has no job {id!r:.100}.{suggestion(id, jobs) or ' See `actstore job list`.'}")
    return jobs[id]


def _row(job: JobDetails) -> dict[str, Any]:
    start, end = ((moment or time.time() * 1000) / 1000 for moment in (job.start_time, job.end_time))
    return {
        "id": job.submission_id,
        "file": (job.metadata or {})[_FILE],
        "status": job.status.value.lower(),
        "started": datetime.datetime.fromtimestamp(start).astimezone().isoformat(timespec="seconds"),
        "seconds": max(round(end - start), 0),
    }


def _follow(client: JobSubmissionClient, id: str) -> tuple[JobDetails, str]:
    shown = 0
    try:
        while True:
            details, log = client.get_job_info(id), client.get_job_logs(id)  # in this order, the last log is whole
            lines = without_data(log).split("\n")
            for line in lines[shown : None if details.status.is_terminal() and lines[-1] else -1]:
                if not repeats_outcome(line):
                    note(harmless(line.expandtabs(1)), at_once=True)
            if details.status.is_terminal():
                return details, log
            shown = len(lines) - 1
            time.sleep(0.5 + len(log) / 100_000)  # each look fetches all of it
    except BaseException:
        note(
            f"{id} keeps running on the cluster. See `actstore job status {id}`, or `actstore job stop {id}`.",
            at_once=True,
        )
        raise


def _failure(job: JobDetails, log: str) -> list[str]:
    if job.status != "FAILED":
        return []
    if (reported := last_status(log).failure) is not None:
        return [reported]
    last = (without_data(log).strip() or job.message or "").strip().rpartition("\n")[2].rstrip(".")
    lacking = job.driver_exit_code == 127 or "No module named" in last
    step = "Install this actstore in the `python` of every node." if lacking else "Submit it again to resume."
    return [f"The job ended with: {last:.300}. {step}"]


def _destination(shipment: Shipment) -> list[str]:
    if not shipment.outputs or shipment.store is None:
        return []
    kept = f"{shipment.store.rstrip('/')}/jobs/{shipment.id}"
    return [f"Relative outputs go to {shipment.job.folder} if the cluster sees that folder, and to {kept} if not."]


def _fetch(shipment: Shipment, log: str) -> list[str]:
    """Bring the outputs that the cluster left in the store to the job file's folder."""
    if (where := last_status(log).outputs) is None:
        return []
    if harmless(where) == harmless(shipment.job.folder):
        return [f"Relative outputs are in {where}."]
    copied = 0
    try:
        for path, key in shipment.outputs.items():
            if (content := open_storage(str(shipment.store)).read(key)) is not None:
                with replacing(path) as draft:
                    draft.write_bytes(content)
                copied += 1
    except ActstoreError as error:
        return [f"Relative outputs are in {where}, and could not be copied here. {error}"]
    return [f"Relative outputs are in {where}. Copied to {shipment.job.folder}: {copied} of {len(shipment.outputs)}."]
