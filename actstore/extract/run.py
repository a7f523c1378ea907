"""Running an extraction's unfinished parts, here or on Ray, and marking it complete."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from actstore.extract.parts import Job, write_parts
from actstore.models.engines import make_engine
from actstore.models.model import Model
from actstore.options import Device
from actstore.runtime.executor import Executor
from actstore.runtime.progress import note, progress
from actstore.store import writing
from actstore.store.dataset import Dataset
from actstore.store.layout import ExtractionRecord

_MOST_PARTS_A_TASK = 64  # within a task, reading and writing overlap with computing
_FEWEST_TASKS = 256
_SHORT_TOKENS = 512
_ROWS_PER_REPEATED_TOKEN = 5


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
        if engine.warning:
            note(engine.warning)
        start, done = time.perf_counter(), record.rows - sum(len(record.rows_of(part)) for part in todo)
        with progress(f"Extracting {dataset.name}", record.rows, "rows", done) as advance:
            return write_parts(dataset, extraction, engine, todo, advance), time.perf_counter() - start

    def _on_ray(self, dataset: Dataset, extraction: ExtractionRecord, todo: list[int]) -> tuple[int, float]:
        job, parts = Job(dataset, extraction, self.model.name, self.device), dataset.record.parts
        start, tokens = time.perf_counter(), 0
        with progress(f"Extracting {dataset.name}", parts, "parts", parts - len(todo)) as advance:
            tasks = tasks_of(dataset, todo, self.model.context)
            for done, count in self.executor.map(job, tasks, check=job.check, device=self.device, overlap=2):
                tokens += count
                advance(done)
        return tokens, time.perf_counter() - start


def tasks_of(dataset: Dataset, todo: list[int], context: int) -> Iterator[list[int]]:
    """Runs of parts for the workers. A sequence that crosses from one task to the next is computed by both.

    So a task does not end within a long sequence until it is five times as long as that sequence.
    """
    size, shard_rows = min(max(len(todo) // _FEWEST_TASKS, 1), _MOST_PARTS_A_TASK), dataset.record.shard_rows
    task: list[int] = []
    for part in todo:
        if len(task) >= size:
            allowed = max(len(task) * shard_rows // _ROWS_PER_REPEATED_TOKEN, min(shard_rows, _SHORT_TOKENS))
            if part != task[-1] + 1 or context <= allowed or _reaching_into(dataset, part) <= allowed:
                yield task
                task = []
        task.append(part)
    yield task


def _reaching_into(dataset: Dataset, part: int) -> int:
    """The length of the sequence that starts before a part and has rows in it, or 0."""
    if not dataset.record.per_token:
        return 0
    first = dataset.sequences_touching(part).select(["first_row", "token_count"])[:1].to_pylist()[0]
    return int(first["token_count"]) if first["first_row"] < dataset.record.rows_of(part).start else 0
