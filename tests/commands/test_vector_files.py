import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from safetensors.torch import save_file

import actstore as ax
from actstore import analyze
from tests.conftest import save_tiny_model
from tests.typed import printed, run

ROWS = np.random.default_rng(0).normal(size=(3, 32)).astype("float32")


def post(layer):
    return f"blocks.{layer}.hook_resid_post"


@pytest.fixture(scope="module")
def made(tmp_path_factory, stories):
    folder = tmp_path_factory.mktemp("vectors")
    ax.extract_activations(folder / "acts", stories, name="stories", model=save_tiny_model(folder / "deep", n_layer=3))
    store = ax.open_store(folder / "acts")
    store.vectors["v"] = analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])
    return store


@pytest.fixture
def acts(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("acts").symlink_to(made.location)
    return made


def control_vector(tensors):
    writer = gguf.GGUFWriter("theirs.gguf", "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return "theirs.gguf"


def test_direction_n_is_the_output_of_block_n_and_there_is_no_direction_0(acts, capsys):
    run("vector export acts v -o v.gguf --layers 0-2 --coefficient 2")
    file = gguf.GGUFReader("v.gguf")
    assert file.get_field("general.architecture").contents() == "controlvector"
    assert [(t.name, t.tensor_type.name, len(t.shape)) for t in file.tensors] == [
        (f"direction.{n}", "F32", 1) for n in (1, 2)
    ]
    for layer, tensor in enumerate(file.tensors, 1):
        np.testing.assert_array_equal(tensor.data, np.float32(2 * acts.vectors["v"][post(layer)]))
    assert "Left out resid_pre 0, resid_post 0" in capsys.readouterr().err

    run("vector export acts v -o input.gguf --hooks blocks.2.hook_resid_pre")
    assert [tensor.name for tensor in gguf.GGUFReader("input.gguf").tensors] == ["direction.1"]
    with pytest.raises(ax.ActstoreError, match="from layer 1 on"):
        acts.vectors["v"].select(layers=0).save("first.gguf")


@pytest.mark.parametrize("suffix", ["parquet", "safetensors", "gguf"])
def test_an_export_comes_back_only_to_its_model(acts, store, suffix, capsys):
    run(f"vector export acts v --layers 1 -o v.{suffix}")
    run(f"vector import acts copy v.{suffix} --overwrite")
    copy, vector = acts.vectors["copy"], acts.vectors["v"]
    assert (copy.hooks, copy.model, copy.origin) == ([post(1)], acts.model, "a dataset - a baseline")
    np.testing.assert_allclose(copy[post(1)], vector[post(1)], rtol=1e-6)
    printed(f"vector import {store.location} copy v.{suffix}", status=1)
    assert "The vector was made with" in capsys.readouterr().err


@pytest.fixture
def store(tmp_path, tiny):
    ax.extract_activations(tmp_path / "other", ["a text"], name="one", model=tiny)
    return ax.open_store(tmp_path / "other")


def test_a_relative_export_has_the_mean_length_of_the_rows(acts):
    run("vector export acts v --layers 1 --relative --coefficient 0.5 -o v.npy")
    rows = [acts[f"stories[position > 0 AND {w}]"].select(layers=1).to_numpy() for w in ("genre = 'fantasy'", "true")]
    assert np.linalg.norm(np.load("v.npy")) == pytest.approx(np.linalg.norm(np.vstack(rows), axis=1).mean() / 2)


def array(values):
    np.save("theirs.npy", values)
    return "theirs.npy"


def tensors(named):
    save_file({name: torch.tensor(values).bfloat16() for name, values in named.items()}, "theirs.safetensors")
    return "theirs.safetensors"


@pytest.mark.parametrize(
    ("write", "values", "flags", "layers"),
    [
        (control_vector, {"direction.2": ROWS[0], "direction.1": ROWS[1]}, "", [2, 1]),
        (array, ROWS[0], f"--hook {post(1)}", [1]),
        (array, ROWS[:1].astype(">f8"), "--hook resid_post --layers 2", [2]),
        (array, ROWS, "--hook resid_post", [0, 1, 2]),
        (array, np.asfortranarray(ROWS[:2]), f"--hook {post(2)},{post(0)}", [2, 0]),
        (tensors, {post(2): ROWS[0], post(1): ROWS[1:2]}, "", [2, 1]),
        (tensors, {"steering": ROWS[0]}, f"--hook {post(0)}", [0]),
    ],
)
def test_another_programs_file_is_imported(acts, write, values, flags, layers):
    lines = run(f"vector import acts theirs {write(values)} {flags} --overwrite")
    assert [line["hook"] for line in lines] == [post(layer) for layer in sorted(layers)]
    np.testing.assert_allclose([acts.vectors["theirs"][post(n)] for n in layers], ROWS[: len(layers)], rtol=0.01)


@pytest.mark.parametrize(
    ("write", "values", "flags", "message"),
    [
        (control_vector, {"direction.1": ROWS[0, :8]}, "", "width 8 at blocks.1.hook_resid_post, and"),
        (control_vector, {"direction.3": ROWS[0]}, "", "layer 3, and the last layer"),
        (control_vector, {"direction.0": ROWS[0]}, "", "not a control vector"),
        (control_vector, {"token_embd.weight": ROWS}, "", "not a control vector"),
        (array, ROWS[0], "", "Say which with --hook"),
        (array, ROWS[:2], f"--hook {post(1)}", "has the shape (2, 32)"),
        (array, ROWS[0] * np.nan, f"--hook {post(1)}", "not finite"),
        (array, ROWS[0] + 1j, f"--hook {post(1)}", "Give floats"),
        (array, np.array([{}]), f"--hook {post(1)}", "does not hold a vector"),
        (array, ROWS[0], "--hook blocks.1.hook_resid_pots", "No dataset of the store has"),
        (tensors, {"a": ROWS[0], "b": ROWS[1]}, "", "name each tensor after its hook"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_reason(acts, capsys, write, values, flags, message):
    printed(f"vector import acts wrong {write(values)} {flags}", status=1)
    assert message in capsys.readouterr().err
    assert "wrong" not in acts.vectors


@pytest.mark.parametrize("suffix", ["gguf", "safetensors", "npy"])
@given(at=st.integers(0, 150), junk=st.sampled_from([b"", b"\xff" * 8, struct.pack("<IIQ", 9, 0, 2**60), b"\0"]))
def test_a_damaged_file_is_read_or_refused(made, tmp_path_factory, suffix, at, junk):
    made.vectors["v"].select(layers=1).save(file := tmp_path_factory.getbasetemp() / f"damaged.{suffix}")
    content = file.read_bytes()
    file.write_bytes(content[:at] + (junk and junk + content[at + len(junk) :]))
    try:
        vector = ax.Vector.load(file, model=made.model, hook=post(1) if suffix == "npy" else None)
    except ax.ActstoreError:
        return
    assert len(vector[post(1)]) == 32
