"""A submitted job's status. It travels in the job's log, so `job status` needs nothing but the dashboard.

Whenever the status changes, the job writes a line for people, and then the whole status as a line of JSON.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from actstore.jobs.steps import JobStep
from actstore.notes import note
from actstore.printing import harmless
from actstore.runtime import listener

# The ASCII record separator, as in RFC 7464. A user's text cannot pass for a status, because `harmless` escapes it.
_DATA = "\x1e"
_OUTPUTS = "[outputs] Relative outputs go to "
_FAILURE = "[failed] "
_SECONDS_APART = 5


class Progress(BaseModel):
    """The columns that `job status` adds. None stands for what is not known."""

    step: int | None = None
    steps: int | None = None
    command: str | None = None
    activity: str | None = None
    done: int | None = None
    total: int | None = None
    unit: str | None = None
    seconds_left: int | None = None

    def __str__(self) -> str:
        text = f"[step {self.step} of {self.steps}] {self.command}"
        if self.activity is not None:
            text += f": {self.activity}: {self.done}{'' if self.total is None else f' of {self.total}'} {self.unit}"
        if self.seconds_left is not None:
            minutes, seconds = divmod(self.seconds_left, 60)
            text += f", {minutes // 60}:{minutes % 60:02}:{seconds:02} left"
        return text


class Status(BaseModel):
    progress: Progress = Progress()
    outputs: str | None = None  # the folder that relative outputs go to
    failure: str | None = None


def start_of(step: JobStep, steps: int) -> Progress:
    return Progress(step=step.number, steps=steps, command=step.name)


class Reporter:
    """Writes a job's status to its log."""

    def __init__(self) -> None:
        self._status = Status()

    def outputs_go_to(self, folder: str) -> None:
        self._report(f"{_OUTPUTS}{folder}", outputs=folder)

    def failed(self, reason: str) -> None:
        self._report(f"{_FAILURE}{reason}", failure=reason)

    @contextmanager
    def running(self, step: JobStep, steps: int) -> Iterator[None]:
        """Instead of drawing a progress bar, report when it starts, when it ends, and every few seconds between."""
        unreported: list[Progress] = []  # the newest, if there is one
        lock, ended = threading.RLock(), threading.Event()

        def report() -> None:
            with lock:
                if unreported:
                    newest = unreported.pop()
                    self._report(str(newest), progress=newest)

        def listen(label: str, bar: dict[str, Any]) -> None:
            done, total, in_this_run = bar["n"], bar["total"], bar["n"] - bar["initial"]
            left = round((total - done) * bar["elapsed"] / in_this_run) if total and in_this_run else None
            counts = {"done": done, "total": total, "unit": bar["unit"].strip(), "seconds_left": left}
            with lock:
                unreported[:] = [start_of(step, steps).model_copy(update={**counts, "activity": label})]
                if not in_this_run or done == total:
                    report()

        def keep_up() -> None:
            while not ended.wait(_SECONDS_APART):
                report()

        self._report(None, progress=start_of(step, steps))
        token, thread = listener.set(listen), threading.Thread(target=keep_up, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            listener.reset(token)

    def _report(self, for_people: str | None, **changes: object) -> None:
        self._status = self._status.model_copy(update=changes)
        data = f"{_DATA}{self._status.model_dump_json(ensure_ascii=True)}"
        note(data if for_people is None else f"{harmless(for_people)}\n{data}", at_once=True)


def last_status(log: str) -> Status:
    """The status that a log ends with."""
    for data in reversed(re.findall(f"{_DATA}(.*)", log)):
        with suppress(ValidationError):  # the last line may be half written
            return Status.model_validate_json(data)
    return Status()


def without_data(log: str) -> str:
    """The log as people read it."""
    return re.sub(f"{_DATA}.*\n?", "", log)


def repeats_outcome(line: str) -> bool:
    """Whether a line of the log says what `job submit --wait` says again when it ends."""
    return line.startswith((_OUTPUTS, _FAILURE))
