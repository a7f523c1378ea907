"""Where the replies of `--generate` come from: the model, here or on workers, or the dataset that has them already.

Replies are saved in the store as they are finished, a few dozen to a file, until the dataset's tables hold them. A
file is named by all that decides its replies, so a run that was killed finds them again.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from actstore.errors import StorageError
from actstore.extract.nodes import stores_model_here
from actstore.extract.plan.replies import Asked, Generation, ReplySource
from actstore.models import Intervention, Model, exact_vocabulary
from actstore.options import Device
from actstore.records import ModelRecord, fingerprint
from actstore.rehearsal import before_work
from actstore.runtime import Executor, progress
from actstore.storage import Storage
from actstore.store import Dataset, token_field, write_store

FILE_REPLIES = 64
FILES_IN_A_TASK = {"cpu": 2, "cuda": 4}  # they fill one of the generator's batches

T = TypeVar("T")
Replies = list[list[int]]
_File = tuple[str, list[Asked]]  # its key, and what it answers


@dataclass(frozen=True)
class _Task:
    """What a worker needs in order to sample."""

    identity: ModelRecord
    generation: Generation
    intervention: Intervention
    precision: str
    device: Device

    def find_model(self) -> Model:
        return stores_model_here(self.identity.name, self.identity)

    def __call__(self, files: Sequence[_File]) -> list[tuple[str, Replies]]:
        from actstore.models import Generator, Prompt, Sampling

        model = self.find_model()
        how = self.generation
        asked = [one for _, some in files for one in some]
        requests = [Prompt(one.prompt, (how.seed, one.sample, *one.prompt), steered=True) for one in asked]
        sampling = Sampling(how.generate, how.temperature, how.top_p, frequency_penalty=0)
        generator = Generator(model, self.intervention.hooks, self.device, self.precision)
        replies = iter(generator.generate(requests, sampling, self.intervention, model.ends))
        return [(key, list(itertools.islice(replies, len(some)))) for key, some in files]


@dataclass(frozen=True)
class Sampler:
    """A `ReplySource` that runs the model."""

    storage: Storage
    name: str
    model: Model
    generation: Generation
    intervention: Intervention
    precision: Callable[[], str]  # it may have to ask a cluster
    device: Device
    executor: Executor

    def __call__(self, asked: Callable[[], Iterator[Asked]], total: int) -> Iterator[list[int]]:
        before_work()
        precision = self.precision()
        with self.executor.session():
            self._sample(asked, total, precision)
        for key, some in self._files(asked(), precision):
            if (replies := self._saved(key, some)) is None:
                raise StorageError(f"{self.storage.url(key)} has been lost since it was written. Run extract again.")
            yield from replies

    def _sample(self, asked: Callable[[], Iterator[Asked]], total: int, precision: str) -> None:
        from actstore.models import forget_generator

        identity = self.model.record
        task = _Task(identity, self.generation, self.intervention, precision, self.device)
        with progress("Sampling", total, "replies") as advance:

            def missing() -> Iterator[_File]:
                for key, some in self._files(asked(), precision):
                    if self._saved(key, some) is None:
                        yield key, some
                    else:
                        advance(len(some))

            errands = _in_lists(missing(), FILES_IN_A_TASK["cuda" if self.executor.uses_gpus(self.device) else "cpu"])
            answers = self.executor.map(task, errands, check=task.find_model, device=self.device)
            for number, (key, replies) in enumerate(itertools.chain.from_iterable(answers)):
                if number == 0:  # only now, so that a model that cannot run leaves no store
                    write_store(self.storage, identity, exact_vocabulary(self.model))
                self.storage.write(key, json.dumps([replies, fingerprint(key, replies)]).encode())
                advance(len(replies))
        forget_generator()  # or a GPU would have to hold it beside the engine that extracts

    def _files(self, asked: Iterator[Asked], precision: str) -> Iterator[_File]:
        how = fingerprint(
            self.model.identity["weights"],
            dataclasses.asdict(self.generation),
            self.intervention.fingerprint,
            precision,
        )
        for some in _in_lists(asked, FILE_REPLIES):
            digest = fingerprint(how, [(one.sample, one.prompt) for one in some])
            yield f"{_folder(self.name)}{digest}.json", some

    def _saved(self, key: str, asked: Sequence[Asked]) -> Replies | None:
        """None if the file is missing or damaged."""
        try:
            replies, digest = json.loads(self.storage.read(key) or b"")
        except (ValueError, TypeError):
            return None
        return list(replies) if digest == fingerprint(key, replies) and len(replies) == len(asked) else None


def stored_replies(dataset: Dataset) -> ReplySource:
    """A dataset's own replies, so that repeating its command samples nothing. One that it left out is empty."""
    sample, generated = dataset.record.columns[-1], token_field(dataset.record.token_columns[-1])

    def stored() -> Iterator[tuple[tuple[int, int], list[int]]]:
        as_extracted = dataclasses.replace(dataset, annotations=())
        for table in as_extracted.tables(range(dataset.record.parts), ["document", sample, "token_ids", generated]):
            for row in table.to_pylist():
                yield (row["document"], row[sample]), list(itertools.compress(row["token_ids"], row[generated]))

    def source(asked: Callable[[], Iterator[Asked]], total: int) -> Iterator[list[int]]:
        sequences = stored()
        place, reply = next(sequences)
        for one in asked():
            if place == (one.document, one.sample):
                yield reply
                place, reply = next(sequences, ((-1, -1), []))
            else:
                yield []

    return source


def placeholders(model: Model, generation: Generation) -> ReplySource:
    """Replies of the greatest length, for a dry run."""
    token = model.encode(["?"])[0].ids[-1] if model.tokenizer else 0
    return lambda asked, total: ([token] * generation.generate for _ in range(total))


def forget_replies(storage: Storage, name: str) -> None:
    """Delete the saved replies, once the dataset's tables hold them."""
    storage.delete(_folder(name))


def _folder(name: str) -> str:
    return f"cache/{name}/replies/"


def _in_lists(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while some := list(itertools.islice(remaining, size)):
        yield some
