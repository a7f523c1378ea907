import numpy as np
import pytest
import torch
from transformers import AutoModel

import actstore as ax
from actstore.models import loading
from actstore.models.engines import choose_hooks, make_engine, packed
from actstore.models.engines.lens import LensEngine, probe_hooks
from actstore.models.engines.packed import PackedEngine
from actstore.models.engines.plain import PlainEngine
from actstore.models.families import FAMILIES, MASKED_ENCODERS
from actstore.models.model import find_model
from tests.models.checkpoints import ENCODERS, LISTED, UNLISTED, alone, run, save, sequences_of
from tests.oracles import row_error

CPU = torch.device("cpu")
SEQUENCES = sequences_of(75, 70, 1, 20, 21, 9, 9)  # on both sides of LongRoPE's switch, and past a band of queries
FIRST = "blocks.0.hook_resid_post"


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


def test_every_listed_family_is_tested():
    assert LISTED.keys() == FAMILIES.keys()
    assert ENCODERS.keys() > MASKED_ENCODERS


@pytest.mark.parametrize("kind", LISTED)
def test_a_listed_family_is_packed_and_equals_hugging_face_on_each_text_alone(checkpoint, kind):
    folder = checkpoint(kind, torch.bfloat16)
    model = find_model(folder)
    engine = make_engine(model, [*model.family_hooks, "loss"], "exact", "cpu")
    assert isinstance(engine, PackedEngine), engine.warning
    assert_as_alone(folder, engine)

    rows = run(engine, SEQUENCES)[0]
    assert {hook: values.shape[1] for hook, values in rows.items()} == model.family_hooks | {"loss": 1}
    sites = ("resid_pre", "attn_out", "mlp_out", "resid_post")
    before, attention, mlp, after = (rows[f"blocks.1.hook_{site}"] for site in sites)
    assert row_error(before + attention + mlp, after) < 1e-5
    assert row_error(rows.get("blocks.1.hook_resid_mid", before + attention), before + attention) < 1e-5


def test_a_hook_that_needs_transformer_lens_is_refused_for_a_family_that_it_lacks(checkpoint):
    with pytest.raises(ax.ActstoreError, match=r"attn.z.* needs TransformerLens.*: resid_pre 0-1, attn_out 0-1"):
        choose_hooks(find_model(checkpoint("ministral")), "attn.z", None)


@pytest.mark.parametrize("kind", [kind for kind in LISTED if kind not in ("ministral", "phimoe")])
def test_a_hook_means_what_it_does_in_transformer_lens(checkpoint, kind, monkeypatch):
    model = find_model(checkpoint(kind, torch.bfloat16))
    with monkeypatch.context() as patched:
        patched.delattr("actstore.models.engines.lens.load_bridge")  # the hooks are found without the weights
        widths, _ = probe_hooks(model)
    hooks = [hook for hook in model.family_hooks if hook in widths]
    assert {hook: widths[hook] for hook in hooks}.items() <= model.family_hooks.items()
    assert all("resid_mid" in hook for hook in model.family_hooks if hook not in widths)
    engines = make_engine(model, hooks, "exact", "cpu"), LensEngine(model, hooks, "exact", CPU)
    for ours, theirs in zip(*(run(engine, SEQUENCES) for engine in engines), strict=True):
        assert {hook: error for hook in hooks if (error := row_error(ours[hook], theirs[hook])) > 1e-4} == {}


@pytest.fixture
def bfloat16(monkeypatch):
    """On a CPU that lacks the instructions, torch emulates them."""
    monkeypatch.setattr("actstore.models.devices.has_bfloat16", lambda device: True)


@pytest.mark.parametrize("kind", LISTED)
def test_fast_is_packed_and_close(checkpoint, kind, bfloat16):
    folder = checkpoint(kind, torch.bfloat16)
    engine = make_engine(find_model(folder), [FIRST, "loss"], "fast", "cpu")
    assert isinstance(engine, PackedEngine), engine.warning
    ours, theirs = run(engine, SEQUENCES)[1][FIRST], alone(folder, SEQUENCES[1])[FIRST]
    assert 0 < np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)) < 0.03


@pytest.mark.parametrize("kind", ["gemma2", "gemma3_text"])
def test_padding_past_a_sliding_window_is_harmless_in_bfloat16(checkpoint, kind, bfloat16):
    model, hook = find_model(checkpoint(kind, torch.bfloat16)), "blocks.1.attn.hook_z"
    fast, exact = (run(make_engine(model, [hook], p, "cpu"), sequences_of(75, 62))[1][hook] for p in ("fast", "exact"))
    assert 0 < row_error(fast, exact) < 0.1


@pytest.mark.parametrize("kind", UNLISTED)
def test_a_family_that_nobody_listed_is_run_as_its_authors_run_it(checkpoint, kind):
    folder = checkpoint(kind)
    model = find_model(folder)
    engine = make_engine(model, [*choose_hooks(model, "resid", None), "loss"], "exact", "cpu")
    assert isinstance(engine, PlainEngine)
    assert_as_alone(folder, engine)


@pytest.mark.parametrize("kind", ENCODERS)
def test_an_encoder_equals_hugging_face_on_each_text_alone(checkpoint, kind):
    model = find_model(checkpoint(kind))
    assert model.is_encoder
    assert_as_alone(checkpoint(kind), make_engine(model, [FIRST], "exact", "cpu"), loader=AutoModel)
    run(make_engine(model, [FIRST], "exact", "cpu"), sequences_of(model.context))


@pytest.mark.parametrize("shard_rows", [32, 2048])
@pytest.mark.parametrize(
    ("kind", "hooks"),
    [("llama", FIRST), ("phi3", FIRST), ("phi3", f"{FIRST},attn.z"), ("bert", FIRST), ("bert", f"{FIRST},mlp.post")],
)
def test_rows_do_not_depend_on_the_shard_size(checkpoint, tmp_path, kind, hooks, shard_rows):
    folder, sequences = checkpoint(kind), SEQUENCES * 12 if shard_rows > 32 else SEQUENCES
    how = {"hooks": hooks, "no_bos": True, "dtype": "float32", "shard_rows": shard_rows}
    ax.extract_activations(tmp_path, sequences, name="a", model=folder, **how)
    theirs = np.vstack([alone(folder, ids, AutoModel)[FIRST] for ids in SEQUENCES] * (len(sequences) // 7))
    assert row_error(ax.open_store(tmp_path)["a"].select(hooks=FIRST).to_numpy(), theirs) < 1e-4


@pytest.mark.parametrize("fault", ["differs by", "failed with ZeroDivisionError"])
def test_a_packed_engine_that_disagrees_gives_way_and_says_so(checkpoint, tmp_path, monkeypatch, capsys, fault):
    scoring = packed.Scoring
    monkeypatch.setattr(packed, "Scoring", lambda scale, *rest: scoring(scale / (2 * ("differs" in fault)), *rest))
    folder = checkpoint("llama")
    ax.extract_activations(tmp_path, SEQUENCES, name="a", model=folder, hooks=FIRST, no_bos=True, dtype="float32")
    theirs = np.vstack([alone(folder, ids)[FIRST] for ids in SEQUENCES])
    assert row_error(ax.open_store(tmp_path)["a"].to_numpy(), theirs) < 1e-4
    assert fault in capsys.readouterr().err


def test_a_large_model_stays_in_half_precision_and_is_still_exact(checkpoint, monkeypatch):
    monkeypatch.setattr(loading, "_MOST_WIDENED_BYTES", 0)
    folder = checkpoint("gemma2", torch.float16)
    assert_as_alone(folder, make_engine(find_model(folder), [FIRST, "loss"], "exact", "cpu"))
    _, blocks = loading.load_lean(find_model(folder), 1, False, torch.float32, CPU)
    assert len(blocks) == 1
    assert blocks[0].mlp.up_proj._linear._weight.dtype == torch.float16
