"""From a corpus to its plan, with reading, tokenising and numbering the rows all going on at once.

This thread reads, since an input from Python may be tied to it, and it never waits for the tokenizer: a mistake in the
last line shows as soon as it can. Other threads tokenise each batch that has been read, into a temporary file.
"""

import os
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa

from actstore.extract.inputs import Corpus, Documents
from actstore.extract.plan import Plan, make_plan
from actstore.extract.sequences import Sequencer
from actstore.extract.spool import Spool
from actstore.runtime.progress import progress

_MOST_THREADS = 8  # each hands its texts to the tokenizer's own threads, of which there is one per core

_Tokenised = tuple[list[int], Counter[str]]  # a batch's tables in the spool, and what was skipped, split and cut


@contextmanager
def plan_corpus(corpus: Corpus, sequencer: Sequencer, per_token: bool) -> Iterator[tuple[Plan, Counter[str]]]:
    """The plan, and the counts of the documents and of all that was skipped, split or cut."""
    counts: Counter[str] = Counter()
    with closing(_sequences(corpus, sequencer, counts)) as sequences, make_plan(sequences, per_token) as plan:
        counts["empty_texts"] = corpus.skipped
        yield plan, counts


def _sequences(
    corpus: Corpus, sequencer: Sequencer, counts: Counter[str]
) -> Generator[tuple[pa.Table, dict[str, pa.Array]], None, None]:
    spool, pool = Spool(), ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    futures: list[Future[_Tokenised]] = []

    def tokenise(batch: int) -> _Tokenised:
        documents = corpus.documents(batch) if sequencer.needs_columns else Documents(corpus.texts(batch), {})
        counted: Counter[str] = Counter()
        return [spool.append(table) for table in sequencer(documents, counted)], counted

    def catch_up() -> None:
        futures.extend([pool.submit(tokenise, batch) for batch in range(len(futures), corpus.batches)])

    try:
        with progress("Reading", corpus.limit, "texts", len(corpus)) as advance:
            while count := corpus.read_batch():
                advance(count)
                if not sequencer.needs_columns:  # their types are known only at the end
                    catch_up()
        catch_up()
        with progress("Tokenising", len(corpus), "texts") as advance:
            for documents, future in zip(corpus, futures, strict=True):
                tables, counted = future.result()
                for index in tables:
                    yield _with_columns(spool[index], documents, counts["documents"])
                counts.update(counted, documents=len(documents.texts))
                advance(len(documents.texts))
    finally:
        sequencer.cancel()
        pool.shutdown(cancel_futures=True)
        spool.close()


def _with_columns(sequences: pa.Table, documents: Documents, first: int) -> tuple[pa.Table, dict[str, pa.Array]]:
    """Sequences with their documents' numbers in the corpus, and their columns, which hold each string once."""
    owners = np.asarray(sequences["document"])
    indices, columns = pa.array(owners - owners[0]), {}
    for name, column in documents.columns.items():
        values = column[owners[0] : owners[-1] + 1]
        is_string = column.type == pa.string()
        columns[name] = pa.DictionaryArray.from_arrays(indices, values) if is_string else values.take(indices)
    return sequences.drop_columns("document").append_column("document", [owners + first]), columns
