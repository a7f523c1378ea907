import numpy as np
import pytest
import torch

import actstore as ax
from actstore import analyze
from actstore.errors import UsageError
from actstore.plots.heads import heatmap
from tests.store.made_up import counting_reads

LAYERS = [f"blocks.{layer}.attn.hook_z" for layer in (0, 1)]
EACH = "blocks.*.attn.hook_z:*"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, tiny, stories):
    folder = tmp_path_factory.mktemp("heads")
    ax.extract_activations(folder, stories, name="stories", model=tiny, hooks="attn.z,resid_post", shard_rows=200)
    return ax.open_store(folder)["stories"]


def by_hand(dataset, hook, **options):
    layer, head = hook.split(":")
    values = dataset.select(hooks=layer, **options).to_numpy("float64")
    return values.reshape(len(values), 4, -1)[:, int(head)]


@pytest.mark.parametrize("pool", [None, "mean"])
def test_a_head_is_its_slice_of_the_layer_in_arrays_and_batches(dataset, pool):
    heads = dataset.select(hooks=EACH, where="position > 0", pool=pool)
    assert heads.hooks == tuple(f"{layer}:{head}" for layer in LAYERS for head in range(4))
    batches = list(heads.batches(50))
    for hook in heads.hooks:
        expected = by_hand(dataset, hook, where="position > 0", pool=pool)
        np.testing.assert_allclose(heads.select(hooks=hook).to_numpy(), expected, rtol=1e-6)
        np.testing.assert_allclose(torch.cat([batch[hook] for batch in batches]), expected, rtol=1e-6)


def test_an_analysis_has_a_row_for_each_head_from_one_read_of_the_layer(dataset):
    with counting_reads() as reads:
        table = analyze.spectrum(dataset.select(hooks=EACH, where="position > 1")).table
    with counting_reads() as reads_of_layers:
        analyze.spectrum(dataset.select(hooks="attn.z", where="position > 1"))
    assert sorted(read for read in reads if ".zarr/" in read[0]) == sorted(
        r for r in reads_of_layers if ".zarr/" in r[0]
    )
    for (hook, layer, head), rows in table.groupby(["hook", "layer", "head"]):
        assert hook == f"{LAYERS[layer]}:{head}"
        expected = np.linalg.svd(by_hand(dataset, hook, where="position > 1"), compute_uv=False)
        np.testing.assert_allclose(rows["singular_value"], expected, rtol=1e-6)


def test_a_vector_of_heads_scores_each_head(dataset):
    heads = dataset.select(hooks="attn.z:2", pool="mean")
    vector = analyze.feature_vector(heads.select(where="sequence < 5"), baseline=heads)
    table = analyze.query(heads, along=vector).table
    for hook in heads.hooks:
        rows = by_hand(dataset, hook, pool="mean")
        expected = rows @ (rows[:5].mean(axis=0) - rows.mean(axis=0))
        np.testing.assert_allclose(table.query("hook == @hook and head == 2")["score"], expected, rtol=1e-4, atol=1e-9)


def test_a_baseline_of_whole_layers_serves_a_vector_of_heads(dataset):
    head = f"{LAYERS[1]}:2"
    vector = analyze.feature_vector(dataset.select(hooks=head, where="sequence < 5"), baseline=dataset)
    some, every = (by_hand(dataset, head, where=f"position > 0 AND sequence < {n}").mean(axis=0) for n in (5, 99))
    np.testing.assert_allclose(vector[head], some - every, atol=1e-6)


def test_the_figure_is_a_map_of_layers_by_heads(dataset):
    table = analyze.cosine(dataset.select(hooks=EACH)).table
    drawn = heatmap("cosine", table).axes[0].images[0].get_array()
    np.testing.assert_array_equal(drawn, table["cosine"].to_numpy().reshape(2, 4))


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ("blocks.1.attn.hook_z:4", "has no head 4. Choose one from 0 to 3"),
        ("blocks.1.hook_resid_post:0", "Single heads of resid_post 1 cannot be picked"),
        ("blocks.7.attn.hook_z:0", "has no hook"),
    ],
)
def test_a_head_that_does_not_exist_is_refused(dataset, hooks, message):
    with pytest.raises(UsageError, match=message):
        dataset.select(hooks=hooks)
