"""Token ids come from any format, and padding never reaches the model."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from actstore.errors import UsageError

PADDED = {
    "input_ids": [[9, 9, 9, 4], [9, 5, 6, -1], [9, 9, 9, 9], [1, 2, 3, 4]],
    "attention_mask": [[0, 0, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]],
}
SHOWN = [[9, 4], [9, 5, 6], [1, 2, 3, 4]]
FRAME = pd.DataFrame(PADDED)
FILES = {
    "a.jsonl": FRAME.to_json(orient="records", lines=True),
    "a.json": FRAME.to_json(orient="records"),
    "a.csv": FRAME.to_csv(index=False),
    "numpy.csv": FRAME.map(np.array).to_csv(index=False),
    "a.parquet": FRAME.to_parquet(),
    "flags.parquet": FRAME.assign(attention_mask=[np.array(row, bool) for row in FRAME.attention_mask]).to_parquet(),
    "spelled.parquet": FRAME.map(json.dumps).to_parquet(),
    "bare.jsonl": "\n".join(map(json.dumps, SHOWN)),
    "alone.csv": pd.DataFrame({"input_ids": SHOWN}).to_csv(index=False),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_ids_that_its_mask_shows(read, write, name):
    assert read(write(name, FILES[name]))["texts"] == SHOWN


@pytest.mark.parametrize(
    "table",
    [PADDED, FRAME, FRAME.to_dict("records"), pa.table(PADDED), {k: torch.tensor(v) for k, v in PADDED.items()}],
)
def test_python_gives_the_ids_that_its_mask_shows(read, table):
    assert read(table)["texts"] == SHOWN


def test_a_slice_of_a_table_and_rows_without_a_mask(read):
    table = pa.table({"input_ids": [[7], [1, 2], None, [3, 4]], "attention_mask": [[1], [0, 1], None, [1, 0]]})
    assert read(table[1:])["texts"] == [[2], [3]]
    assert read(pa.table({"input_ids": [[1, 2], [3]], "attention_mask": [[0, 1], None]}))["texts"] == [[2], [3]]


@pytest.mark.parametrize("wrap", [list, pa.Table.from_pylist])
@pytest.mark.parametrize("mask", [[1], [1, 2], [1, None], "yes"])
def test_a_mask_that_does_not_fit_is_refused(read, wrap, mask):
    with pytest.raises(UsageError, match="0: 'attention_mask' is"):
        read(wrap([{"input_ids": [1, 2], "attention_mask": mask}]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "input_ids\n[1 2 ... 8 9]\n", "not a list of whole numbers"),
        ("a.json", json.dumps(PADDED), "has to be given by rows"),
    ],
)
def test_ids_that_could_be_misread_are_refused(read, write, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(write(name, content))
