import json

import pytest

from actstore.errors import UsageError

RECORDS = [{"tags": ["x"], "text": "a"}, {"tags": {"é": None}, "text": "b"}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(RECORDS)),
        ("a.json", "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n")),
        ("a.json", LINES),
        ("a.jsonl", LINES.replace("\n", "\n\n")),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.jsonl.gz", LINES),
    ],
)
def test_records_read_the_same_however_they_are_laid_out(read, write, name, content):
    assert read(write(name, content)) == {"texts": ["a", "b"], "tags": ['["x"]', '{"é": null}']}


def test_an_object_of_lists_puts_the_names_in_key(read, write):
    path = write("a.json", '{"en": ["a", null, "b"], "de": [], "fr": ["c"]}')
    assert read(path) == {"texts": ["a", "b", "c"], "key": ["en", "en", "fr"]}


def test_a_single_line_of_json_lines_is_one_record(read, write):
    assert read(write("a.jsonl", '{"tags": [], "text": "a"}')) == {"texts": ["a"], "tags": ["[]"]}


def test_the_nan_that_python_writes_is_null(read, write):
    path = write("a.json", '[{"text": "a", "x": NaN}, {"text": "b", "x": 0.5}]')
    assert read(path)["x"] == [None, 0.5]


def test_values_survive_being_cut_by_the_read_buffer(read, write):
    records = [{"text": "😀" * (n % 37 + 1), "x": n + 0.25, "ok": True} for n in range(6_000)]
    records[7]["text"] = "long\n" * 300_000
    table = read(write("a.json", json.dumps({"all": records})))
    assert table["texts"] == [record["text"] for record in records]
    assert table["x"] == [record["x"] for record in records]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('["a",\n"b"\n"c"]', "line 3: broken JSON"),
        ('["a",\n"b', "line 2: broken JSON"),
        ('["a"', "line 1: broken JSON: .* the end of the file"),
        ('["a"]\n["b"]', "line 2: broken JSON: more follows"),
        ('{"text": "a"}\n{"text": }\n', "line 2: broken JSON"),
        ('{"text": "a", "text": "b"}', "line 1: .* 'text' twice"),
        ("[" * 5_000, "line 1: broken JSON"),
        ('["a", 7]', "line 1: 7 is neither a string nor an object"),
        ('{"text": "a"}\n{"text": 7}', "line 2: 'text' is 7, but a text must be a string"),
        ('{"text": [1.5, 2]}\n{"text": [3]}', "line 1: .* must be a string"),
        ('{"text": "a"}\n{"sentence": "b"}', "line 2: the record has 'sentence' but no 'text'"),
        ('["a", "b\\ud800"]', "item 2: .* lone surrogate"),
        ('{"version": "v1", "data": ["a"]}', "'version' is not a list"),
        ('{"text": ["a", "b"], "label": ["x", "y"]}', "may be the columns of one table"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(read, write, content, message):
    with pytest.raises(UsageError, match=f"a.json.*{message}"):
        read(write("a.json", content))
