"""What was written is what is read. A file that is broken gives a message, and never other texts."""

import csv
import gzip
import io
import json
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st

from actstore.errors import UsageError
from actstore.inputs import Corpus

PIECES = [
    *",;\t|\"\n\r []{}:\\1a'=",
    "text",
    '"text"',
    "sep=",
    "null",
    "NaN",
    "1e+999",
    "\\ud800",
    "\ufeff",
    "é",
    '":[',
]
JUMBLES = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)
TEXTS = JUMBLES | st.text(st.characters(codec="utf-8", exclude_characters="\0"))
ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "id": st.integers(-(2**63), 2**63 - 1),
            "text": TEXTS.map(lambda text: "a" + text.replace("\r", "")),
            "score": st.none() | st.floats(allow_nan=False, allow_infinity=False),
            "kept": st.booleans(),
            "code": st.sampled_from(["007", "NA", "1e5", "'+"]),
        }
    ),
    min_size=1,
    max_size=5,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def rows_of(path, content, **options):
    path.write_bytes(content)
    tables = [pa.table({"text": batch.texts, **batch.columns}) for batch in Corpus(path, **options)]
    return pa.concat_tables(tables).to_pylist()


def texts_of(path, content, **options):
    """The texts, or None if the file is refused with a message that names it."""
    try:
        return [row["text"] for row in rows_of(path, content, columns=[], **options)]
    except UsageError as error:
        message = str(error)
    assert message.startswith(str(path))
    return None


def as_csv(rows, delimiter=",", header=True):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([list(rows[0])] * header + [map(row.get, rows[0]) for row in rows])
    return file.getvalue()


def as_parquet(rows, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def filled_lines(text):
    return [line for line in re.split("\r\n|\r|\n", text.removeprefix("\ufeff")) if line.strip()]


@given(ROWS, st.sampled_from(",;\t|"))
def test_a_table_comes_back_from_every_format(folder, rows, delimiter):
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode()
    files = {
        "a.csv": as_csv(rows, delimiter).encode(),
        "a.csv.gz": gzip.compress(as_csv(rows, delimiter).encode("utf-8-sig")),
        "a.json": json.dumps(rows, indent=1).encode(),
        "a.jsonl": lines,
        "a.jsonl.zst": pa.compress(lines, "zstd", asbytes=True),
        "a.parquet": as_parquet(rows),
    }
    for name, content in files.items():
        assert rows_of(folder / name, content) == rows, name
    assert rows_of(folder / "a.csv", as_csv(rows, delimiter).encode("utf-16"), encoding="utf-16") == rows
    assert rows_of(folder / "a.csv", as_csv(rows, header=False).encode(), header=list(rows[0])) == rows


@settings(max_examples=100)
@given(JUMBLES)
def test_any_text_file_gives_its_lines(folder, text):
    assert texts_of(folder / "a.txt", text.encode(), format="lines") == (filled_lines(text) or None)
    labelled = [line.split(maxsplit=1)[1] for line in filled_lines(text) if len(line.split()) > 1]
    assert texts_of(folder / "a.txt", text.encode(), format="labelled") == (labelled or None)


@settings(max_examples=100)
@given(st.binary(max_size=30))
def test_any_bytes_are_read_if_and_only_if_they_are_text(folder, content):
    is_text = content.decode(errors="ignore").encode() == content and b"\0" not in content
    expected = filled_lines(content.decode()) if is_text else []
    assert texts_of(folder / "a.txt", content, format="lines") == (expected or None)
    for name in ("a.csv.gz", "a.txt.zst", "a.parquet"):
        assert texts_of(folder / name, content) is None


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*',"\n a1;', '""', ",1\n", "a,1\n"]), max_size=12).map("".join))
def test_any_rows_under_a_header_are_read_as_pandas_reads_them_or_are_malformed(folder, body):
    content = f"text,n\n{body}"
    try:
        rows = [row for row in csv.reader(io.StringIO(body), strict=True) if "".join(row).strip()]
    except csv.Error:
        rows = [[]]
    got = texts_of(folder / "a.csv", content.encode())
    if any(len(row) < 2 or "".join(row[2:]).strip() for row in rows):
        assert got is None
    elif all(len(row) == 2 for row in rows):
        table = pd.read_csv(io.StringIO(content), dtype=str, keep_default_na=False, usecols=[0, 1], index_col=False)
        assert got == ([text for text in table.text if text.strip()] or None)
    else:  # empty cells past the header are allowed only if the first row has as many
        assert got in (None, [row[0] for row in rows if row[0].strip()])


@settings(max_examples=100)
@given(st.lists(JUMBLES.map("a{}".format), min_size=1, max_size=3), st.data())
def test_a_json_list_with_a_character_changed_is_read_as_python_reads_it(folder, texts, data):
    written = json.dumps(texts)
    place = data.draw(st.integers(1, len(written) - 1))
    written = written[:place] + data.draw(st.sampled_from(["", *'",]\\ a'])) + written[place + 1 :]
    try:
        expected = [text.encode().decode() for text in json.loads(written) if text.strip()]
    except ValueError:
        expected = []
    assert texts_of(folder / "a.json", written.encode()) == (expected or None)


@settings(max_examples=100)
@given(JUMBLES)
def test_no_jumble_gives_words_that_are_not_in_it(folder, text):
    for name, options in [("a.csv", {}), ("a.csv", {"header": ["label", "text"]}), ("a.json", {}), ("a.jsonl", {})]:
        for got in texts_of(folder / name, text.encode(), **options) or ():
            assert all(word in text for word in re.findall("[a-zé]+", got))


@settings(max_examples=100)
@given(st.data())
def test_a_damaged_parquet_file_is_read_as_arrow_reads_it_or_is_refused(folder, data):
    rows = [{"text": "a", "n": 1, "tags": ["x"]}, {"text": "é", "n": None, "tags": []}]
    content = bytearray(as_parquet(rows, compression="none"))
    whole = bytes(content)
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    got = texts_of(folder / "a.parquet", content, text_column="text")
    if got is not None or content == whole:
        (column,) = [c for c in pq.ParquetFile(io.BytesIO(content)).schema_arrow.names if c.strip().lower() == "text"]
        texts = pq.ParquetFile(io.BytesIO(content)).read([column])[column].to_pylist()
        assert got == [text for text in texts if text and text.strip()]
