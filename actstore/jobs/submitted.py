"""The program that a submitted job runs on its cluster's head, in the folder that Ray unpacked it to."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from threadpoolctl import threadpool_limits

from actstore.errors import ActstoreError, speaking_to
from actstore.jobs.files import run_steps
from actstore.jobs.gated import check_access
from actstore.jobs.needs import check_needs
from actstore.jobs.shipping import MANIFEST, Shipment, mirrored
from actstore.jobs.status import Reporter
from actstore.jobs.steps import JobStep
from actstore.runtime import keep_working_folder_from_workers, sigterm_interrupts, thread_limit_of_node
from actstore.storage import open_storage
from actstore.store import stored_model


def run(shipment: Shipment, scratch: Path, reporter: Reporter) -> bool:
    """Returns whether every step succeeded."""
    outputs = None if shipment.sees_folder() else scratch
    job = shipment.unpacked(Path.cwd(), outputs)
    check_needs(job)
    check_access(job)
    unsaved = shipment.outputs if outputs else {}
    if shipment.outputs:
        where = open_storage(str(shipment.store)).url(f"jobs/{shipment.id}") if unsaved else job.folder
        reporter.outputs_go_to(where)

    @contextmanager
    def around(step: JobStep) -> Iterator[None]:
        with reporter.running(step, len(job.steps)):
            yield
        if unsaved and stored_model(storage := open_storage(str(shipment.store))):  # they would keep it from being made
            for path in list(unsaved):
                if (file := Path(mirrored(scratch, path))).exists():
                    storage.write(unsaved.pop(path), file.read_bytes())

    result = run_steps(job, around)
    for message in result.notes:
        reporter.failed(message)
    return not result.failed


def main() -> None:
    os.environ["RAY_COLOR_PREFIX"] = "0"
    if (threads := thread_limit_of_node()) is not None:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        threadpool_limits(threads)  # of the libraries that are loaded already
    reporter = Reporter()
    try:
        keep_working_folder_from_workers()  # they need no inputs: they read the plan from the store
        with sigterm_interrupts(), speaking_to("terminal"), tempfile.TemporaryDirectory() as scratch:
            shipment = Shipment.model_validate_json(Path(MANIFEST).read_bytes())
            sys.exit(0 if run(shipment, Path(scratch), reporter) else 1)
    except ActstoreError as error:
        reporter.failed(str(error))
        sys.exit(1)
    except MemoryError:
        reporter.failed("Memory ran out on the head. Use fewer hooks or rows, or a larger head.")
        sys.exit(1)
    except KeyboardInterrupt:
        reporter.failed("The job was stopped. What was finished is kept: submit it again to resume.")
        sys.exit(143)


if __name__ == "__main__":
    main()
