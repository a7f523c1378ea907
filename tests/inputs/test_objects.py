import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actstore.errors import UsageError

COLUMNS = {"text": ["a", None, "b"], "label": [1, 2, None], "genre": ["x", "y", "z"]}
EXPECTED = {"texts": ["a", "b"], "label": [1, None], "genre": ["x", "z"]}


@pytest.mark.parametrize(
    "table",
    [
        COLUMNS,
        pa.table(COLUMNS),
        pa.table(COLUMNS).to_pylist(),
        pd.DataFrame(COLUMNS).astype({"label": "Int64", "genre": "category"}),
        pd.DataFrame(COLUMNS).set_index("genre"),
    ],
)
def test_every_kind_of_table_gives_the_same_documents(read, table):
    assert read(table) == EXPECTED


def test_a_parquet_file_reads_like_its_table(read, tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == EXPECTED


def test_a_hugging_face_dataset_is_read_in_its_own_order(read):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict(COLUMNS)
    assert read(dataset) == EXPECTED
    assert read(dataset.select([2, 0]))["texts"] == ["b", "a"]
    assert read(datasets.DatasetDict(train=dataset)) == {**EXPECTED, "key": ["train", "train"]}


@pytest.mark.parametrize("make", [list, tuple, iter, np.array, pd.Series, pa.array])
def test_any_sequence_of_strings_is_texts(read, make):
    assert read(make(["a cat", "", "a dog"])) == {"texts": ["a cat", "a dog"]}


@pytest.mark.parametrize(
    "ids", [[[1, 2], [], [0, 3]], np.array([[1, 2], [0, 3]]), [np.array([1, 2]), (0, np.int32(3))]]
)
def test_token_ids_come_back_as_lists(read, ids):
    assert read(ids) == {"texts": [[1, 2], [0, 3]]}


def test_a_dict_of_lists_without_a_text_column_is_sets_of_texts(read):
    assert read({"en": ["a"], "fr": ["b"]}) == {"texts": ["a", "b"], "key": ["en", "fr"]}
    assert read({"en": ["a"], "fr": ["b"]}, text_column="fr") == {"texts": ["b"], "en": ["a"]}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "no text, or every text is empty"),
        (None, "of type NoneType"),
        ({"a cat"}, "in a fixed order"),
        ([1, 2], "a string or a list of token ids"),
        ([[1, -2]], "a string or a list of token ids"),
        ([[1.5]], "a string or a list of token ids"),
        (["a cat", [1]], "item 1: texts and token ids are mixed"),
        (["a\ud800"], "item 0: .* lone surrogate"),
        ({"text": "a cat"}, "of type str"),
        ({"text": ["a", "b"], "label": [1]}, "text has 2, label has 1"),
    ],
)
def test_what_is_not_documents_is_refused(read, inputs, message):
    with pytest.raises(UsageError, match=message):
        read(inputs)
