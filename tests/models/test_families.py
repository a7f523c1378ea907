import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel

import actstore as ax
from actstore.models import loading
from actstore.models.anatomy import taps_of
from actstore.models.engines import choose_hooks, make_engine, packed
from actstore.models.engines.lens import LensEngine, probe_hooks
from actstore.models.engines.packed import PackedEngine
from actstore.models.engines.plain import PlainEngine
from actstore.models.layers.mlp import Mlp
from actstore.models.layers.self_attention import SelfAttention
from actstore.models.model import find_model
from tests.models.checkpoints import ENCODERS, PACKED, PADDED, alone, run, save, sequences_of
from tests.oracles import row_error

CPU = torch.device("cpu")
SEQUENCES = sequences_of(75, 70, 1, 20, 21, 9, 9)  # on both sides of LongRoPE's switch, and past a band of queries
FIRST = "blocks.0.hook_resid_post"
BRANCHES = ("resid_pre", "attn_out", "mlp_out", "resid_post")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folders = {}

    def folder_of(kind, dtype=torch.float32):
        if (kind, dtype) not in folders:
            folders[kind, dtype] = save(tmp_path_factory.mktemp(kind), kind, dtype)
        return folders[kind, dtype]

    return folder_of


def assert_as_alone(folder, engine, **how):
    for ids, ours in zip(SEQUENCES, run(engine, SEQUENCES), strict=True):
        theirs = alone(folder, ids, **how)
        assert row_error(ours[FIRST], theirs[FIRST]) < 1e-4
        if "loss" in theirs:
            np.testing.assert_allclose(ours["loss"], theirs["loss"], atol=2e-4)


def sites_of(folder):
    return {hook: tap.width for hook, tap in taps_of(AutoConfig.from_pretrained(folder)).items()}


def assert_branches_add_up(engine, sites):
    rows = run(engine, SEQUENCES)[0]
    assert {hook: values.shape[1] for hook, values in rows.items()} == sites | {"loss": 1}
    before, attention, mlp, after = (rows[f"blocks.1.hook_{site}"] for site in BRANCHES)
    assert row_error(rows.get("blocks.1.hook_resid_mid", before + attention), before + attention) < 1e-5
    if "gemma4" not in engine._tapped.model.name:  # its blocks add a third branch
        assert row_error(before + attention + mlp, after) < 1e-5


@pytest.mark.parametrize("kind", PACKED)
def test_a_family_is_packed_and_equals_hugging_face_on_each_text_alone(checkpoint, kind):
    folder = checkpoint(kind, torch.bfloat16)
    engine = make_engine(find_model(folder), [*sites_of(folder), "loss"], "float32", "cpu")
    assert isinstance(engine, PackedEngine), engine.warning
    assert_as_alone(folder, engine)
    assert_branches_add_up(engine, sites_of(folder))


@pytest.mark.parametrize("kind", PADDED)
def test_a_family_that_cannot_be_packed_runs_in_padded_batches_and_gives_its_sites(checkpoint, kind):
    folder = checkpoint(kind, torch.bfloat16)
    engine = make_engine(find_model(folder), [*sites_of(folder), "loss"], "float32", "cpu")
    assert isinstance(engine, PlainEngine)
    assert engine.warning is None
    assert engine.batches([np.array(ids) for ids in SEQUENCES[:2]]) == [[0, 1]]
    assert_as_alone(folder, engine)
    if kind != "mamba":  # it has one branch
        assert_branches_add_up(engine, sites_of(folder))


def test_a_leak_between_packed_sequences_is_found_however_weak_it_is(tmp_path):
    folder = save(tmp_path, "lfm2", initializer_range=1e-4)
    assert isinstance(make_engine(find_model(folder), [FIRST], "float32", "cpu"), PlainEngine)


@pytest.mark.parametrize(
    ("kind", "fused"),
    [
        *((kind, {SelfAttention, Mlp}) for kind in ("llama", "qwen3", "gemma3_text", "glm4", "granite", "stablelm")),
        ("olmo", {Mlp}),  # it clamps its queries
        ("ministral3", {Mlp}),
        ("mixtral", {SelfAttention}),
    ],
)
def test_a_module_is_fused_if_it_does_no_more_than_llamas(checkpoint, kind, fused):
    engine = make_engine(find_model(checkpoint(kind, torch.bfloat16)), [FIRST], "float32", "cpu")
    assert {type(module) for module in engine._tapped.blocks[0].children()} & {SelfAttention, Mlp} == fused


@pytest.mark.parametrize("kind", ["llama", "qwen3_next", "gemma4_text", "deepseek_v3"])
def test_the_sites_of_a_model_of_full_size_are_found_without_its_weights(kind):
    config = AutoConfig.for_model(kind)
    taps = taps_of(config)
    assert all(taps[f"blocks.{layer}.hook_mlp_out"].width == config.hidden_size for layer in range(4))
    assert "blocks.3.attn.hook_z" in taps


def test_a_hook_that_needs_transformer_lens_is_refused_for_a_family_that_it_lacks(checkpoint):
    with pytest.raises(
        ax.ActstoreError, match=r"attn.q.* needs TransformerLens.*: resid_pre 0-1, attn.z 0-1, attn_out"
    ):
        choose_hooks(find_model(checkpoint("ministral")), "attn.q", None)


@pytest.mark.parametrize("kind", [kind for kind in PACKED if kind not in ("ministral", "phimoe", "gemma4_text")])
def test_a_hook_means_what_it_does_in_transformer_lens(checkpoint, kind, monkeypatch):
    folder = checkpoint(kind, torch.bfloat16)
    model, sites = find_model(folder), sites_of(folder)
    with monkeypatch.context() as patched:
        patched.delattr("actstore.models.engines.lens.load_bridge")  # the hooks are found without the weights
        widths, _ = probe_hooks(model)
    hooks = [hook for hook in sites if hook in widths]
    assert {hook: widths[hook] for hook in hooks}.items() <= sites.items()
    assert {"blocks.1.hook_attn_out", "blocks.1.hook_resid_post"} <= set(hooks)
    engines = make_engine(model, hooks, "float32", "cpu"), LensEngine(model, hooks, torch.float32, CPU)
    for ours, theirs in zip(*(run(engine, SEQUENCES) for engine in engines), strict=True):
        assert {hook: error for hook in hooks if (error := row_error(ours[hook], theirs[hook])) > 1e-4} == {}


@pytest.mark.parametrize(("products", "bound"), [("float16", 0.003), ("bfloat16", 0.03)])
@pytest.mark.parametrize("kind", [*PACKED, *PADDED])
def test_half_precision_keeps_the_engine_and_is_close(checkpoint, kind, products, bound):
    folder = checkpoint(kind, torch.bfloat16)
    engine = make_engine(find_model(folder), [FIRST, "loss"], products, "cpu")
    assert engine.warning is None
    assert isinstance(engine, PackedEngine) == (kind in PACKED)
    ours, theirs = run(engine, SEQUENCES)[1][FIRST], alone(folder, SEQUENCES[1])[FIRST]
    assert bound / 1000 < np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)) < bound


@pytest.mark.parametrize("kind", ["gemma2", "gemma3_text"])
def test_padding_past_a_sliding_window_is_harmless_in_bfloat16(checkpoint, kind):
    model, hook = find_model(checkpoint(kind, torch.bfloat16)), "blocks.1.attn.hook_v"
    engines = (make_engine(model, [hook], products, "cpu") for products in ("bfloat16", "float32"))
    fast, exact = (run(engine, sequences_of(75, 62))[1][hook] for engine in engines)
    assert 0 < row_error(fast, exact) < 0.1


@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoder_equals_hugging_face_on_each_text_alone(checkpoint, kind):
    model = find_model(checkpoint(kind))
    assert model.is_encoder
    assert_as_alone(checkpoint(kind), make_engine(model, [FIRST], "float32", "cpu"), loader=AutoModel)
    run(make_engine(model, [FIRST], "float32", "cpu"), sequences_of(model.context))


@pytest.mark.parametrize("shard_rows", [32, 2048])
@pytest.mark.parametrize(
    ("kind", "hooks"),
    [("llama", FIRST), ("phi3", FIRST), ("phi3", f"{FIRST},attn.v"), ("bert", FIRST), ("bert", f"{FIRST},mlp.pre")],
)
def test_rows_do_not_depend_on_the_shard_size(checkpoint, tmp_path, kind, hooks, shard_rows):
    folder, sequences = checkpoint(kind), SEQUENCES * 12 if shard_rows > 32 else SEQUENCES
    how = {"hooks": hooks, "no_bos": True, "dtype": "float32", "shard_rows": shard_rows}
    ax.extract_activations(tmp_path, sequences, name="a", model=folder, **how)
    theirs = np.vstack([alone(folder, ids, AutoModel)[FIRST] for ids in SEQUENCES] * (len(sequences) // 7))
    assert row_error(ax.open_store(tmp_path)["a"].select(hooks=FIRST).to_numpy(), theirs) < 1e-4


def assert_extracts_as_alone(folder, store):
    ax.extract_activations(store, SEQUENCES, name="a", model=folder, hooks=FIRST, no_bos=True, dtype="float32")
    theirs = np.vstack([alone(folder, ids)[FIRST] for ids in SEQUENCES])
    assert row_error(ax.open_store(store)["a"].to_numpy(), theirs) < 1e-4


@pytest.mark.parametrize("divisor", [2, 0])
def test_a_packed_engine_that_disagrees_or_fails_gives_way(checkpoint, tmp_path, monkeypatch, divisor):
    scoring = packed.Scoring
    monkeypatch.setattr(packed, "Scoring", lambda scale, *rest: scoring(scale / divisor, *rest))
    assert_extracts_as_alone(checkpoint("llama"), tmp_path)


@pytest.mark.parametrize("fault", ["differs by", "failed with ZeroDivisionError"])
def test_a_fast_layer_that_disagrees_gives_way_and_says_so(checkpoint, tmp_path, monkeypatch, capsys, fault):
    hidden = Mlp.hidden
    monkeypatch.setattr(Mlp, "hidden", lambda mlp, x: hidden(mlp, x) * (2 / ("differs" in fault)))
    assert_extracts_as_alone(checkpoint("llama"), tmp_path)
    assert fault in capsys.readouterr().err


def test_a_large_model_stays_in_half_precision_and_is_still_exact(checkpoint, monkeypatch):
    monkeypatch.setattr(loading, "_MOST_WIDENED_BYTES", 0)
    folder = checkpoint("gemma2", torch.float16)
    assert_as_alone(folder, make_engine(find_model(folder), [FIRST, "loss"], "float32", "cpu"))
    (block,) = make_engine(find_model(folder), [FIRST], "float32", "cpu")._tapped.blocks
    assert block.mlp.joined._weight.dtype == torch.float16
