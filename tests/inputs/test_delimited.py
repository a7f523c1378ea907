import pandas as pd
import pyarrow as pa
import pytest

from actstore.errors import UsageError
from actstore.inputs import Corpus, read_table
from actstore.results import Result

CLEAN = {"texts": ["Well, yes; no", 'a "b"\nc'], "label": [1, 0]}
SAVED = 'text,label\n"Well, yes; no",1\n"a ""b""\nc",0\n'


@pytest.mark.parametrize(
    "content",
    [
        SAVED,
        SAVED.rstrip(),
        "\ufeff" + SAVED,
        SAVED.replace("\n", "\r\n"),
        SAVED.replace("\n", "\r"),
        SAVED.replace("text,label", " Text ,label "),
        "\n,\n" + SAVED + "\n,\n \n",
        'text;label\n"Well, yes; no";1\n"a ""b""\nc";0\n',
        'sep=;\ntext;label\n"Well, yes; no";1\n"a ""b""\nc";0\n',
        'text\tlabel\nWell, yes; no\t1\n"a ""b""\nc"\t0\n',
        'text,label,,\n"Well, yes; no",1,,\n"a ""b""\nc",0,,\n',
        'text,label\n"Well, yes; no",1,\n"a ""b""\nc",0,\n',
        'label, text\n1, "Well, yes; no"\n0, "a ""b""\nc"\n',
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, write, content):
    assert read(write("a.csv", content)) == CLEAN


def test_a_one_column_file_keeps_the_delimiters_in_its_texts(read, write):
    path = write("a.csv", 'text\na, b\n"c, d"\ne; f\n')
    assert read(path) == {"texts": ["a, b", "c, d", "e; f"]}


def test_texts_that_look_like_values_stay_texts(read, write):
    assert read(write("a.csv", "text\nNA\nnull\n007\n1\n")) == {"texts": ["NA", "null", "007", "1"]}


def test_the_index_that_pandas_writes_is_kept(read, write):
    assert read(write("a.csv", ",remark\n0,a\n1,b\n")) == {"texts": ["a", "b"], "unnamed": [0, 1]}


def test_a_cell_may_be_longer_than_the_csv_module_allows_by_default(read, write):
    assert read(write("a.csv", "text,n\n" + "a" * 200_000 + ",1\n"))["texts"] == ["a" * 200_000]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("My stories\n\ntext,label\na,1\n", "line 1: .* title, above a header on line 3"),
        ("Stories,\ntext,label\na,1\n", "line 1: .* title"),
        ("Stories\ntext\na\n", "line 1: .* title"),
        ("Stories\nremark;n\na;1\n", "line 1: .* title"),
        ("The cat sat,1\nThe dog ran,0\n", "line 1: .* does not look like a header"),
        ("The cat sat\nThe dog ran\n", "line 1: .* does not look like a header"),
        ('text,label\n"a\nb",1\nc, d,0\n', "line 4: the row has 3 cell"),
        ("text,label\na,1\nTotal: 1\n", "line 3: the row has 1 cell"),
        ("text,label\na,1\nb, c,\n", "line 3: the row has 3 cell"),
        ('text,label\na,1\n"b,0\nc,1\n', "line 3: a quote"),
        ('text,label\n"a" b,1\n', "line 2: a quote"),
        ("text,label,Label\na,1,2\n", "line 1: the columns 'label' and 'Label'"),
        ("text,,label\na,x,1\n", "line 2: column 2 holds 'x'"),
        ("text,label\na,1\ntext,label\n", "line 3: the header is repeated"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_with_the_line_and_the_cause(read, write, content, message):
    with pytest.raises(UsageError, match=f"a.csv, {message}"):
        read(write("a.csv", content))


def test_a_list_of_words_loses_none_as_a_header(read, write):
    path = write("a.csv", "heron\nfrost\ntide\n")
    with pytest.raises(UsageError, match=r"line 1: 'heron' may be a header.*`header='text'`.*`text_column='heron'`"):
        read(path)
    assert read(path, header=["text"])["texts"] == ["heron", "frost", "tide"]
    assert read(path, text_column="heron")["texts"] == ["frost", "tide"]
    assert read(write("b.csv", "remark\nfrost\nhigh tide\n"))["texts"] == ["frost", "high tide"]


@pytest.mark.parametrize(
    ("cells", "delimiter", "values", "is_noted"),
    [
        (["4,5", "10,25", "3", "", "-0,125"], ";", [4.5, 10.25, 3.0, None, -0.125], False),
        (["1,250", "4,5"], ";", [1.25, 4.5], False),
        (["1,250", "3"], ";", ["1,250", "3"], True),
        (["1.250", "3"], ";", ["1.250", "3"], True),
        (["1.250", "0.5"], ";", [1.25, 0.5], False),
        (["1.250", "3"], ",", [1.25, 3.0], False),
        (["1.250", "4,5"], ";", ["1.250", "4,5"], True),
        (["1.250,5"], ";", ["1.250,5"], True),
        (["4,5", "NA"], ";", [4.5, None], False),
        (["1.250", "3.142"], "\t", [1.25, 3.142], False),
        (["8,20", "3"], "\t", ["8,20", "3"], True),
    ],
)
def test_a_decimal_comma_gives_numbers_or_the_cause(write, cells, delimiter, values, is_noted):
    path = write("a.csv", f"id{delimiter}rating\n" + "".join(f"a{delimiter}{cell}\n" for cell in cells))
    notes = []
    assert pa.concat_tables(read_table(path, notes=notes))["rating"].to_pylist() == values
    assert ["may mark decimals or thousands" in note for note in notes] == [True] * is_noted


@pytest.mark.parametrize(("delimiter", "sign"), [("\t", "4,5"), ("|", "1.234,5"), (",", '"4,5"'), ("\t", "1.200.000")])
def test_a_decimal_comma_in_any_column_keeps_thousands_from_becoming_a_fraction(read, write, delimiter, sign):
    rows = [["text", "words", "share", "rating"], ["a", "1.200", "1.250", "3"], ["b", "950", "0.5", sign]]
    path = write("a.tsv", "".join(delimiter.join(row) + "\n" for row in rows))
    assert read(path, columns=["words", "share"]) == {
        "texts": ["a", "b"],
        "words": ["1.200", "950"],
        "share": [1.25, 0.5],
    }
    notes = []
    list(read_table(path, notes=notes))
    assert "the point in '1.200' may mark decimals or thousands" in notes[0]


def test_a_missing_number_does_not_make_its_column_a_rival_of_the_texts(read, write):
    assert read(write("a.csv", 'tweet,score\n"a b",NA\nNA,2\n')) == {"texts": ["a b", "NA"], "score": [None, 2]}


SIGNS = ["+", "-1 or so", "=1+1", "'+", "''=", "'tis", " @you", "plain"]


def test_what_we_saved_reads_back_as_it_was(read, tmp_path):
    Result(pd.DataFrame({"text": SIGNS, "=sum": range(-4, 4)})).save(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv") == {"texts": SIGNS, "=sum": list(range(-4, 4))}


def test_our_table_of_rows_reads_back_after_an_edit(store, tmp_path):
    rows = store["stories"].rows.head(len(SIGNS)).assign(sign=SIGNS)
    Result(rows).save(tmp_path / "a.csv")
    pd.read_csv(tmp_path / "a.csv").assign(label=1).to_csv(tmp_path / "b.csv", index=False)
    assert next(read_table(tmp_path / "b.csv"))["sign"].to_pylist() == SIGNS


@pytest.mark.parametrize("quoting", range(3))
def test_the_apostrophes_of_other_files_are_data(read, write, quoting):
    content = pd.DataFrame({"text": SIGNS, "sequence": 1}).to_csv(index=False, quoting=quoting, lineterminator="\r\n")
    assert read(write("a.csv", content))["texts"] == SIGNS


def test_a_text_has_the_number_that_pandas_gives_its_row(write):
    path = write("a.csv", "text,n\n,\na,1\n\n,2\n,\nb,3\n,\n")
    expected = pd.read_csv(path).dropna(subset="text")
    for source in (path, pd.read_csv(path)):
        (batch,) = Corpus(source)
        assert batch.input_rows.to_pylist() == list(expected.index) == [1, 4]


def test_naming_the_text_column_vouches_for_an_odd_header(read, write):
    path = write("a.csv", "What was said?,2024\na,1\n")
    assert read(path, text_column="What was said?") == {"texts": ["a"], "2024": [1]}


@pytest.mark.parametrize(
    "content",
    [
        SAVED.removeprefix("text,label\n"),
        'sep=;\r\n"Well, yes; no";1\r\n"a ""b""\r\nc";0',
        'Well, yes; no\t1\n"a ""b""\nc"\t0\t\n',
    ],
)
def test_header_names_the_columns_of_a_file_without_one(read, write, content):
    assert read(write("a.csv", content), header=["text", "label"]) == CLEAN


def test_with_one_name_in_header_a_line_is_not_split(read, write):
    assert read(write("a.csv", "a, b\n7\n"), header=["text"]) == {"texts": ["a, b", "7"]}


@pytest.mark.parametrize(
    ("content", "header", "message"),
    [
        ('"2","A title","A text."\n', None, "line 1: .* does not look like a header. .* with `header`"),
        ("A title,A text\nb,c\n", None, "unclear .* with `header`"),
        ("2;a;b\n", ["label", "text"], r"line 1: the row has 3 cell\(s\), but `header` names 2"),
        ("2,a\n3\n", ["label", "text"], "line 2: the row has 1 cell"),
        ("Label,text\n2,a\n", ["label", "text"], "line 1: the file has this header already"),
        ("2,a\n", ["text", "text"], "have the same name"),
    ],
)
def test_a_missing_or_wrong_header_is_refused(read, write, content, header, message):
    with pytest.raises(UsageError, match=message):
        read(write("a.csv", content), header=header)
