"""A column's digest is of the lines that Python would write, since stored fingerprints were made of those."""

import numpy as np
import pandas as pd
import pyarrow as pa
from hypothesis import given, settings, strategies as st

from actstore.extract.plan.digests import lines_of
from actstore.inputs import columns, read_table


def check(values, type_):
    column = pa.chunked_array([values[:1], values[1:]], type_)
    assert bytes(lines_of(column)) == "".join(f"{value!r}\n" for value in values).encode()


@settings(max_examples=100)
@given(
    st.lists(st.none() | st.floats(), min_size=1), st.lists(st.none() | st.integers(-(2**63), 2**63 - 1), min_size=1)
)
def test_any_numbers(floats, integers):
    check(floats, pa.float64())
    check(integers, pa.int64())


def test_floats_of_every_size():
    random = np.random.default_rng(0)
    floats = random.normal(size=20_000) * 10.0 ** random.integers(-8, 20, 20_000)
    check([*floats.tolist(), *floats.round().tolist(), *floats.round(2).tolist(), 1e-4, 1e9, -0.0], pa.float64())


def test_a_dataframes_numbers_never_become_objects(monkeypatch):
    monkeypatch.setattr(columns, "spell", None)
    frame = pd.DataFrame({"n": [1, 2], "id": pd.array([2**62 + 1, None]), "x": [0.5, np.nan], "on": [True, False]})
    expected = {"n": [1, 2], "id": [2**62 + 1, None], "x": [0.5, None], "on": [True, False]}
    assert pa.concat_tables(read_table(frame)).to_pydict() == expected
    assert pa.concat_tables(read_table({"n": np.arange(1, 3)})).to_pydict() == {"n": [1, 2]}
