from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pytest

from actstore.errors import UsageError
from actstore.inputs import Corpus


def typed(values):
    return [(type(value), value) for value in values]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", "", " 3"], [1, -2, None, 3]),
        (["1", "2.50", "1e-05", "1.000000000000000056e-01"], [1.0, 2.5, 1e-5, 0.1]),
        (["true", "FALSE", "True"], [True, False, True]),
        (["9223372036854775807", "1"], [2**63 - 1, 1]),
        (["NA", "9223372036854775807", " NA"], [None, 2**63 - 1, None]),
        (["1.250", "NaN", "nan", "#N/A"], [1.25, None, None, None]),
        (["TRUE", "NA"], [True, None]),
        (["NA", "NA"], ["NA", "NA"]),
        (["NA", "1", "ZA"], ["NA", "1", "ZA"]),
    ],
)
def test_a_csv_column_is_typed_when_that_loses_nothing(read, write, cells, values):
    path = write("a.csv", "text,x\n" + "".join(f"a,{cell}\n" for cell in cells))
    assert typed(read(path)["x"]) == typed(values)


@pytest.mark.parametrize(
    "cell",
    ["007", "n/a", "null", "1e5", "+1", "1_0", "true", "9" * 19, "9007199254740993", "1e+999", "0." + "3" * 30],
)
def test_a_csv_column_keeps_its_spelling_otherwise(read, write, cell):
    assert read(write("a.csv", f"text,x\na,1.50\nb,{cell}\n"))["x"] == ["1.50", cell]


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ([1, 0.5, float("nan"), float("inf")], [1.0, 0.5, None, float("inf")]),
        (["1", ""], ["1", ""]),
        ([1, "a", True], ["1", "a", "true"]),
        ([np.int8(1), np.float32(0.5), Decimal("0.25")], [1.0, 0.5, 0.25]),
        ([np.arange(2), {"on": date(2024, 1, 2)}], ["[0, 1]", '{"on": "2024-01-02"}']),
        ([date(2024, 1, 2)], [date(2024, 1, 2)]),
        ([datetime(2024, 1, 2, 3, 4, 5, 6)], [datetime(2024, 1, 2, 3, 4, 5, 6)]),
        ([datetime(2024, 1, 2, tzinfo=UTC)], [datetime(2024, 1, 2, tzinfo=UTC)]),
    ],
)
def test_typed_values_take_the_type_that_holds_them_all(read, given, values):
    assert typed(read([{"text": "a", "x": value} for value in given])["x"]) == typed(values)


def test_the_last_record_counts_for_the_types_of_the_first_batch():
    records = [{"text": "a", "id": n, "x": n} for n in range(2_500)]
    records.append({"text": "a", "id": "n/a", "x": 0.5, "late": True})
    batches = list(Corpus(records))
    assert [len(batch.texts) for batch in batches] == [1_000, 1_000, 500, 1]
    for batch in batches:
        types = {name: str(array.type) for name, array in batch.columns.items()}
        assert types == {"id": "string", "x": "double", "late": "bool"}


def test_a_column_that_cannot_be_stored_can_be_left_out(read):
    records = [{"text": "a", "image": b"\x89PNG", "n": 1}]
    with pytest.raises(UsageError, match=r"'image' cannot be stored .*`columns`"):
        read(records)
    assert read(records, columns=["n"]) == {"texts": ["a"], "n": [1]}


def test_names_that_differ_only_in_case_are_refused(read):
    with pytest.raises(UsageError, match="item 1: the columns 'label' and 'Label'"):
        read([{"text": "a", "label": 1}, {"text": "b", "Label": 0}])
