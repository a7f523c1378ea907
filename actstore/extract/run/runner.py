"""Running an extraction's unfinished parts, here or on Ray, and marking it complete."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from actstore.errors import TooLargeError
from actstore.extract.register import Work
from actstore.extract.run.parts import Assignment, Setup, calibrated, write_parts
from actstore.extract.run.spans import by_span, parts_in_span
from actstore.hooks import LOSS, describe_hooks, is_residual
from actstore.models import Engine, Model, make_engine, products_for
from actstore.notes import note
from actstore.options import Device
from actstore.runtime import Executor, progress
from actstore.stats import MASSIVE_RATIO, Integers
from actstore.store import Dataset, DatasetRecord, ExtractionRecord, Standard, widen, write_mark

if TYPE_CHECKING:
    from actstore.extract.run.calibrating import Usual

_MOST_PARTS_A_TASK = 64  # within a task, reading and writing overlap with computing
_FEWEST_TASKS = 256
_SHORT_TOKENS = 512
_ROWS_PER_REPEATED_TOKEN = 5


class Runner:
    """Use it inside its executor's session."""

    def __init__(self, model: Model, device: Device, executor: Executor) -> None:
        self.tokens = 0  # that have been run
        self.seconds = 0.0  # that they took
        self.model = model
        self._device = device
        self._executor = executor
        self._loaded: dict[Setup, Engine] = {}
        self._has_loaded_on_ray = False

    @functools.cached_property
    def _on_gpu(self) -> bool:
        return self._executor.uses_gpus(self._device)

    def _setup(self, record: DatasetRecord, extraction: ExtractionRecord) -> Setup:
        products = record.products or products_for(record.precision, self._on_gpu)
        hooks = tuple(extraction.hooks)
        return Setup(self.model.name, self.model.record, hooks, products, self._device, record.intervention)

    def _engine(self, setup: Setup) -> Engine:
        if setup not in self._loaded:
            self._loaded.clear()  # or a GPU would have to hold the old model beside the new
            engine = make_engine(self.model, setup.hooks, setup.products, setup.device, setup.intervention)
            self._loaded[setup] = engine
            if engine.warning:
                note(engine.warning, at_once=True)
        return self._loaded[setup]

    def load(self, work: Work) -> None:
        """Load the model now, here or on one worker, so that one that cannot run is refused before any write."""
        extraction = work.extractions[0]
        setup = self._setup(work.record, extraction)
        if not self._executor.on_ray:
            self._engine(setup)
        elif not self._has_loaded_on_ray and work.storage.read(extraction.key) is None:
            list(self._executor.map(_try_loading, [setup], check=setup.find_model, device=self._device))

    def calibrated(self, work: Work) -> Work:
        """Return the work with what its new extraction needs: int8's standards, and the length of a massive row."""
        record = work.record
        measured: dict[str, Usual] = {}

        def usual(extraction: ExtractionRecord, hook: str) -> Usual:
            if hook not in measured:
                measured.update(self._measure(self._setup(record, extraction), work.sample_sequences()))
            return measured[hook]

        def standards(extraction: ExtractionRecord) -> dict[str, Standard]:
            return {hook: usual(extraction, hook).standard for hook in extraction.hooks if hook != LOSS}

        def cutoffs(extraction: ExtractionRecord) -> dict[str, float]:
            medians = {hook: usual(extraction, hook).median_length for hook in filter(is_residual, extraction.hooks)}
            return {hook: MASSIVE_RATIO * median for hook, median in medians.items() if 0 < median < math.inf}

        work = work.with_standards(standards)
        keeps_massive = record.mean_has_first or record.settings.get("keep_massive")
        return work.with_cutoffs(cutoffs) if record.keep in ("mean", "stats") and not keeps_massive else work

    def _measure(self, setup: Setup, sequences: Sequence[Integers]) -> dict[str, Usual]:
        if not self._executor.on_ray:
            from actstore.extract.run.calibrating import calibrate

            return calibrate(self._engine(setup), setup.hooks, sequences)
        task = functools.partial(calibrated, setup)
        (measured,) = self._executor.map(task, [sequences], check=setup.find_model, device=self._device)
        self._has_loaded_on_ray = True
        return measured

    def finish(
        self, dataset: Dataset, extraction: ExtractionRecord, redo: Iterable[int] = (), may_widen: bool = True
    ) -> ExtractionRecord:
        """Return the complete extraction. It is another one if the values were too large for float16.

        Args:
            redo: Parts to compute again although they have receipts.
        """
        todo = sorted((set(range(dataset.record.parts)) - dataset.finished_parts(extraction)) | set(redo))
        try:
            if todo:
                (self._on_ray if self._executor.on_ray else self._here)(dataset, extraction, todo)
        except TooLargeError:
            if not may_widen or dataset.is_complete(extraction):
                raise
            hooks = describe_hooks(extraction.hooks)
            note(
                f"The model's values are too large for float16. Starting again, to store {hooks} as float32.",
                at_once=True,
            )
            return self.finish(*widen(dataset, extraction))
        write_mark(dataset, extraction)
        return extraction

    def _here(self, dataset: Dataset, extraction: ExtractionRecord, todo: list[int]) -> None:
        record = dataset.record
        engine = self._engine(self._setup(record, extraction))
        span = parts_in_span(record, extraction, self._on_gpu)
        done = record.rows - sum(len(record.rows_of(part)) for part in todo)
        start = time.perf_counter()
        with progress(f"Extracting {dataset.name}", record.rows, "rows", done) as advance:
            self.tokens += write_parts(dataset, extraction, engine, todo, span, advance)
        self.seconds += time.perf_counter() - start

    def _on_ray(self, dataset: Dataset, extraction: ExtractionRecord, todo: list[int]) -> None:
        record = dataset.record
        span = parts_in_span(record, extraction, self._on_gpu)
        job = Assignment(dataset, extraction, self._setup(record, extraction), span)
        tasks = tasks_of(dataset, todo, span, self.model.context)
        start = time.perf_counter()
        with progress(f"Extracting {dataset.name}", record.parts, "parts", record.parts - len(todo)) as advance:
            for done, tokens in self._executor.map(job, tasks, check=job.check, device=self._device, overlap=2):
                self.tokens += tokens
                advance(done)
        self.seconds += time.perf_counter() - start


def _try_loading(setup: Setup) -> None:
    setup.engine()


def tasks_of(dataset: Dataset, todo: list[int], span: int, context: int) -> Iterator[list[int]]:
    """Runs of spans for the workers. A sequence that crosses from one task to the next is computed by both.

    So a task does not end within a long sequence until it is five times as long as that sequence.
    """
    size = min(max(len(todo) // _FEWEST_TASKS, 1), _MOST_PARTS_A_TASK)
    shard_rows = dataset.record.shard_rows
    task: list[int] = []
    for parts in by_span(todo, span):
        if len(task) >= size:
            allowed = max(len(task) * shard_rows // _ROWS_PER_REPEATED_TOKEN, min(span * shard_rows, _SHORT_TOKENS))
            if parts[0] != task[-1] + 1 or context <= allowed or _reaching_into(dataset, parts[0]) <= allowed:
                yield task
                task = []
        task += parts
    yield task


def _reaching_into(dataset: Dataset, part: int) -> int:
    """The length of the sequence that starts before a part and has rows in it, or 0."""
    if not dataset.record.per_token:
        return 0
    first = dataset.sequences_touching(part).select(["first_row", "token_count"])[:1].to_pylist()[0]
    return int(first["token_count"]) if first["first_row"] < dataset.record.rows_of(part).start else 0
