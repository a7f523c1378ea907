import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import example, given, strategies as st

from actstore.models.grams import integer_gram
from actstore.models.layers.attention import PackedAttention, Scoring
from actstore.models.packing import Packing
from tests.pretend_gpu import pretend_gpu

WIDTH = 4
SCORINGS = st.builds(
    Scoring,
    st.just(0.3),
    st.sampled_from([None, 1, 5, 64, 200]),
    st.sampled_from([None, 0.7]),
    st.sampled_from([None, torch.arange(6.0)]),
)


def plain_attention(query, key, value, scoring):
    query, key, value = (x.double().repeat_interleave(6 // x.shape[1], 1).transpose(0, 1) for x in (query, key, value))
    scores, count = query @ key.mT * scoring.scale, query.shape[1]
    if scoring.cap:
        scores = scoring.cap * (scores / scoring.cap).tanh()
    back = torch.arange(count)[:, None] - torch.arange(count)
    weights = scores.exp() * ((back >= 0) & (back < (scoring.window or count)))
    totals = weights.sum(-1, keepdim=True) + (0 if scoring.sinks is None else scoring.sinks.exp()[:, None, None])
    return (weights / totals @ value).transpose(0, 1).flatten(1).float()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@given(texts=st.lists(st.tuples(st.integers(0, 200), st.integers(1, 200)), min_size=1, max_size=6), scoring=SCORINGS)
@example(texts=[(0, 127), (0, 128), (0, 129), (1, 700)], scoring=Scoring(0.3))
@example(texts=[(1, 255)] * 6, scoring=Scoring(0.3))
def test_each_sequence_attends_as_if_it_were_alone(device, texts, scoring):
    sequences = [np.array([0] * shared + [number] * own) for number, (shared, own) in enumerate(texts, 1)]
    packing, random = Packing.of(sequences), torch.manual_seed(0)
    qkv = [torch.randn(len(packing.tokens), heads, WIDTH, generator=random) for heads in (6, 3, 3)]
    with pretend_gpu():
        there = dataclasses.replace(scoring, sinks=None if scoring.sinks is None else scoring.sinks.to(device))
        mixed = PackedAttention(packing, torch.device(device))(*(x.to(device) for x in qkv), there).cpu()
    for path in np.split(packing.nodes, packing.starts[1:]):
        torch.testing.assert_close(mixed[path], plain_attention(*(x[path] for x in qkv), scoring))


@given(sequences=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), min_size=1, max_size=12))
def test_sorted_sequences_have_one_node_for_each_distinct_prefix(sequences):
    sequences.sort()
    packing = Packing.of([np.array(ids) for ids in sequences])
    prefixes = [tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))]
    assert len(set(zip(prefixes, packing.nodes, strict=True))) == len(set(prefixes)) == len(packing.tokens)
    assert packing.tokens[packing.nodes].tolist() == [prefix[-1] for prefix in prefixes]


def test_the_integer_gram_matrix_keeps_the_small_singular_values():
    random = np.random.default_rng(0)
    mixing = np.linalg.qr(random.normal(size=(20, 20)))[0] * np.logspace(3, -2, 20)
    rows = torch.from_numpy(random.normal(size=(70_000, 20)) @ mixing.T)
    rows[:, 3] = 0
    ours, true = integer_gram(rows), rows.T @ rows
    assert (ours - true).abs().max() < 1e-13 * true.abs().max()
    values = torch.linalg.eigvalsh(ours).flip(0)[:19].sqrt()
    torch.testing.assert_close(values, torch.linalg.svdvals(rows)[:19], rtol=1e-4, atol=0)
    rows[0, 0] = torch.inf
    assert not integer_gram(rows).isfinite().all()
