"""`--precision` and `--dtype`: values past float16's range, and one byte a value."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import actstore as ax
from actstore import analyze
from actstore.errors import DamagedError, UsageError
from actstore.models.engines import make_engine
from actstore.models.model import find_model
from actstore.storage.folder import Folder
from tests.conftest import save_tiny_model
from tests.models.checkpoints import alone, run, save, sequences_of
from tests.oracles import mean_row_error, row_error
from tests.pretend_gpu import pretend_gpu

INPUT, HOOK = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"
SEQUENCES = sequences_of(60, 55, 1, 20, 21, 9, 9)


def scaled(folder, factors):
    """Multiply the checkpoint's tensors whose names contain these words."""
    tensors = load_file(f"{folder}/model.safetensors")
    for words, factor in factors.items():
        assert any(words in name for name in tensors), words
        tensors = {name: tensor * factor if words in name else tensor for name, tensor in tensors.items()}
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def expected(folder, hook=HOOK):
    return np.vstack([alone(folder, ids)[hook] for ids in SEQUENCES])


def extract(store, model, name="a", **options):
    ax.extract_activations(store, SEQUENCES, name=name, model=model, no_bos=True, **{"hooks": HOOK} | options)
    return ax.open_store(store)[name]


def record_of(store):
    return json.loads((store / "catalog/a/dataset.json").read_text())


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its stream passes 65,504 in block 0's MLP."""
    return scaled(save(tmp_path_factory.mktemp("large"), "llama"), {"0.mlp.down_proj": 1e5})


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("kind", "factors"),
    [
        ("llama", {"gate_proj": 300, "up_proj": 300}),  # the hidden units, as in Gemma 3
        ("llama", {"up_proj": 1e6, "down_proj": 1e-6}),  # weights that float16 cannot hold
        ("llama", {"v_proj": 1e5}),
        ("llama", {"post_attention_layernorm": 1e5}),
        ("llama", {"up_proj": 1e-6, "down_proj": 1e6}),
        ("olmo2", {"embed_tokens": 1e6}),  # no norm stands before its products
        ("mixtral", {"w1": 100, "w3": 100, "w2": 100}),
        ("bloom", {"dense_h_to_4h": 1e5}),
        ("tiny", {"c_fc": 1e5}),
    ],
    ids=str,
)
def test_half_is_right_where_products_leave_the_range_of_float16(tmp_path, kind, factors, device):
    folder = scaled(save_tiny_model(tmp_path) if kind == "tiny" else save(tmp_path, kind), factors)
    theirs = expected(folder)
    with pretend_gpu():
        engine = make_engine(find_model(folder), [HOOK], "float16", device)
        ours = np.vstack([rows[HOOK] for rows in run(engine, SEQUENCES)])
    assert engine.warning is None
    assert 0 < mean_row_error(ours, theirs) < 0.0015


def test_auto_is_exact_on_a_cpu_and_other_precisions_are_refused_under_its_name(tmp_path, llama):
    extract(tmp_path, llama)
    assert (record_of(tmp_path)["precision"], record_of(tmp_path)["products"]) == ("exact", "float32")
    with pytest.raises(UsageError, match="was 'exact' and is now 'half'"):
        extract(tmp_path, llama, precision="half")


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_fast_keeps_to_the_type_that_it_began_with_on_other_hardware(tmp_path, llama, monkeypatch, has_bfloat16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": has_bfloat16})
    extract(tmp_path, llama, precision="fast", dtype="float32", hooks=INPUT)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": not has_bfloat16})
    ours = extract(tmp_path, llama, precision="fast").select(hooks=HOOK).to_numpy()
    assert (mean_row_error(ours, expected(llama)) > 1e-3) == has_bfloat16


def test_a_stream_too_large_for_float16_is_stored_as_float32(tmp_path, large, capsys):
    assert row_error(extract(tmp_path, large, shard_rows=32).to_numpy(), expected(large)) < 1e-4
    assert "too large for float16" in capsys.readouterr().err
    assert record_of(tmp_path)["dtype"] == "float32"
    assert len(list(tmp_path.glob("data/a/*/*.zarr"))) == 1
    assert ax.verify(tmp_path).records() == []
    assert "nothing was run" in ax.extract_activations(tmp_path, SEQUENCES, name="a", hooks=HOOK, no_bos=True).notes[0]


def test_a_large_hook_joins_a_dataset_of_float16_and_both_are_copied(tmp_path, large):
    extract(tmp_path / "a", large, hooks=INPUT)
    ax.extract_activations(tmp_path / "a", name="a", hooks=HOOK)
    ax.copy(ax.open_store(tmp_path / "a")["a"], tmp_path / "b")
    for store in (ax.open_store(tmp_path / "a"), ax.open_store(tmp_path / "b")):
        assert store.info("a").table["dtype"].tolist() == ["float16", "float32"]
        assert row_error(store["a"].select(hooks=HOOK).to_numpy(), expected(large)) < 1e-4
        assert row_error(store["a"].select(hooks=INPUT).to_numpy(), expected(large, INPUT)) < 1e-3
        assert ax.verify(store).records() == []
    assert record_of(tmp_path / "b")["dtype"] == "mixed"  # which a release that knows one type refuses


def test_float16_that_was_asked_for_is_an_error_and_the_advice_works(tmp_path, large):
    with pytest.raises(UsageError, match=f"{HOOK} has a value that float16 cannot hold.*dtype='auto'"):
        extract(tmp_path, large, dtype="float16")
    assert row_error(extract(tmp_path, large).to_numpy(), expected(large)) < 1e-4


@pytest.mark.parametrize("survived", range(8))
def test_a_run_that_dies_while_it_changes_the_type_resumes(tmp_path, large, monkeypatch, survived):
    with pytest.raises(UsageError):
        extract(tmp_path, large, dtype="float16")
    calls = []

    def dying(operation):
        def call(storage, key, *content):
            calls.append(key)
            if len(calls) > survived + 3:  # the first three write the float16 extraction's records again
                raise KeyboardInterrupt
            operation(storage, key, *content)

        return call

    with monkeypatch.context() as patched:
        patched.setattr(Folder, "write", dying(Folder.write))
        patched.setattr(Folder, "delete", dying(Folder.delete))
        with pytest.raises(KeyboardInterrupt):
            extract(tmp_path, large)
    ax.extract_activations(tmp_path, name="a")
    assert row_error(ax.open_store(tmp_path)["a"].to_numpy(), expected(large)) < 1e-4
    assert ax.verify(tmp_path).records() == []


def test_every_reader_gives_the_same_int8_rows(tmp_path, large):
    dataset = extract(tmp_path, large, dtype="int8", shard_rows=64, loss=True).select(keep_first=True)
    rows = dataset.to_numpy()
    assert 0.001 < mean_row_error(rows, expected(large)) < 0.008
    assert ax.open_store(tmp_path).info("a").records()[0]["bytes"] == len(rows) * (32 + 4)
    np.testing.assert_array_equal(dataset.to_dask().compute(), rows)
    np.testing.assert_array_equal(torch.cat(list(dataset.batches(50))), rows)
    np.testing.assert_array_equal(dataset.select(where="position = 3").to_numpy(), rows[dataset.rows["position"] == 3])
    np.testing.assert_allclose(analyze.feature_vector(dataset)[HOOK], rows.mean(axis=0, dtype="float64"), rtol=1e-9)
    np.testing.assert_allclose(dataset.rows["loss"].fillna(0), expected(large, "loss")[:, 0], atol=2e-4)


@pytest.mark.parametrize("keep", ["last", "mean"])
def test_pooled_rows_are_stored_as_int8_too(tmp_path, llama, keep):
    small, exact = (extract(tmp_path, llama, dtype, keep=keep, dtype=dtype) for dtype in ("int8", "float32"))
    assert 0 < mean_row_error(small.to_numpy(), exact.to_numpy()) < 0.008


def test_int8_is_repaired_bit_for_bit_and_gains_hooks(tmp_path, llama):
    rows = extract(tmp_path, llama, dtype="int8", shard_rows=64).to_numpy()
    (shard,), (metadata,) = (list(tmp_path.glob(f"data/**/{HOOK}/{key}")) for key in ("c/1/0", "zarr.json"))
    shard.write_bytes(shard.with_name("0").parent.with_name("0").joinpath("0").read_bytes())
    metadata.write_text(metadata.read_text().replace('"mean": [\n      ', '"mean": [\n      0, '))
    assert len(ax.verify(tmp_path).records()) == 2
    ax.verify(tmp_path, repair=True)
    ax.extract_activations(tmp_path, name="a", hooks=INPUT)
    store = ax.open_store(tmp_path)
    np.testing.assert_array_equal(store["a"].select(hooks=HOOK).to_numpy(), rows)
    assert store.info("a").table["dtype"].tolist() == ["int8", "int8"]
    assert ax.verify(tmp_path).records() == []


def test_a_changed_standard_is_noticed(tmp_path, llama):
    extract(tmp_path, llama, dtype="int8")
    (file,) = tmp_path.glob("catalog/a/*/*.json")
    record = json.loads(file.read_text())
    record["standards"][HOOK]["mean"] = record["standards"][HOOK]["deviation"]
    file.write_text(json.dumps(record))
    with pytest.raises(DamagedError, match="does not match its digest"):
        ax.open_store(tmp_path)["a"]


def test_a_copy_of_int8_keeps_its_values_and_a_union_becomes_float32(tmp_path, llama):
    extract(tmp_path / "from", llama, dtype="int8")
    ax.extract_activations(tmp_path / "from", SEQUENCES[3:], name="b", hooks=HOOK, no_bos=True, dtype="int8")
    for name, source, dtype in (("some", "a[sequence > 0]", "int8"), ("both", "a+b", "float32")):
        selection = ax.open_store(tmp_path / "from")[source]
        ax.copy(selection, tmp_path / "to", name=name)
        np.testing.assert_array_equal(ax.open_store(tmp_path / "to")[name].to_numpy(), selection.to_numpy())
        assert ax.open_store(tmp_path / "to").info(name).records()[0]["dtype"] == dtype


def test_massive_rows_and_a_rare_neuron_do_not_spoil_an_int8_import(tmp_path):
    values = np.random.default_rng(0).normal(2, 1, size=(20_000, 64)).astype("float32")
    values[::50, 7] = 1e4
    values[:, 9] = 0
    values[12_345, 9] = 3
    ax.import_activations(tmp_path, values, name="a", hook=HOOK, model="any", dtype="int8")
    ours = ax.open_store(tmp_path)["a"].to_numpy()
    assert mean_row_error(ours, values) < 0.003
    assert row_error(ours, values) < 0.01


def test_int8_statistics_are_refused(tmp_path, llama):
    with pytest.raises(UsageError, match="stores none"):
        extract(tmp_path, llama, dtype="int8", keep="stats")
