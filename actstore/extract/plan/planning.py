"""From a corpus to its plan: each sequence gets its document's columns, and its rows get their numbers."""

import itertools
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import pyarrow as pa

from actstore.extract.plan.plans import Batch, Plan, free_names, make_plan
from actstore.extract.plan.pooling import PoolingFilter
from actstore.extract.plan.rendering import GENERATED, LABEL, PART, ROLE, TURN
from actstore.extract.plan.replies import Replying
from actstore.extract.plan.sequences import Sequencer
from actstore.extract.plan.tokenising import Cluster, tokenised
from actstore.inputs import Corpus, Documents
from actstore.results import free_name
from actstore.runtime import progress
from actstore.store import INPUT_ROW, token_field


@contextmanager
def plan_corpus(
    corpus: Corpus,
    sequencer: Sequencer,
    per_token: bool,
    pooling: PoolingFilter | None = None,
    replying: Replying | None = None,
    cluster: Cluster | None = None,
) -> Iterator[tuple[Plan, Counter[str]]]:
    """The plan, and the counts of the documents and of all that was skipped, split or cut."""
    counts: Counter[str] = Counter()

    def finished(batch: Batch, counts: Counter[str]) -> Batch:
        named = _named(batch, corpus.token_labels)
        return pooling(named, counts) if pooling else named

    with closing(_sequences(corpus, sequencer, cluster, counts)) as sequences:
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


def _sequences(corpus: Corpus, sequencer: Sequencer, cluster: Cluster | None, counts: Counter[str]) -> Generator[Batch]:
    with closing(tokenised(corpus, sequencer, cluster)) as batches:
        first = next(batches)  # by now the number of texts is known
        with progress("Tokenising", len(corpus), "texts") as advance:
            for documents, (tables, counted) in zip(corpus, itertools.chain([first], batches), strict=True):
                for table in tables:
                    yield _with_columns(_with_typed_labels(table, corpus), documents)
                counts.update(counted, documents=len(documents.texts))
                advance(len(documents.texts))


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
