"""From a corpus to its plan, with reading, tokenising and numbering the rows all going on at once.

This thread reads, since an input from Python may be tied to it, and it never waits for the tokenizer: a mistake in the
last line shows as soon as it can. Other threads tokenise each batch that has been read, into a temporary file.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa

from actstore.background import usable_cores
from actstore.extract.plan.plans import Batch, Plan, free_names, make_plan
from actstore.extract.plan.pooling import PoolingFilter
from actstore.extract.plan.rendering import GENERATED, LABEL, PART, ROLE, TURN
from actstore.extract.plan.replies import Replying
from actstore.extract.plan.sequences import Sequencer
from actstore.inputs import Corpus, Documents, Spool
from actstore.results import free_name
from actstore.runtime import progress
from actstore.store import INPUT_ROW, token_field

_MOST_THREADS = 8  # each hands its texts to the tokenizer's own threads, of which there is one per core

_Tokenised = tuple[list[int], Counter[str]]  # a batch's tables in the spool, and what was skipped, split and cut


@contextmanager
def plan_corpus(
    corpus: Corpus,
    sequencer: Sequencer,
    per_token: bool,
    pooling: PoolingFilter | None = None,
    replying: Replying | None = None,
) -> Iterator[tuple[Plan, Counter[str]]]:
    """The plan, and the counts of the documents and of all that was skipped, split or cut."""
    counts: Counter[str] = Counter()

    def finished(batch: Batch, counts: Counter[str]) -> Batch:
        named = _named(batch, corpus.token_labels)
        return pooling(named, counts) if pooling else named

    with closing(_sequences(corpus, sequencer, counts)) as sequences:
        batches = replying(sequences, counts, lambda batch: finished(batch, Counter())) if replying else sequences
        with make_plan((finished(batch, counts) for batch in batches), per_token) as plan:
            counts["empty_texts"] = corpus.skipped
            plan.input_rows = len(corpus) + corpus.skipped
            yield plan, counts


def token_column_names(columns: Sequence[str], token_labels: str | None) -> dict[str, str]:
    """The names that the token columns get beside these columns of the user's, which keep theirs."""
    names = {}
    if token_labels is not None:
        *_, names[LABEL] = free_names([*columns, free_name(token_labels.strip(), columns)])
    taken = {name.lower() for name in [*columns, *names.values()]}
    for name in (ROLE, TURN, PART, GENERATED):
        names[name] = name
        while names[name] in taken:
            names[name] = f"message_{names[name]}"
    return names


def _sequences(corpus: Corpus, sequencer: Sequencer, counts: Counter[str]) -> Generator[Batch, None, None]:
    spool, pool = Spool(), ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
    futures: list[Future[_Tokenised]] = []

    def tokenise(batch: int) -> _Tokenised:
        documents = corpus.documents(batch, with_columns=False)
        counted: Counter[str] = Counter()
        return [spool.append(table) for table in sequencer(documents, counted)], counted

    def catch_up() -> None:
        futures.extend([pool.submit(tokenise, batch) for batch in range(len(futures), corpus.batches)])

    try:
        with progress("Reading", corpus.limit, "texts", len(corpus)) as advance:
            while count := corpus.read_batch():
                advance(count)
                catch_up()
        catch_up()
        with progress("Tokenising", len(corpus), "texts") as advance:
            for documents, future in zip(corpus, futures, strict=True):
                tables, counted = future.result()
                for index in tables:
                    yield _with_columns(_with_typed_labels(spool[index], corpus), documents)
                counts.update(counted, documents=len(documents.texts))
                advance(len(documents.texts))
    except BaseException:
        sequencer.cancel()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        spool.close()


def _with_typed_labels(sequences: pa.Table, corpus: Corpus) -> pa.Table:
    if (index := sequences.schema.get_field_index(token_field(LABEL))) >= 0:
        lists = sequences[index].combine_chunks()
        typed = pa.LargeListArray.from_arrays(lists.offsets, corpus.typed_labels(lists.values))
        sequences = sequences.set_column(index, token_field(LABEL), typed)
    return sequences


def _named(batch: Batch, token_labels: str | None) -> Batch:
    """With the token columns under their final names."""
    sequences, columns = batch
    names = token_column_names(list(columns), token_labels)
    fields = {token_field(old): token_field(new) for old, new in names.items()}
    return sequences.rename_columns([fields.get(name, name) for name in sequences.column_names]), columns


def _with_columns(sequences: pa.Table, documents: Documents) -> Batch:
    """Sequences with their documents' numbers in the corpus, and their columns, which hold each string once."""
    owners = np.asarray(sequences["document"])
    indices, columns = pa.array(owners - owners[0]), {}
    for name, column in documents.columns.items():
        values = column[owners[0] : owners[-1] + 1]
        is_string = column.type == pa.string()
        columns[name] = pa.DictionaryArray.from_arrays(indices, values) if is_string else values.take(indices)
    numbered = sequences.drop_columns("document").append_column("document", [owners + documents.first])
    return numbered.append_column(INPUT_ROW, documents.input_rows.take(owners)), columns
