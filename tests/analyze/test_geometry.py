import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.fft import dct

import actstore as ax
from actstore import analyze
from actstore.analyze.head_scores import head_scores
from tests import oracles

TERMS = ["position_position", "position_context", "context_position", "context_context"]


def windows(holding, values, **options):
    return holding(np.concatenate(values), lengths=np.array([len(window) for window in values]), **options)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def test_the_decomposition_of_two_sequences(holding):
    (parts,) = analyze.decompose(windows(holding, [[[1], [3]], [[5], [11]]])).values()
    assert (parts.mean.tolist(), parts.position.tolist(), parts.context.tolist()) == ([5], [[-2], [2]], [[-3], [3]])
    assert parts.residual().tolist() == [[[1], [-1]], [[-1], [1]]]


@given(st.integers(2, 6), st.integers(1, 7), st.integers(2, 12))
def test_the_four_parts_sum_to_the_rows(holding, count, length, shard_rows):
    values = np.random.default_rng(count).normal(size=(count, length, 3)).astype("f4").astype("f8")
    (parts,) = analyze.decompose(windows(holding, values, shard_rows=shard_rows)).values()
    np.testing.assert_allclose(parts.position, values.mean(axis=0) - values.mean(axis=(0, 1)), atol=1e-12)
    np.testing.assert_allclose(parts.context, values.mean(axis=1) - values.mean(axis=(0, 1)), atol=1e-12)
    np.testing.assert_allclose(
        parts.mean + parts.position + parts.context[:, None] + parts.residual(), values, atol=1e-12
    )


def test_the_measures_of_a_planted_spiral(holding):
    random, turn = np.random.default_rng(0), np.linspace(0, 6, 50)
    spiral = np.stack([np.cos(turn), np.sin(turn), turn / 3], axis=1) @ random.normal(size=(3, 60))
    values = (
        (1 + spiral + random.normal(size=(9, 1, 60)) + 0.1 * random.normal(size=(9, 50, 60))).astype("f4").astype("f8")
    )
    position, context = (values.mean(axis=axis) - values.mean(axis=(0, 1)) for axis in (0, 1))
    energy = dct(dct(unit(position) @ unit(position).T, norm="ortho").T, norm="ortho") ** 2
    expected = {
        "rank": 3,
        "stable_rank": np.linalg.norm(position) ** 2 / np.linalg.norm(position, 2) ** 2,
        "relative_norm": np.linalg.norm(np.tile(position, (9, 1)), 2) / np.linalg.norm(values.reshape(-1, 60), 2),
        "low_frequency": energy[:10, :10].sum() / energy.sum(),
        "incoherence": np.abs(unit(position) @ unit(context).T).mean(),
    }
    (line,) = analyze.geometry(windows(holding, values, shard_rows=64)).records()
    assert {name: line[name] for name in expected} == pytest.approx(expected)


def test_context_cosines_take_the_mean_from_the_reference_at_the_same_positions(holding):
    random, groups = np.random.default_rng(0), np.array([0, 1, 0, 1, 1])
    values, reference = (random.normal(size=shape).astype("f4") for shape in ((5, 3, 6), (4, 8, 6)))
    context = unit(values.mean(axis=1) - reference[:, :3].mean(axis=(0, 1)))
    cosines, same = np.abs(context @ context.T), groups[:, None] == groups
    selection = windows(holding, values, metadata=pd.DataFrame({"topic": groups}))
    (line,) = analyze.contexts(selection, by="topic", reference=windows(holding, reference)).records()
    assert (line["within"], line["between"]) == pytest.approx((cosines[same].mean(), cosines[~same].mean()), rel=1e-5)


@pytest.mark.parametrize(
    ("dataset", "pool", "message"),
    [
        ("stories", None, "unequal lengths .* `window"),
        ("stories", "mean", "pooled"),
        ("stories[sequence = 0]", None, "one window"),
    ],
)
def test_what_has_no_geometry_is_refused(store, dataset, pool, message):
    with pytest.raises(ax.ActstoreError, match=message):
        analyze.geometry(store[dataset].select(pool=pool))


def test_each_score_finds_its_own_kind_of_head():
    for column, back in enumerate((4, 1, 5)):  # in runs of 5: after the earlier copy, the previous token, the copy
        assert head_scores(np.eye(11, k=-back), 5).tolist() == np.eye(3)[column].tolist()


def test_attention_weights_are_the_models(tiny):
    with torch.no_grad():
        patterns = oracles.load(tiny)[0](
            torch.tensor([oracles.tokens(tiny, "an elf")]), output_attentions=True
        ).attentions
    table = analyze.attention("an elf", heads="1.2,0.3", model=tiny).table
    assert len(table) == 2 * 7 * 8 / 2
    expected = [patterns[row.layer][0, row.head, row.query, row.key] for row in table.itertuples()]
    np.testing.assert_allclose(table["weight"], expected, atol=1e-5)


def test_the_four_qk_terms_sum_to_the_models_scores(store, stories, tiny):
    ax.extract_activations(store.location, stories, name="windows", window=10, no_bos=True, dtype="float32")
    block = oracles.load(tiny)[0].transformer.h[1]
    rows = torch.tensor(oracles.rows(tiny, ["an elf"], "blocks.1.hook_resid_pre", bos=False)[0]).float()
    with torch.no_grad():
        query, key, _ = block.attn.c_attn(block.ln_1(rows)).view(6, 3, 4, 8)[:, :, 2].unbind(1)
    table = analyze.attention("an elf", heads="1.2", decompose=store["windows"]).table
    np.testing.assert_allclose(
        table[TERMS].sum(axis=1), (query @ key.T / 8**0.5).numpy()[np.tril_indices(6)], atol=1e-4
    )
    assert (table[TERMS].abs().max() > 0.01).all()


def test_a_text_that_is_the_whole_corpus_has_no_context_terms(store):
    ax.extract_activations(store.location, ["an elf"] * 2, name="same", dtype="float32")
    table = analyze.attention("an elf", heads="1.0", decompose=store["same"]).table
    np.testing.assert_allclose(table["position_position"], table["score"], atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "message"), [("2.0", "no head 2.0"), ("0.4", "a head from 0 to 3"), ("five", "not a head")]
)
def test_a_head_that_does_not_exist_is_refused(tiny, heads, message):
    with pytest.raises(ax.ActstoreError, match=message):
        analyze.attention("an elf", heads=heads, model=tiny)
