import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.covariance import OAS
from transformers import AutoModelForCausalLM

import actstore as ax
from actstore import analyze
from actstore.analyze.feature_vectors import with_means
from actstore.errors import UsageError
from actstore.readouts import autoencoders
from tests.store.made_up import counting_reads, put, random_rows
from tests.typed import run

HOOK = "blocks.0.hook_resid_post"
LAST = "blocks.1.hook_resid_post"
KINDS = ["standard", "jumprelu", "topk", "gated"]


@pytest.fixture(scope="module")
def acts(tmp_path_factory, tiny, other_tiny, stories):
    folder = tmp_path_factory.mktemp("through")
    for name, model, rows in (("acts", tiny, 128), ("other", other_tiny, 96)):
        ax.extract_activations(folder / name, stories, name="stories", model=model, shard_rows=rows, dtype="float32")
    return folder


@pytest.fixture(scope="module")
def dataset(acts):
    return ax.open_store(acts / "acts")["stories"]


def make_sae(folder, kind="standard", width=32, features=40, centred=False, hook="blocks.1.hook_resid_pre", **settings):
    from sae_lens.registry import get_sae_class
    from sae_lens.saes.sae import SAEMetadata

    torch.manual_seed(0)
    metadata = SAEMetadata(
        hook_name=hook, model_from_pretrained_kwargs={"center_writing_weights": True} if centred else {}
    )
    settings |= {"k": 5} if kind == "topk" else {}
    sae_class, config_class = get_sae_class(kind)
    sae = sae_class(config_class(width, features, metadata=metadata, **settings)).requires_grad_(False)
    for name, weight in sae.named_parameters():
        weight.normal_(0, 0.3 if name.startswith("W") else 0.05)
    sae.save_model(folder)
    return sae


def tokens(dataset, hook=HOOK):
    return dataset.select(hooks=hook, where="position > 0").to_torch()


@pytest.mark.filterwarnings("ignore:\\s*This SAE has non-empty")
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_sae_gives_saelens_features_at_its_own_hook_and_centring(dataset, tmp_path, kind, centred):
    sae = make_sae(tmp_path, kind, centred=centred)
    rows = tokens(dataset)
    rows = rows - rows.mean(dim=1, keepdim=True) if centred else rows
    expected = sae.encode(rows).numpy()
    selection = dataset.select(through=tmp_path, where="position > 0")
    np.testing.assert_allclose(selection.to_numpy(), expected, atol=1e-5)
    np.testing.assert_allclose(torch.cat(list(pickle.loads(pickle.dumps(selection)).batches(99))), expected, atol=1e-5)
    np.testing.assert_allclose(dataset.select(through=sae, where="position > 0").to_numpy(), expected, atol=1e-5)

    table = analyze.features(selection, top=4).table
    np.testing.assert_allclose(table["frequency"], (expected > 0).mean(axis=0), atol=1 / len(rows))
    np.testing.assert_allclose(table[["mean", "largest"]].T, [expected.mean(axis=0), expected.max(axis=0)], atol=1e-5)
    errors = (sae.decode(sae.encode(rows)) - rows).square().sum() / (rows - rows.mean(dim=0)).square().sum()
    assert table["explained_variance"][0] == pytest.approx(1 - errors.item(), rel=1e-4)
    assert table["l0"][0] == pytest.approx((expected > 0).sum(axis=1).mean(), rel=1e-3)

    feature = int(table["frequency"].idxmax())
    top = analyze.query(selection, neuron=feature, top=4).table
    np.testing.assert_allclose(top["score"], -np.sort(-expected[:, feature])[:4], atol=1e-5)
    np.testing.assert_allclose([one["value"] for one in table["examples"][feature]], top["score"], atol=1e-5)
    assert table["examples"][feature][0]["context"] == top["context"][0]


@pytest.mark.parametrize("top", [1, 7])
def test_the_examples_of_neurons_are_the_largest_values_over_all_parts(tmp_path, top):
    rows = random_rows(3000, 900) * (random_rows(3000, 900, seed=1) > 1)
    rows[:, 0] = 0
    rows[:, 1] = -np.abs(random_rows(3000, 1)[:, 0])
    other = put(tmp_path, rows[:50], "other")
    table = analyze.features(put(tmp_path, rows, shard_rows=700), against=other, top=top).table
    assert table["examples"][0] == []
    expected = np.argsort(-rows[:, 1:], axis=0, kind="stable")[:top].T
    assert [[one["sequence"] for one in some] for some in table["examples"][1:]] == expected.tolist()
    np.testing.assert_array_equal(table["against_frequency"], (rows[:50] > 0).mean(axis=0))


def test_features_are_pooled_after_they_are_read_and_serve_vectors(dataset, tmp_path):
    sae = make_sae(tmp_path)
    sequences = dataset.select(where="position > 0").rows["sequence"]
    expected = pd.DataFrame(sae.encode(tokens(dataset)).numpy()).groupby(sequences).max().to_numpy()
    pooled = dataset.select(through=tmp_path, pool="max")
    np.testing.assert_allclose(pooled.to_numpy(), expected, atol=1e-5)
    (direction,) = analyze.feature_vector(pooled.select(where="sequence < 4"), baseline=pooled).values()
    np.testing.assert_allclose(direction, expected[:4].mean(axis=0) - expected.mean(axis=0), atol=1e-5)


def test_statistics_are_cached_by_the_saes_content_and_never_for_a_function(dataset, tmp_path):
    def reads_values(through):
        with counting_reads() as reads:
            analyze.cosine(dataset.select(hooks=HOOK, through=through, where="position > 2"))
        return any(".zarr/" in key for key, _ in reads)

    make_sae(tmp_path / "one")
    make_sae(tmp_path / "copy")
    assert [reads_values(tmp_path / name) for name in ("one", "one", "copy")] == [True, False, False]
    make_sae(tmp_path / "one", "gated")
    assert [reads_values(through) for through in (tmp_path / "one", torch.relu, torch.relu)] == [True] * 3


@pytest.mark.parametrize(
    ("sae", "options", "message"),
    [
        ({}, {"hooks": LAST}, "reads resid_pre 1, and not resid_post 1"),
        ({"hook": "blocks.0.hook_mlp_out"}, {}, "reads mlp_out 0, and not"),
        ({"width": 24}, {}, "takes rows of width 24, and .* is 32 wide"),
    ],
)
def test_another_hook_or_width_is_refused(dataset, tmp_path, sae, options, message):
    make_sae(tmp_path, **sae)
    with pytest.raises(UsageError, match=message):
        dataset.select(through=tmp_path, **options)


def test_without_saelens_the_error_gives_the_install_command(dataset, tmp_path, monkeypatch):
    (tmp_path / "cfg.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "sae_lens", None)
    autoencoders._loaded.cache_clear()
    with pytest.raises(UsageError, match=r"pip install 'actstore\[sae\]'"):
        dataset.select(through=tmp_path)


def test_a_square_matrix_of_a_very_wide_readout_is_refused_before_any_value_is_read(dataset):
    wide = dataset.select(hooks=HOOK, through=lambda rows: rows.repeat(1, 16_000))
    for analysis in (analyze.spectrum, analyze.similarity):
        with counting_reads() as reads, pytest.raises(UsageError, match=r"512,000 × 512,000 .* `analyze features`"):
            analysis(wide)
        assert not any(".zarr/" in key for key, _ in reads)


def test_the_logit_lens_at_the_last_block_is_the_models_prediction(dataset, tiny):
    rows = dataset.select(where="sequence = 3", hooks=LAST, through="logits")
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([list(rows.rows["token_id"])])).logits[0]
    np.testing.assert_allclose(rows.to_numpy(), expected, atol=1e-4)
    table = analyze.query(rows, strongest=2).table
    assert table["feature"].tolist() == expected.topk(2).indices.flatten().tolist()
    assert list(table["position"]) == list(np.repeat(np.arange(len(expected)), 2))
    ranked = analyze.query(rows, neuron=5, top=3, strongest=2).table
    assert ranked["feature"].tolist() == expected[ranked["position"][::2].tolist()].topk(2).indices.flatten().tolist()


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neox", "opt", "bloom", "cohere", "mamba"])
def test_the_head_of_other_families_is_their_own(tmp_path, family):
    from transformers import AutoConfig

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50, "pad_token_id": 0}
    more = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **sizes, **more, final_logit_softcapping=0.1, word_embed_proj_dim=16)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(0, 0.3)
    model.save_pretrained(tmp_path / "model")
    ids = [[3, 9, 4, 22]]
    ax.extract_activations(tmp_path / "acts", ids, name="a", model=tmp_path / "model", no_bos=True, dtype="float32")
    logits = ax.open_store(tmp_path / "acts")["a"].select(hooks=LAST, through="logits").to_numpy()
    np.testing.assert_allclose(logits, model(torch.tensor(ids)).logits[0], atol=1e-4)


@pytest.mark.parametrize("kind", ["jacobian", "tuned"])
def test_a_lens_file_maps_rows_before_the_logit_lens(dataset, tiny, tmp_path, kind):
    matrix, bias = torch.randn(32, 32), torch.randn(32)
    rows = tokens(dataset)
    if kind == "jacobian":
        content, mapped = {"J": {0: matrix}, "source_layers": [0], "d_model": 32}, rows @ matrix.T
    else:
        content, mapped = {"1.weight": matrix, "1.bias": bias}, rows + rows @ matrix.T + bias
    torch.save(content, tmp_path / "lens.pt")
    model = AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)
    logits = dataset.select(through=tmp_path / "lens.pt", where="position > 0").to_numpy()
    np.testing.assert_allclose(logits, model.lm_head(model.transformer.ln_f(mapped)), atol=1e-4)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_lens_file_never_runs_code(dataset, tmp_path):
    torch.save({"J": Trap(str(tmp_path / "ran"))}, tmp_path / "lens.pt")
    with pytest.raises(UsageError, match="is not a lens"):
        dataset.select(through=tmp_path / "lens.pt")
    assert not (tmp_path / "ran").exists()


def test_a_vector_promotes_the_tokens_of_its_logit_lens_without_the_bias(dataset, tiny):
    vector = analyze.feature_vector(dataset.select(where="sequence = 0", hooks=HOOK), baseline=dataset)
    model = AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)
    norm = model.transformer.ln_f
    expected = model.lm_head(norm(torch.tensor(vector[HOOK]).float()) - norm.bias).topk(5).indices
    assert analyze.nearest_tokens(vector, through="logits", top=5).table["token_id"].tolist() == expected.tolist()


def test_a_function_or_a_vector_is_a_readout(dataset):
    rows = dataset.select(hooks=HOOK, where="position > 0")
    vector = analyze.feature_vector(rows)
    np.testing.assert_allclose(rows.select(through=lambda x: x[:, :3] ** 2).to_numpy(), tokens(dataset)[:, :3] ** 2)
    np.testing.assert_allclose(rows.select(through=vector).to_numpy()[:, 0], rows.to_numpy() @ vector[HOOK], atol=1e-6)
    with pytest.raises(UsageError, match=r"gave the shape \(3,\) for 3 rows"):
        rows.select(through=lambda x: x.sum(dim=1))


def test_minus_subtracts_the_same_token_under_another_model(acts, dataset):
    other = ax.open_store(acts / "other")["stories"]
    difference = (tokens(dataset, LAST) - tokens(other, LAST)).numpy()
    selection = dataset.select(hooks=LAST, minus=other, where="position > 0")
    np.testing.assert_allclose(selection.to_numpy(), difference, atol=1e-6)
    np.testing.assert_allclose(torch.cat(list(selection.batches(77))), difference, atol=1e-6)
    np.testing.assert_allclose(analyze.feature_vector(selection)[LAST], difference.mean(axis=0, dtype=float), atol=1e-6)
    added = dataset.select(hooks=LAST, where="position > 0", minus=dataset.select(hooks=HOOK)).to_numpy()
    np.testing.assert_allclose(added, tokens(dataset, LAST) - tokens(dataset), atol=1e-6)

    words = f"query {acts}/acts stories --layers 1 --through logits --minus {acts}/other stories --neuron 9 --top 1"
    logits = [one.select(hooks=LAST, where="position > 0", through="logits").to_numpy() for one in (dataset, other)]
    assert run(words)[0]["score"] == pytest.approx((logits[0] - logits[1])[:, 9].max(), 1e-5)

    (line,) = analyze.similarity(dataset.select(hooks=LAST), other=other.select(hooks=LAST)).records()
    x, y = tokens(dataset, LAST).double(), tokens(other, LAST).double()
    assert line["cosine"] == pytest.approx(np.median(torch.cosine_similarity(x, y)))
    assert line["distance"] == pytest.approx(np.median((x - y).norm(dim=1) / x.norm(dim=1)))


def test_a_token_that_is_massive_on_either_side_of_a_subtraction_goes(tmp_path):
    rows = random_rows(60) + 3
    spiked = rows[::-1].copy()
    spiked[25] *= 100
    ours = put(tmp_path, rows, lengths=[20] * 3, shard_rows=32)
    selection = ours.select(minus=put(tmp_path, spiked, "spiked", lengths=[20] * 3, shard_rows=7))
    kept = [row for row in range(21, 40) if row != 25]
    assert analyze.cosine(selection).table["rows"][0] == 56
    np.testing.assert_allclose(selection.select(pool="mean").to_numpy()[1], (rows - spiked)[kept].mean(axis=0), 1e-5)


def test_minus_refuses_rows_whose_contexts_differ(tmp_path, tiny):
    ax.extract_activations(tmp_path, ["a cat sat"], name="a", model=tiny, layers=0)
    ax.extract_activations(tmp_path, ["a cat sat"], name="b", layers=0, bos="#")
    store = ax.open_store(tmp_path)
    with pytest.raises(UsageError, match=r"at position 0, where the other has '#'. Extract both with the same `bos`"):
        store["a"].select(minus=store["b"])
    with pytest.raises(UsageError, match="`where='position > 3'` would have no effect"):
        store["a"].select(minus=store["a[position > 3]"])


@pytest.mark.parametrize("pool", [None, "mean", "max"])
def test_unlike_is_the_mahalanobis_distance_from_a_shrunk_covariance(dataset, pool):
    reference, scored = (dataset.select(hooks=LAST, where=f"position > 0 AND sequence % 2 = {n}") for n in (0, 1))
    alike = {"pool": "mean"} if pool == "mean" else {}
    fitted = OAS().fit(reference.select(**alike).to_numpy("float64"))
    expected = pd.Series(np.sqrt(fitted.mahalanobis(scored.select(**alike).to_numpy("float64"))))
    if pool == "max":
        expected = expected.groupby(scored.rows["sequence"]).max()
    np.testing.assert_allclose(analyze.query(scored.select(pool=pool), unlike=reference).table["score"], expected, 1e-5)


def test_a_features_decoder_row_becomes_a_vector(acts, tmp_path):
    sae = make_sae(tmp_path)
    run(f"vector import {acts}/acts feature {tmp_path} --neuron 7")
    np.testing.assert_array_equal(ax.open_store(acts / "acts").vectors["feature"][HOOK], sae.W_dec[7])


@pytest.fixture(scope="module")
def with_heads(tmp_path_factory, tiny, other_tiny, stories):
    folder = tmp_path_factory.mktemp("heads")
    for name, model in (("a", tiny), ("b", other_tiny)):
        ax.extract_activations(folder / name, stories[:4], name="s", model=model, hooks="resid_post,attn.z", layers=1)
    return [ax.open_store(folder / name)["s"] for name in "ab"]


def test_the_lens_reads_only_hooks_in_the_streams_basis(with_heads):
    ours, _ = with_heads
    assert ours.select(through="logits").hooks == (LAST,)
    with pytest.raises(UsageError, match=r"and not attn\.z 1"):
        ours.select(hooks="resid_post,attn.z", through="logits")


def test_a_head_can_be_picked_after_a_subtraction_but_not_after_a_readout(with_heads):
    ours, theirs = (one.select(hooks="attn.z") for one in with_heads)
    head = ours.select(minus=theirs).select(hooks="attn.z:1")
    np.testing.assert_allclose(head.to_numpy(), (ours.to_numpy() - theirs.to_numpy())[:, 8:16], atol=1e-6)
    with pytest.raises(UsageError, match="has no heads"):
        ours.select(through=torch.relu).select(hooks="attn.z:1")


def test_both_sides_of_a_subtraction_are_centred(dataset):
    rows = dataset.select(hooks=LAST)
    assert not rows.select(minus=rows, center_rows=True).to_numpy().any()
    assert not rows.select(minus=rows).select(center_rows=True).to_numpy().any()


def test_a_vector_of_differences_levels_to_the_models_own_mean(with_heads):
    ours, theirs = (one.select(hooks=LAST) for one in with_heads)
    vector = with_means(analyze.feature_vector(ours.select(minus=theirs)), [LAST])
    np.testing.assert_allclose(vector.means[LAST], tokens(ours, LAST).double().mean(dim=0))


def test_a_probe_of_differences_levels_to_the_models_own_mean(acts):
    store = ax.open_store(acts / "acts")
    ours, theirs = (ax.open_store(acts / name)["stories"].select(hooks=LAST) for name in ("acts", "other"))
    ax.probe(ours.select(minus=theirs), label="genre", save="of-differences")
    vector = store.vectors["of-differences"]
    own = ours.select(pool="mean").to_numpy().mean(axis=0)
    np.testing.assert_allclose(with_means(vector, [LAST]).means[LAST], own, atol=1e-5)
    assert not any(term["lengths"] for term in vector.terms)


def test_another_dataset_is_read_like_the_first_or_refused(dataset):
    rows = dataset.select(hooks=LAST)
    changed = rows.select(through=lambda x: 10 * x + 3, pool="max")
    table = analyze.features(changed, against=rows).table
    assert list(table["frequency"]) == list(table["against_frequency"])
    scores = [analyze.query(one, unlike=rows).table["score"] for one in (changed, rows.select(pool="max"))]
    np.testing.assert_allclose(*scores, rtol=1e-4)
    with pytest.raises(UsageError, match=r"are all tokens.* are means of tokens"):
        analyze.features(rows, against=rows.select(pool="mean"))


def test_minus_refuses_imported_rows_of_other_sequences(tmp_path):
    ours = put(tmp_path, random_rows(8), lengths=[3, 5])
    with pytest.raises(UsageError, match="differ in length"):
        ours.select(minus=put(tmp_path, random_rows(8), "other", lengths=[2, 2, 4]))


@pytest.mark.parametrize("kind", KINDS)
def test_the_fit_of_a_sparse_sae_is_that_of_its_dense_decoder(dataset, tmp_path, kind):
    sae = make_sae(tmp_path, kind, features=600)
    rows = tokens(dataset)
    if kind != "topk":
        (sae.b_gate if kind == "gated" else sae.b_enc).sub_((rows @ sae.W_enc).quantile(0.995))
    features = sae.encode(rows)
    assert 0 < features.count_nonzero() < 0.02 * features.numel()
    errors = (sae.decode(features) - rows).square().sum() / (rows - rows.mean(dim=0)).square().sum()
    fit = analyze.features(dataset.select(through=sae), top=0).table["explained_variance"][0]
    assert fit == pytest.approx(1 - errors.item(), rel=1e-4)


@pytest.mark.ray
def test_workers_read_through_a_lens_and_subtract_as_threads_do(acts, dataset):
    other = ax.open_store(acts / "other")["stories"].select(hooks=LAST, through="logits")
    selection = dataset.select(hooks=LAST, where="position > 4", through="logits", minus=other)
    table = analyze.features(selection, workers=1).table
    np.testing.assert_allclose(table["largest"], selection.to_numpy().max(axis=0), atol=1e-4)
