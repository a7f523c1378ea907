import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import silhouette_score

from actstore import ActstoreError, analyze


def test_clusters_stay_apart_and_points_keep_their_texts(holding):
    kinds = np.arange(60) % 3
    rows = 20 * np.eye(8)[kinds] + np.random.default_rng(0).normal(size=(60, 8))
    metadata = pd.DataFrame({"text": [f"text {i}" for i in range(60)], "kind": kinds})
    selection = holding(rows, metadata=metadata, shard_rows=7)
    table = analyze.tsne(selection, color="kind").table
    assert silhouette_score(table[["x", "y"]], kinds) > 0.7
    assert table[["text", "kind"]].to_dict("list") == metadata.to_dict("list")
    assert analyze.tsne(selection, color="kind").table.equals(table)


def test_above_the_limit_it_samples_each_dataset_and_says_so(holding):
    random = np.random.default_rng(0)
    result = analyze.tsne([holding(random.normal(size=(count, 4))) for count in (4, 100)], max_points=20)
    assert sorted(result.table["dataset"].value_counts()) == [4, 16]
    assert result.notes == ["Sampled 20 of 104 rows. For more, raise `max_points`."]


def test_too_few_rows_are_refused(holding):
    with pytest.raises(ActstoreError, match="needs 5 rows or more, and 3 are"):
        analyze.tsne(holding(np.eye(3)))


def test_rows_that_are_all_the_same_lie_on_one_point(holding):
    result = analyze.tsne(holding(np.ones((6, 3))))
    assert not result.table[["x", "y"]].to_numpy().any()
    assert "one point" in result.notes[0]


def test_a_map_of_tokens_shows_each_in_context(store, stories):
    table = analyze.tsne(store["stories[sequence = 0]"].select(layers=1), tokens=True).table
    assert "".join(table["text"].str.extract(r"\[\[(.)\]\]")[0]) == stories["text"][0]
