import itertools
import json
import tracemalloc

import pandas as pd
import pyarrow as pa
import pytest

from actstore.errors import UsageError
from actstore.inputs import Corpus, read_table


@pytest.mark.parametrize(
    "content", ["story,TEXT\nb,a\n", "id,remark\n1,a\n", "statement,label,city\na,1,Lodz\n", "story,remark\n12,a\n"]
)
def test_the_text_column_is_found_where_it_is_clear(read, write, content):
    assert read(write("a.csv", content))["texts"] == ["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "unclear which column holds the texts: 'prompt', 'story', 'label'"),
        ({"text_column": "promt"}, "'promt', which `text_column` names.* Did you mean 'prompt'"),
        ({"text_column": "story", "columns": ["lable"]}, "'lable', which `columns` names.* Did you mean 'label'"),
        ({"format": "xml"}, "`format='xml'` is unknown"),
    ],
)
def test_a_wrong_or_missing_option_is_named(read, write, options, message):
    with pytest.raises(UsageError, match=message):
        read(write("a.csv", "prompt,story,label\na,b,1\n"), **options)


def test_another_column_of_strings_is_not_mistaken_for_the_texts(read):
    late = [{"story": None, "genre": "x"}] * 200 + [{"story": "a", "genre": "y"}]
    assert read(late) == {"texts": ["a"], "genre": ["y"]}
    assert read([{"input_ids": [1, 2], "genre": "x"}]) == {"texts": [[1, 2]], "genre": ["x"]}
    with pytest.raises(UsageError, match="unclear"):
        read([{"id": "c1", "messages": ["a", "b"]}])


def test_columns_picks_even_a_key_that_appears_late(read):
    records = [{"text": "a", "n": 1}] * 200 + [{"text": "b", "late": 2}]
    assert read(records, columns=["late"]) == {"texts": ["a"] * 200 + ["b"], "late": [None] * 200 + [2]}
    assert list(read(records, columns=[])) == ["texts"]


def test_texts_are_taken_as_they_are_unless_stripped(read):
    assert read([" a\r\n"])["texts"] == [" a\r\n"]
    assert read([" a\r\n"], strip=True)["texts"] == ["a"]


def test_every_empty_text_is_counted():
    corpus = Corpus(["", *["a b"] * 1_500, None, " \n", float("nan")])
    assert sum(len(batch.texts) for batch in corpus) == 1_500
    assert corpus.skipped == 4


def test_a_limit_reads_no_further_than_it_must():
    numbers = itertools.count()
    (batch,) = corpus = Corpus((str(n) if n % 2 else "" for n in numbers), limit=2)
    assert (batch.texts.to_pylist(), corpus.skipped, next(numbers)) == (["1", "3"], 2, 4)


def test_batches_of_long_documents_are_short():
    assert [len(batch.texts) for batch in Corpus(["a" * 2_000_000] * 3)] == [2, 1]


def test_there_may_be_2000_columns_and_no_more(read, write):
    def table(count):
        return write("a.csv", ",".join(["text", *(f"c{n}" for n in range(1, count))]) + "\n" + ",".join("a" * count))

    assert len(read(table(2_000))) == 2_000
    with pytest.raises(UsageError, match="line 1: more than 2,000 columns"):
        read(table(2_001))


def test_memory_does_not_grow_with_a_json_list(write):
    def peak(count):
        path = write("a.json", json.dumps(["a" * 1_000] * count))
        tracemalloc.start()
        try:
            assert sum(len(batch.texts) for batch in Corpus(path)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < 1.2 * peak(3_000)


def test_a_table_keeps_every_column_and_every_row_that_is_not_blank(write):
    expected = {"text": ["a", None], "n": [1, 2]}
    for source in [
        write("a.csv", "text,n\na,1\n\n,2\n"),
        write("a.jsonl", '{"text": "a", "n": 1}\n{"n": 2}'),
        pd.DataFrame(expected),
        pa.table(expected),
    ]:
        assert pa.concat_tables(read_table(source)).to_pydict() == expected


def test_a_table_needs_no_texts(write):
    assert next(read_table(write("a.tsv", "2023\t2024\n1\t2\n"))).to_pydict() == {"2023": [1], "2024": [2]}


@pytest.mark.parametrize(("name", "message"), [("a.txt", "is not a table"), ("a.csv", "has no rows")])
def test_what_is_no_table_is_refused(write, name, message):
    with pytest.raises(UsageError, match=message):
        list(read_table(write(name, "label\n")))
