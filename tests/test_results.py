import csv
import json
import os

import pandas as pd
import pyarrow.parquet as pq
import pytest

from actstore import ActstoreError, Result
from actstore.drafts import replacing
from actstore.printing import show
from actstore.results import with_columns

TEXTS = ["=1+1", "+SUM(A1)", "-2", "@cmd", "\t=x", " =x", "'=quoted", "NA", "007", 'a,"b"\nc', "é☃"]


@pytest.mark.parametrize("suffix", [".csv", ".json", ".parquet"])
def test_a_saved_result_reads_back_exactly(tmp_path, suffix):
    table = pd.DataFrame({"text": TEXTS, "score": [-0.1 / 3] * len(TEXTS)})
    Result(table).save(tmp_path / f"result{suffix}")
    assert Result.load(tmp_path / f"result{suffix}").records() == table.to_dict("records")


@pytest.mark.parametrize("dtype", ["str", "object", "category"])
def test_csv_holds_no_formula_and_numbers_stay_numbers(tmp_path, dtype):
    Result(pd.DataFrame({"=name": pd.Series(TEXTS[:6], dtype=dtype), "score": -1.5})).save(tmp_path / "result.csv")
    with (tmp_path / "result.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["'=name", "score"], *([f"'{text}", "-1.5"] for text in TEXTS[:6])]


def test_json_has_null_for_what_is_missing():
    table = pd.DataFrame({"a": [float("nan")], "b": pd.Series([None], dtype="Int64")})
    assert json.loads(Result(table).to_json()) == [{"a": None, "b": None}]


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    (target := tmp_path / "result.csv").write_text("earlier")

    def fail_half_way():
        with replacing(target) as draft:
            draft.write_text("half")
            raise OSError(28, "No space left on device")

    with pytest.raises(ActstoreError, match="No space left"):
        fail_half_way()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_an_unknown_suffix_lists_the_known(tmp_path):
    with pytest.raises(ActstoreError, match=r"\.csv, \.parquet, \.json"):
        Result([{"a": 1}]).save(tmp_path / "result.xlsx")


def test_a_users_column_survives_one_of_ours_with_its_name():
    table = with_columns(pd.DataFrame({"score": [1], "rows": [2]}), score=3, rows=4)
    assert table.to_dict("records") == [{"input_score": 1, "input_rows": 2, "score": 3, "rows": 4}]


def test_text_does_not_act_on_a_terminal(capsys):
    show(Result([{"text": "\x1b[2J[red]x[/red]\u202e"}], notes=["\x1b]0;title\x07"]))
    printed = capsys.readouterr().out
    assert r"\x1b[2J[red]x[/red]\u202e" in printed
    assert not {"\x1b", "\x07", "\u202e"} & set(printed)


def test_text_does_not_act_in_a_notebook():
    page = Result([{"<i>": "<script>"}], notes=["<b>"])._repr_html_()
    assert all(f"&lt;{tag}&gt;" in page and f"<{tag}>" not in page for tag in ("i", "script", "b"))


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    target = tmp_path / "rows.npy"
    with replacing(target) as first, first.open("w") as file:
        file.write("first ")
        file.flush()
        with replacing(target) as second:
            second.write_text("the second writer")
        assert target.read_text() == "the second writer"
        file.write("writer")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first writer"]


def test_a_draft_is_not_drafted_again(tmp_path):
    with replacing(tmp_path / "rows.npy") as outer, replacing(outer) as inner:
        inner.write_text("rows")
        assert list(tmp_path.iterdir()) == [outer]
    assert [path.name for path in tmp_path.iterdir()] == ["rows.npy"]


def test_the_draft_of_a_killed_writer_is_removed_by_the_next(tmp_path):
    with replacing(tmp_path / "a.csv") as draft:
        draft.write_text("first")
    beyond_any_process = str(2**22 + 1)
    draft.with_name(draft.name.replace(f"-{os.getpid()}-", f"-{beyond_any_process}-")).write_text("half")
    Result([{"a": 1}]).save(tmp_path / "a.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


@pytest.mark.parametrize("dtype", [object, pd.StringDtype("python", na_value=float("nan"))], ids=str)
def test_a_long_text_that_rows_share_is_saved_a_slice_at_a_time(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("actstore.results._SLICE_CHARACTERS", 1000)
    table = pd.DataFrame({"note": pd.Series([None] * 3 + ["x" * 400] * 9, dtype=dtype), "row": range(12)})
    Result(table).save(tmp_path / "a.parquet")
    assert pq.ParquetFile(tmp_path / "a.parquet").num_row_groups == 4
    assert pq.read_table(tmp_path / "a.parquet").to_pylist() == Result(table).records()


@pytest.mark.parametrize(
    ("token", "shown"),
    [(" elf", "' elf'"), ("\n", r"'\n'"), (b" \xe5\x9b", r"' \xe5\x9b'"), (b"\xbd\xe5\x9b\xbd", r"'\xbd国'")],
)
def test_a_lone_token_shows_its_spaces_and_its_bytes(token, shown, capsys):
    show(Result([{"key_token": token}]))
    assert shown in capsys.readouterr().out


def test_piped_prose_is_wrapped_and_other_rows_keep_their_line(capsys):
    show(Result([{"prompt": "Once", "plain": "upon a time " * 20, "steered": "an elf sang " * 20}]))
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 100
    assert printed.count("elf") == 20
    show(Result([{"context": "word " * 40 + "end", "score": 1.0}]))
    assert "word " * 40 + "end" in capsys.readouterr().out


def test_printing_a_result_hides_no_column():
    texts = {name: [f"The {name} text. " * 8] for name in ("prompt", "unsteered", "steered")}
    printed = str(Result(pd.DataFrame(texts)))
    assert all(text.strip() in printed for (text,) in texts.values())
