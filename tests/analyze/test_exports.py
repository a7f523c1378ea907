"""One file for a colleague, read back by the libraries that they would use."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import actstore as ax
from actstore.commands import COMMANDS
from actstore.errors import UsageError
from actstore.store.read import exports

HOOKS = ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post"]
WIDE = "blocks.1.mlp.hook_post"
RANDOM = np.random.default_rng(0)
VALUES = {hook: RANDOM.normal(size=(40, 5, 24 if hook == WIDE else 6)).astype("f4") for hook in [*HOOKS, WIDE]}
LABELS = pd.DataFrame(
    {"text": [f"t{n}" for n in range(40)], "kind": ["a", "b"] * 20, "layer": pd.array([None] * 30 + [2**60 + 1] * 10)}
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for hook, values in VALUES.items():
        ax.import_activations(folder, values, name="a", hook=hook, model="m", metadata=LABELS, shard_rows=32)
    return ax.open_store(folder)["a"]


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(exports, "SLAB_VALUES", 250)


def rows_at(hook, table):
    return VALUES[hook][table["sequence"].to_numpy(), table["position"].to_numpy()]


def test_the_command_writes_each_hook_under_its_name(made, tmp_path):
    how = {"store": made.union.storage.location, "dataset": "a[kind = 'b']", "hooks": list(VALUES)}
    COMMANDS["query"].run(how | {"output": tmp_path / "a.safetensors"})
    COMMANDS["query"].run(how | {"output": tmp_path / "a.parquet", "values": True})
    tensors, table = load_file(tmp_path / "a.safetensors"), pq.read_table(tmp_path / "a.parquet")
    assert tensors.keys() == VALUES.keys()
    for hook, values in VALUES.items():
        np.testing.assert_array_equal(tensors[hook], np.concatenate(values[1::2]))
        np.testing.assert_array_equal(table[hook].to_pylist(), tensors[hook])
    assert table["kind"].to_pylist() == ["b"] * 100
    assert table["layer"].to_pylist() == [None] * 75 + [2**60 + 1] * 25
    assert safe_open(tmp_path / "a.safetensors", "numpy").metadata()["model"] == "m"
    assert ax.Result.load(tmp_path / "a.parquet").made_by["options"]["values"] is True


def test_pooled_rows_are_saved_with_their_texts(made, tmp_path):
    made.select(hooks=HOOKS, pool="mean").save(tmp_path / "a.parquet", "float16")
    table = pd.read_parquet(tmp_path / "a.parquet")
    assert list(table.text) == list(LABELS.text)
    for hook in HOOKS:
        np.testing.assert_allclose(np.stack(table[hook]), VALUES[hook][:, 1:].mean(1), atol=1e-3)


@pytest.mark.parametrize("options", [{"neuron": 2, "top": 50}, {"neuron": 2}, {"top": 23}])
def test_the_values_follow_the_table(made, tmp_path, options):
    result = ax.analyze.query(made.select(hooks=HOOKS), values=True, **options)
    result.save(tmp_path / "a.parquet")
    result.save(tmp_path / "a.safetensors")
    table, tensors = pd.read_parquet(tmp_path / "a.parquet"), load_file(tmp_path / "a.safetensors")
    assert list(table) == [*result.table, *HOOKS]
    assert table[["sequence", "position"]].equals(result.table[["sequence", "position"]])
    for hook in HOOKS:
        own = table[table.hook == hook] if "neuron" in options else table
        np.testing.assert_array_equal(np.stack(own[hook]), rows_at(hook, own))
        np.testing.assert_array_equal(tensors[hook], rows_at(hook, own))
        assert table[hook].count() == len(own)
        if "neuron" in options:
            np.testing.assert_allclose(own.score, tensors[hook][:, 2])


def test_several_hooks_are_one_xarray(made, tmp_path):
    array = made.select(hooks=HOOKS).to_xarray()
    assert array.dims == ("hook", "row", "feature")
    assert (list(array.layer), array.input_layer.dims) == ([0, 1], ("row",))
    np.testing.assert_array_equal(array.sel(layer=1), np.concatenate(VALUES[HOOKS[1]]))
    means = array.groupby("kind").mean().sel(hook=HOOKS[0], kind="b")
    np.testing.assert_allclose(means, VALUES[HOOKS[0]][1::2].mean((0, 1)), atol=1e-6)
    with pytest.raises(UsageError, match="hooks of one width"):
        made.select(hooks=[HOOKS[0], WIDE]).to_xarray()


@pytest.mark.parametrize("name", ["a.safetensors", "a.parquet"])
def test_a_failure_leaves_the_old_file(made, tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("old")
    calls, read = iter(range(3)), exports.values_of
    monkeypatch.setattr(exports, "values_of", lambda *given: [read(*given)][next(calls) // 2])
    with pytest.raises(IndexError):
        ax.analyze.query(made, values=True).save(tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


@pytest.mark.parametrize("name", ["a.safetensors", "a.parquet"])
def test_memory_holds_a_slab_and_not_the_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(exports, "SLAB_VALUES", 1 << 18)
    values = np.ones((8000, 512), "f4")
    ax.import_activations(tmp_path / "s", values, name="a", hook="h", model="m")
    selection = ax.open_store(tmp_path / "s")["a"]
    selection.select(sample=1).save(tmp_path / name)
    tracemalloc.start()
    selection.save(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2


def test_values_that_no_file_would_hold_are_refused(made, tmp_path):
    with pytest.raises(UsageError, match=r"\.safetensors, \.parquet"):
        ax.analyze.query(made, values=True).save(tmp_path / "a.csv")
    with pytest.raises(UsageError, match="Give only one"):
        ax.analyze.query(made, values=True, strongest=2)
    with pytest.raises(UsageError, match="--values"):
        COMMANDS["query"].run({"store": made.union.storage.location, "dataset": "a", "values": True})
