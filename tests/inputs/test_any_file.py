"""Whatever a file holds, it gives documents or a message, and what was written is what is read."""

import contextlib
import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st

from actstore.errors import UsageError
from actstore.inputs import Corpus

PIECES = [*',;\t|"\n\r []{}:\\1a', "text", '"text"', "sep=", "null", "NaN", "1e+999", "\\ud800", "\ufeff", "é", '":[']
JUMBLES = st.lists(st.sampled_from(PIECES), max_size=30).map(lambda pieces: "".join(pieces).encode())
TEXTS = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def texts_of(path, content, **options):
    path.write_bytes(content)
    return [text for batch in Corpus(path, **options) for text in batch.texts.to_pylist()]


def check_texts_or_message(path, content, **options):
    with contextlib.suppress(UsageError):
        assert all(text.strip() for text in texts_of(path, content, **options))


@settings(max_examples=100)
@given(JUMBLES | st.binary(max_size=30))
def test_no_file_gives_a_traceback(folder, content):
    for name in ("a.csv", "a.json", "a.jsonl", "a.txt", "a.csv.gz", "a.txt.zst", "a.parquet"):
        check_texts_or_message(folder / name, content)
    for options in ({"header": ["label", "text"]}, {"format": "labelled"}, {"encoding": "utf-16"}):
        check_texts_or_message(folder / "a.csv", content, **options)


@settings(max_examples=100)
@given(st.data())
def test_no_damaged_parquet_file_gives_a_traceback(folder, data):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": ["a", "é"], "n": [1, None], "tags": [["x"], []]}), sink, compression="none")
    content = bytearray(sink.getvalue())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    check_texts_or_message(folder / "a.parquet", content)


@given(TEXTS, st.sampled_from(",;\t|"))
def test_texts_come_back_as_they_were_written(folder, texts, delimiter):
    texts = [f"a{text}" for text in texts]
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([["n", "text"], *enumerate(texts)])
    assert texts_of(folder / "a.csv", table.getvalue().encode()) == texts
    assert texts_of(folder / "a.json", json.dumps(texts, ensure_ascii=False).encode()) == texts
