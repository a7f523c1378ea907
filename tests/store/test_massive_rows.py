import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import actstore as ax
from actstore import analyze
from tests.store.made_up import HOOK, counting_reads, put, random_rows

LATER = "blocks.1.hook_resid_post"
LENGTHS = [20] * 30
POSITIONS = np.tile(np.arange(20), 30)
SEQUENCES = np.repeat(np.arange(30), 20)
MASSIVE = {HOOK: [3, 45, 46, 599], LATER: [45, 222]}


def values_at(hook):
    rows = random_rows(600, 8, seed=len(MASSIVE[hook])) + 2
    rows[MASSIVE[hook]] *= 40
    rows[POSITIONS == 0] *= 60
    return rows


def is_ordinary(hook, selected=POSITIONS > 0):
    lengths = np.linalg.norm(values_at(hook), axis=1)
    return selected & (lengths <= 5 * np.median(lengths[selected]))


@pytest.fixture(params=[37, 1000])
def dataset(request, tmp_path):
    for hook in MASSIVE:
        metadata = pd.DataFrame({"half": np.arange(30) // 15})
        dataset = put(
            tmp_path, values_at(hook), hook=hook, lengths=LENGTHS, shard_rows=request.param, metadata=metadata
        )
    return dataset


def test_a_maps_axes_come_from_the_rows_that_its_points_are_drawn_from(dataset):
    means = analyze.pca(dataset, tokens=True, max_points=50).details["mean"]
    for hook, mean in means.items():
        np.testing.assert_allclose(mean, values_at(hook)[is_ordinary(HOOK) & is_ordinary(LATER)].mean(axis=0), 1e-5)


def test_each_hook_loses_its_own_massive_rows_whatever_else_is_selected(dataset):
    for _ in ("scanned", "cached"):
        result = analyze.spectrum(dataset)
        for hook, table in result.table.groupby("hook"):
            rows = values_at(hook)[is_ordinary(hook)].astype(float)
            assert set(table["rows"]) == {570 - len(MASSIVE[hook])}
            np.testing.assert_allclose(table["singular_value"], np.linalg.svd(rows, compute_uv=False))
        assert "Left out up to 4 massive rows of made at resid_post 0-1" in " ".join(result.notes)


@pytest.mark.parametrize(("option", "rows"), [("keep_massive", 570), ("keep_first", 600)])
def test_they_can_be_kept(dataset, option, rows):
    result = analyze.cosine(dataset.select(**{option: True}))
    assert list(result.table["rows"]) == [rows, rows]
    assert not any("massive" in note for note in result.notes)


def test_plain_reads_drop_nothing_and_norms_count_them(dataset):
    np.testing.assert_array_equal(dataset.select(layers=0).to_numpy(), values_at(HOOK))
    assert analyze.norms(dataset).table[["rows", "massive"]].to_numpy().tolist() == [[570, 4], [570, 2]]


def test_the_median_is_that_of_the_selected_rows(dataset):
    only_long = dataset.select(layers=0, where="sequence = 2 AND position IN (5, 6)")
    assert analyze.cosine(only_long).table["rows"][0] == 2
    half = analyze.feature_vector(dataset.select(where="half = 1"))
    for hook in MASSIVE:
        expected = values_at(hook)[is_ordinary(hook, (POSITIONS > 0) & (SEQUENCES >= 15))].mean(axis=0, dtype=float)
        np.testing.assert_allclose(half[hook], expected, rtol=1e-6)


def test_a_filter_for_short_rows_finds_rows_that_are_not_long_in_their_part(tmp_path):
    rows = np.ones((400, 2), "float32")
    rows[1::20] = rows[2::20] = 0.01
    dataset = put(tmp_path, rows, lengths=[20] * 20, shard_rows=64)
    assert analyze.cosine(dataset.select(where="position < 4")).table["rows"][0] == 40


def test_each_dataset_of_a_union_has_its_own_median(tmp_path):
    put(tmp_path, random_rows(90) + 3, "small", lengths=[10] * 9)
    put(tmp_path, 50 * (random_rows(30) + 3), "large", lengths=[10] * 3)
    assert len(ax.open_store(tmp_path)["small+large"].batches(1)) == 108


def test_batches_of_several_hooks_lose_a_token_that_is_massive_at_any(dataset):
    kept = is_ordinary(HOOK) & is_ordinary(LATER)
    batches = list(dataset.batches(100))
    for hook in MASSIVE:
        np.testing.assert_array_equal(torch.cat([batch[hook] for batch in batches]), values_at(hook)[kept])


def test_a_sample_is_drawn_from_the_other_rows_without_reading_values(dataset):
    with counting_reads() as reads:
        drawn = dataset.select(layers=0, sample=566).as_analysed().rows
    assert list(drawn["sequence"] * 20 + drawn["position"]) == list(np.flatnonzero(is_ordinary(HOOK)))
    assert not [key for key, _ in reads if ".zarr/" in key]


@pytest.mark.parametrize("pool", ["mean", "max", "last"])
def test_pooling_leaves_them_out_at_each_hook_but_takes_the_last_token_as_it_is(dataset, pool):
    for hook in MASSIVE:
        kept = POSITIONS == 19 if pool == "last" else is_ordinary(hook)
        expected = pd.DataFrame(values_at(hook)[kept]).groupby(SEQUENCES[kept]).agg(pool)
        batch = next(iter(dataset.select(pool=pool).batches(30)))
        np.testing.assert_allclose(batch[hook], expected, rtol=1e-5)


def test_a_text_whose_tokens_are_all_massive_keeps_its_row(dataset):
    pooled = dataset.select(layers=0, where="position IN (5, 6)", pool="mean").to_numpy()
    np.testing.assert_allclose(pooled[2], values_at(HOOK)[45:47].mean(axis=0), rtol=1e-6)


def test_the_top_rows_of_each_hook_are_its_own(dataset):
    table = analyze.query(dataset, neuron=0, top=600).table
    assert table.groupby("hook").size().to_dict() == {HOOK: 566, LATER: 568}
    for hook, rows in table.groupby("hook"):
        np.testing.assert_allclose(rows["score"], values_at(hook)[rows["row"], 0])


def test_a_dataset_without_lengths_gains_them_once(dataset, tmp_path):
    (index,) = tmp_path.glob("data/made/*/index")
    shutil.rmtree(index)
    for reads_values in (True, False):
        with counting_reads() as reads:
            assert len(ax.open_store(tmp_path)["made"].as_analysed()) == 565
        assert any(".zarr/" in key for key, _ in reads) == reads_values


def test_other_sites_and_stored_last_tokens_have_no_massive_rows(tmp_path):
    neurons = put(tmp_path, values_at(HOOK), "neurons", hook="blocks.0.mlp.hook_post", lengths=LENGTHS)
    assert analyze.cosine(neurons).table["rows"][0] == 570
    assert analyze.cosine(put(tmp_path, values_at(HOOK), "pooled")).table["rows"][0] == 600


def test_similarity_pairs_the_rows_that_are_ordinary_on_both_sides(dataset):
    kept = is_ordinary(HOOK) & is_ordinary(LATER)
    x, y = (values_at(hook)[kept] - values_at(hook)[kept].mean(axis=0, dtype=float) for hook in MASSIVE)
    (line,) = analyze.similarity(dataset.select(layers=0), other=dataset.select(layers=1)).records()
    assert line["rows"] == 565
    assert line["cka"] == pytest.approx(
        np.linalg.norm(y.T @ x) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)
    )


@pytest.mark.model
def test_pythias_massive_full_stops_do_not_decide_its_spectrum(tmp_path):
    texts = [f"The number {n} came up. " + "and then the rain went on " * 4 for n in range(10)]
    ax.extract_activations(tmp_path, texts, name="a", model="EleutherAI/pythia-70m", hooks="resid_post", layers=2)
    dataset = ax.open_store(tmp_path)["a"]
    by_hand = analyze.spectrum(dataset.select(where="token != '.'", keep_massive=True)).table
    np.testing.assert_allclose(analyze.spectrum(dataset).table["singular_value"], by_hand["singular_value"], atol=1e-3)
