"""Running an extraction's unfinished parts, here or on Ray, and marking it complete."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from actstore.extract.parts import Job, write_parts
from actstore.models.engines import make_engine
from actstore.models.model import Model
from actstore.options import Device
from actstore.runtime.executor import Executor
from actstore.runtime.progress import progress
from actstore.store import writing
from actstore.store.dataset import Dataset
from actstore.store.layout import ExtractionRecord

_MOST_PARTS_A_TASK = 8  # within a task, writing overlaps with computing
_FEWEST_TASKS = 256


@dataclass(frozen=True)
class Runner:
    model: Model
    device: Device
    executor: Executor

    def finish(self, dataset: Dataset, extraction: ExtractionRecord, redo: Iterable[int] = ()) -> tuple[int, float]:
        """Returns the tokens that were run and the seconds that they took. Call it inside a session.

        Args:
            redo: Parts to compute again although they have receipts.
        """
        record = dataset.record
        todo = sorted((set(range(record.parts)) - dataset.finished_parts(extraction)) | set(redo))
        run = self._on_ray if self.executor.on_ray else self._here
        spent = run(dataset, extraction, todo) if todo else (0, 0.0)
        writing.write_mark(dataset, extraction)
        return spent

    def _here(self, dataset: Dataset, extraction: ExtractionRecord, todo: list[int]) -> tuple[int, float]:
        record = dataset.record
        engine = make_engine(self.model, list(extraction.hooks), record.precision, self.device)
        start, done = time.perf_counter(), record.rows - sum(len(record.rows_of(part)) for part in todo)
        with progress(f"Extracting {dataset.name}", record.rows, "rows", done) as advance:
            return write_parts(dataset, extraction, engine, todo, advance), time.perf_counter() - start

    def _on_ray(self, dataset: Dataset, extraction: ExtractionRecord, todo: list[int]) -> tuple[int, float]:
        job, parts = Job(dataset, extraction, self.model.name, self.device), dataset.record.parts
        size = min(max(len(todo) // _FEWEST_TASKS, 1), _MOST_PARTS_A_TASK)
        tasks = (todo[first : first + size] for first in range(0, len(todo), size))
        start, tokens = time.perf_counter(), 0
        with progress(f"Extracting {dataset.name}", parts, "parts", parts - len(todo)) as advance:
            for done, count in self.executor.map(job, tasks, check=job.check, device=self.device):
                tokens += count
                advance(done)
        return tokens, time.perf_counter() - start
