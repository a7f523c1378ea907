"""Computing parts from the stored tokens and writing them: the same code in this process and on a worker."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from actstore.extract.nodes import stores_model_here
from actstore.models import Engine, Intervention, Model, Products, make_engine
from actstore.notes import note
from actstore.options import Device
from actstore.records import ModelRecord
from actstore.runtime import Advance
from actstore.stats import Integers
from actstore.store import Dataset, DatasetRecord, ExtractionRecord, write_part

if TYPE_CHECKING:
    from actstore.extract.run.calibrating import Usual

_MOST_PARTS_IN_FLIGHT = 32
_MOST_BYTES_IN_FLIGHT = 1 << 30  # of values that are being written, unless one part has more
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Setup:
    """What a worker needs to load its engine. It holds the model's name, since the files may lie elsewhere there."""

    model: str
    identity: ModelRecord
    hooks: tuple[str, ...]
    products: Products
    device: Device
    intervention: Intervention | None = None

    def find_model(self) -> Model:
        return stores_model_here(self.model, self.identity)

    def engine(self) -> Engine:
        with _LOADING:
            engine = _engine(self)
        if engine.warning:
            note(engine.warning, at_once=True)
        return engine


@functools.lru_cache(maxsize=1)
def _engine(setup: Setup) -> Engine:
    """A worker holds its model from one task to the next."""
    _engine.cache_clear()  # or a GPU would have to hold the old model beside the new
    return make_engine(setup.find_model(), setup.hooks, setup.products, setup.device, setup.intervention)


def calibrated(setup: Setup, sequences: Sequence[Integers]) -> dict[str, Usual]:
    from actstore.extract.run.calibrating import calibrate

    return calibrate(setup.engine(), setup.hooks, sequences)


@dataclass(frozen=True)
class Assignment:
    dataset: Dataset
    extraction: ExtractionRecord
    setup: Setup
    span: int

    def check(self) -> None:
        self.dataset.require_visible()
        self.setup.find_model()

    def __call__(self, parts: Sequence[int]) -> tuple[int, int]:
        """On a worker: write some parts, and say how many, and how many tokens they took."""
        self.dataset.require_visible()
        engine = self.setup.engine()
        return len(parts), write_parts(self.dataset, self.extraction, engine, parts, self.span, lambda rows: None)


def write_parts(
    dataset: Dataset, extraction: ExtractionRecord, engine: Engine, parts: Iterable[int], span: int, advance: Advance
) -> int:
    """Parts are written on other threads while later ones are computed. Returns the tokens that were run.

    The model waits only once the writers hold as much as they may. After an error, the writes that have begun end.
    """
    from actstore.extract.run.computing import compute_parts

    def write(part: int, results: Mapping[str, Callable[[], Any]]) -> None:
        write_part(dataset, extraction, part, {hook: result() for hook, result in results.items()})

    most = max(_parts_in_flight(dataset.record, extraction), span)
    tokens = 0
    flying: set[Future[None]] = set()
    with (
        ThreadPoolExecutor(min(most, _MOST_PARTS_IN_FLIGHT)) as writers,
        contextlib.closing(compute_parts(dataset, extraction, engine, parts, span, advance)) as all_computed,
    ):
        for computed in all_computed:
            landed, flying = wait(flying, None if len(flying) == most else 0, FIRST_COMPLETED)
            for future in landed:
                future.result()
            flying.add(writers.submit(contextvars.copy_context().run, write, computed.part, computed.results))
            tokens += computed.tokens
            del computed
        for future in flying:
            future.result()
    return tokens


def _parts_in_flight(record: DatasetRecord, extraction: ExtractionRecord) -> int:
    size = record.bytes_of(extraction)
    part_size = size / record.parts if record.has_rows else 2 * size  # statistics are stored as triangles
    return min(max(int(_MOST_BYTES_IN_FLIGHT / part_size), 1), _MOST_PARTS_IN_FLIGHT)
