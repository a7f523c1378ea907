from pathlib import Path

import pytest

from actstore.errors import UsageError


def test_a_folder_is_read_in_sorted_order_without_its_hidden_files(read, write, tmp_path):
    for name in ["z.txt", "sub/b.txt", "a.txt", ".hidden.txt", ".git/c.txt"]:
        write(name, f"{name}\nend")
    names = ["a.txt", "sub/b.txt", "z.txt"]
    assert read(tmp_path) == {"texts": [f"{name}\nend" for name in names], "source": names}


@pytest.mark.parametrize("stray", ["_SUCCESS", "README.md"])
def test_a_stray_file_in_a_folder_is_refused_and_a_glob_leaves_it_out(read, write, tmp_path, stray):
    write("a.txt", "a")
    write(stray, "no input")
    with pytest.raises(UsageError, match=f"{stray}.*name the others with a glob"):
        read(tmp_path)
    assert read(tmp_path / "**/*.txt") == {"texts": ["a"], "source": ["a.txt"]}


def test_a_link_back_to_the_folder_is_not_followed(read, write, tmp_path):
    write("a.txt", "a")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert read(tmp_path)["source"] == ["a.txt"]


def test_a_glob_is_a_document_a_file_even_with_one_match(read, write, tmp_path):
    write("a.txt", "a\nb")
    assert read(tmp_path / "*.txt") == {"texts": ["a\nb"], "source": ["a.txt"]}


def test_a_name_with_brackets_is_a_file_before_it_is_a_glob(read, write):
    assert read(write("a[1].txt", "a")) == {"texts": ["a"]}


def test_names_tell_files_apart_wherever_they_are_read_from(read, write, tmp_path, monkeypatch):
    paths = [write(name, "a") for name in ["a.txt", "x/a.txt", "x/b.txt"]]
    monkeypatch.chdir(tmp_path / "x")
    relative = [Path("../a.txt"), Path("a.txt"), Path("b.txt")]
    assert read(paths)["source"] == read(relative)["source"] == ["a.txt", "x/a.txt", "b.txt"]


def test_tables_in_a_folder_are_joined_each_by_its_extension(read, write, tmp_path):
    write("a.csv", "Text,n,source\na,1,web\n")
    write("b.jsonl", '{"text": "b", "n": 0.5}')
    write("c.json", '["c"]')
    assert read(tmp_path) == {
        "texts": ["a", "b", "c"],
        "n": [1.0, 0.5, None],
        "input_source": ["web", None, None],
        "source": ["a.csv", "b.jsonl", "c.json"],
    }


def test_a_list_of_strings_is_files_only_if_all_of_them_are_paths(read, write):
    path = str(write("a.txt", "a"))
    assert read([path])["texts"] == ["a"]
    assert read([path, "a text"])["texts"] == [path, "a text"]
    assert read(iter([path]))["texts"] == [path]
    assert read(["a" * 5_000, ".", ""])["texts"] == ["a" * 5_000, "."]
    with pytest.raises(UsageError, match=r"No file or folder matches 'missing\.txt'"):
        read([path, "missing.txt"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", "PK", "is a spreadsheet. Save it as CSV"),
        ("a.train", "a", "Give `format`"),
        ("a.parquet", "a", "not a whole Parquet file"),
        ("a.txt", "\n \n", "no text, or every text is empty"),
        ("a.csv", "text\n", "no text, or every text is empty"),
        ("a.csv", "", "no text, or every text is empty"),
        ("a.json", "[]", "no text, or every text is empty"),
    ],
)
def test_a_file_that_gives_no_documents_is_refused(read, write, name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read(write(name, content))


def test_inputs_that_are_missing_or_repeated_are_refused(read, write, tmp_path):
    with pytest.raises(UsageError, match="holds no files"):
        read(tmp_path)
    with pytest.raises(UsageError, match="No file or folder matches 'The cat sat'"):
        read("The cat sat")
    with pytest.raises(UsageError, match="twice"):
        read([write("a.txt", "a"), tmp_path])
    (tmp_path / "b.txt").symlink_to("nowhere")
    with pytest.raises(UsageError, match=r"b\.txt cannot be read"):
        read(tmp_path)
