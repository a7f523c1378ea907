"""Reading a corpus and tokenising its batches: on threads of this process, or on the workers of a cluster.

The calling thread reads, since an input from Python may be tied to it, and it never waits for the tokenizer: a mistake
in the last line shows as soon as it can. The sequences wait in a temporary file until their turn comes.
"""

from __future__ import annotations

import functools
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

import pyarrow as pa

from actstore.background import usable_cores
from actstore.extract.nodes import stores_model_here
from actstore.extract.plan.sequences import Sequencer
from actstore.inputs import Corpus, Documents, Spool
from actstore.models import Model
from actstore.options import Device
from actstore.records import ModelRecord
from actstore.runtime import Executor, progress

CLUSTER_BYTES = 100 << 20  # of texts. Less takes the head half a minute, which is sooner than a node starts
_MOST_THREADS = 8  # each hands its texts to the tokenizer's own threads, of which there is one per core

Tokenised = tuple[Iterator[pa.Table], Counter[str]]  # a batch's sequences, and what was skipped, split and cut
_Spooled = tuple[list[int], Counter[str]]  # the same, with the tables' places in a spool


@dataclass(frozen=True)
class Cluster:
    """The workers that will run the model tokenise too, so that no other kind of node is needed."""

    executor: Executor
    device: Device
    connect: Callable[[], object]  # and stay connected


def tokenised(corpus: Corpus, sequencer: Sequencer, cluster: Cluster | None) -> Generator[Tokenised]:
    """Each batch of the corpus, in order. All of it has been read before the first is given."""
    spool = Spool()
    with closing(spool), closing(_spooled(corpus, sequencer, spool, cluster)) as spooled:
        for places, counts in spooled:
            yield map(spool.__getitem__, places), counts


def _spooled(corpus: Corpus, sequencer: Sequencer, spool: Spool, cluster: Cluster | None) -> Generator[_Spooled]:
    pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
    futures: list[Future[_Spooled]] = []

    def tokenise(batch: int) -> _Spooled:
        counts: Counter[str] = Counter()
        tables = sequencer(corpus.documents(batch, with_columns=False), counts)
        return list(map(spool.append, tables)), counts

    def catch_up() -> None:
        if cluster is None or corpus.text_bytes <= CLUSTER_BYTES or corpus.kind == "token ids":
            futures.extend([pool.submit(tokenise, batch) for batch in range(len(futures), corpus.batches)])

    try:
        with progress("Reading", corpus.limit, "texts", len(corpus)) as advance:
            while count := corpus.read_batch():
                advance(count)
                catch_up()
        catch_up()
        yield from (future.result() for future in futures)
        if cluster is not None and len(futures) < corpus.batches:
            yield from _on_workers(corpus, range(len(futures), corpus.batches), sequencer, spool, cluster)
    except BaseException:
        sequencer.cancel()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _on_workers(
    corpus: Corpus, batches: range, sequencer: Sequencer, spool: Spool, cluster: Cluster
) -> Iterator[_Spooled]:
    cluster.connect()
    task = _Task(sequencer.model.name, sequencer.model.record, sequencer.for_model)
    items = ((batch, corpus.documents(batch, with_columns=False)) for batch in batches)
    early: dict[int, _Spooled] = {}
    due = batches.start
    for batch, tables, counts in cluster.executor.map(task, items, check=task.find_model, device=cluster.device):
        early[batch] = list(map(spool.append, tables)), counts
        while due in early:
            yield early.pop(due)
            due += 1


@dataclass(frozen=True)
class _Task:
    """It holds the model's name, since the files may lie elsewhere on a worker."""

    model: str = field(compare=False)
    identity: ModelRecord = field(compare=False)
    sequencer_for: Callable[[Model], Sequencer] = field(compare=False)
    run: uuid.UUID = field(default_factory=uuid.uuid4)  # by which a worker knows it again

    def find_model(self) -> Model:
        return stores_model_here(self.model, self.identity)

    def __call__(self, item: tuple[int, Documents]) -> tuple[int, list[pa.Table], Counter[str]]:
        batch, documents = item
        counts: Counter[str] = Counter()
        return batch, list(_sequencer(self)(documents, counts)), counts


@functools.lru_cache(maxsize=1)
def _sequencer(task: _Task) -> Sequencer:
    return task.sequencer_for(task.find_model())
