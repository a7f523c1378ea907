import gzip

import pytest

from actstore.errors import UsageError
from actstore.inputs.records import MAX_CHARACTERS


@pytest.mark.parametrize("name", ["a.txt", "a.TXT", "a.txt.gz"])
def test_one_text_file_is_a_document_a_line(read, write, name):
    assert read(write(name, "\ufeff a \r\n\nb\u2028c")) == {"texts": [" a ", "b\u2028c"]}


def test_format_text_reads_a_file_whole(read, write):
    assert read(write("a.txt", "a\r\n\r\nb\r\n"), format="text") == {"texts": ["a\n\nb\n"]}


def test_a_labelled_line_is_a_label_and_a_text(read, write):
    path = write("a.train", "1 good  film\n\n0\tbad\n1\n")
    assert read(path, format="labelled") == {"texts": ["good  film", "bad"], "label": [1, 0]}


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1)])
def test_another_encoding_must_be_named(read, write, encoding, line):
    path = write("a.txt", f"a\n{'e' if encoding == 'utf-16-le' else 'é'}\n".encode(encoding))
    with pytest.raises(UsageError, match=f"a.txt, line {line}: .*`encoding"):
        read(path)
    assert read(path, encoding=encoding)["texts"] == ["a", "e" if encoding == "utf-16-le" else "é"]


@pytest.mark.parametrize("encoding", ["utf-99", "hex"])
def test_an_unknown_encoding_is_refused(read, write, encoding):
    with pytest.raises(UsageError, match=f"`encoding='{encoding}'` is unknown"):
        read(write("a.txt", "a"), encoding=encoding)


@pytest.mark.parametrize("content", [b"plain text", gzip.compress(b"a\n" * 100)[:-9]], ids=["not gzip", "cut short"])
def test_a_bad_gzip_is_refused(read, tmp_path, content):
    (tmp_path / "a.txt.gz").write_bytes(content)
    with pytest.raises(UsageError, match="not a whole gzip file"):
        read(tmp_path / "a.txt.gz")


@pytest.mark.parametrize(
    ("format", "opening", "unit"),
    [("lines", "", "a"), ("text", "", "a" * 999 + "\n"), ("csv", 'text\n"', "a" * 999 + "\n"), ("json", '["', "a")],
    ids=["lines", "text", "csv", "json"],
)
def test_an_endless_document_is_refused_before_its_end_is_read(read, write, format, opening, unit):
    body = unit * (MAX_CHARACTERS // len(unit) + 200_000 // len(unit))
    path = write("big", (opening + body).encode() + b"\xff")
    with pytest.raises(UsageError, match="more than 32,000,000 characters"):
        read(path, format=format)
    path.unlink()


def test_a_zstandard_file_is_read_through_all_its_frames_and_never_in_part(read, write):
    first, second = (write("a.jsonl.zst", f'{{"text": "{text}"}}\n' * 3).read_bytes() for text in "aé")
    path = write("b.jsonl.zst", "")
    path.write_bytes(first + second)
    assert read(path) == {"texts": list("aaaééé")}
    for broken in (first + second[:-3], b"plain text"):
        path.write_bytes(broken)
        with pytest.raises(UsageError, match="is not a whole Zstandard file"):
            read(path)
