import numpy as np
import pytest

import actstore as ax
from actstore import analyze

HOOK = "blocks.1.hook_resid_post"


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("way", ["neuron", "like", "along"])
def test_rows_are_ranked_as_numpy_ranks_them(store, way, cosine):
    whole = store["stories"].select(hooks=HOOK)
    values, rows = whole.to_numpy("float64"), whole.rows
    direction = {"neuron": np.eye(32)[7], "like": values[300], "along": np.arange(32.0) - 9}[way]
    given = {way: {"neuron": 7, "like": 300, "along": ax.Vector({HOOK: direction}, store.model)}[way], "cosine": cosine}
    kept = np.flatnonzero((rows["position"] > 0) & (rows["genre"] == "sports"))
    scores = (unit(values) @ unit(direction) if cosine else values @ direction)[kept]
    selection = whole.select(where="genre = 'sports'")
    np.testing.assert_allclose(analyze.query(selection, **given).table["score"], scores, atol=1e-12)
    for sign in (1, -1):
        table, best = analyze.query(selection, **given, top=4, lowest=sign < 0).table, np.argsort(-sign * scores)[:4]
        np.testing.assert_allclose(table["score"], scores[best])
        assert table["context"].str.contains("[[", regex=False).all()
        if way != "along":
            np.testing.assert_array_equal(values[table["row"]], values[kept[best]])


@pytest.mark.parametrize(
    "view", [{}, {"center_rows": True}, {"pool": "mean"}, {"pool": "last", "where": "position < 5"}]
)
def test_a_row_is_most_like_itself(store, view):
    selection = store["stories"].select(hooks=HOOK, **view)
    (line,) = analyze.query(selection, like=5, cosine=True, top=1).records()
    assert line["score"] == pytest.approx(1)
    assert line["sequence" if "pool" in view else "row"] == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neuron": 32}, "no neuron 32. Choose one from 0 to 31"),
        ({"like": 10**20}, "has no row"),
        ({"like": 1, "neuron": 1}, "only one way"),
        ({"cosine": True}, "Add `along`, `neuron` or `like`"),
    ],
)
def test_mistakes_are_explained(store, options, message):
    with pytest.raises(ax.ActstoreError, match=message):
        analyze.query(store["stories"], **options)
