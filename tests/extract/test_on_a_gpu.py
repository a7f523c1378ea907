"""The code for CUDA, on a pretend GPU."""

import json

import numpy as np
import pytest
import torch

import actstore as ax
from actstore import analyze
from actstore.extract.run.runner import Runner
from actstore.models.devices import upload
from actstore.models.engines import make_engine
from actstore.models.engines.packed import PackedEngine
from actstore.models.model import find_model
from actstore.models.steering import generation
from tests.models.checkpoints import alone, run, save, sequences_of
from tests.oracles import mean_row_error, row_error
from tests.pretend_gpu import GPU, pretend_gpu

HOOK = "blocks.0.hook_resid_post"
SEQUENCES = sequences_of(75, 70, 1, 20, 21, 9, 9)


@pytest.fixture
def gpu(monkeypatch):
    """Its records start once the model is loaded."""
    load = Runner.load
    with pretend_gpu() as pretend:
        monkeypatch.setattr(Runner, "load", lambda *arguments: (load(*arguments), pretend.clear()))
        yield pretend
    generation._load.cache_clear()


def extract(folder, model, **options):
    ax.extract_activations(folder / "acts", SEQUENCES, name="a", model=model, no_bos=True, **options)
    return ax.open_store(folder / "acts")["a"]


def test_the_stand_in_refuses_mixed_devices_and_notices_blocking_copies(gpu):
    there = upload(np.ones(3, "float32"), GPU)
    assert there.is_cuda
    assert not gpu.waits
    with pytest.raises(RuntimeError, match="on the GPU and on the host"):
        there + torch.ones(3)
    with pytest.raises(TypeError, match="NumPy"):
        there.numpy()
    torch.ones(3).to(GPU, non_blocking=True)  # from memory that is not pinned
    there.cpu()
    bool(there.sum())
    assert list(gpu.waits) == [f"{cause} in a test" for cause in ("an upload", "a download", "__bool__")]


@pytest.mark.parametrize("kind", ["tiny", "llama", "qwen3", "gemma2", "gemma3_text", "gpt_neox", "stablelm", "bloom"])
def test_by_default_a_gpu_multiplies_in_float16_and_is_never_waited_for(tmp_path, tiny, kind, request):
    folder = tiny if kind == "tiny" else save(tmp_path / "model", kind, torch.bfloat16, initializer_range=0.05)
    sequences = [ids[:64] for ids in SEQUENCES]
    theirs = [alone(folder, ids) for ids in sequences]
    gpu = request.getfixturevalue("gpu")
    ax.extract_activations(tmp_path / "acts", sequences, name="a", model=folder, no_bos=True, loss=True, shard_rows=64)

    assert gpu.products[torch.float16] > 0
    assert dict(gpu.waits) == {}
    assert (gpu.kernels["flash"] > 0) == (kind not in ("gemma2", "bloom"))  # a soft cap, and ALiBi
    record = json.loads((tmp_path / "acts/catalog/a/dataset.json").read_text())
    assert (record["precision"], record["products"]) == ("half", "float16")
    ours = ax.open_store(tmp_path / "acts")["a"].select(hooks=HOOK)
    assert mean_row_error(ours.to_numpy(), np.vstack([rows[HOOK] for rows in theirs])) < 0.0015
    losses = np.vstack([rows["loss"] for rows in theirs])[:, 0]
    np.testing.assert_allclose(ours.rows["loss"].fillna(0), losses, atol=0.02)


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
@pytest.mark.parametrize(("products", "bound"), [("float32", 1e-5), ("float16", 0.003), ("bfloat16", 0.03)])
@pytest.mark.parametrize("kind", ["mistral", "gpt_oss", "mixtral"])  # a sliding window, attention sinks, experts
def test_each_kernel_gives_hugging_faces_rows(tmp_path, kind, products, bound, capability):
    folder = save(tmp_path, kind, torch.bfloat16)
    theirs = np.vstack([alone(folder, ids)[HOOK] for ids in SEQUENCES])
    with pretend_gpu(capability) as gpu:
        engine = make_engine(find_model(folder), [HOOK], products, "auto")
        assert isinstance(engine, PackedEngine), engine.warning
        ours = np.vstack([rows[HOOK] for rows in run(engine, SEQUENCES)])
    assert np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)) < bound
    assert (gpu.kernels["flash"] > 0) == (products != "float32" and capability >= (8, 0))


@pytest.mark.parametrize("options", [{"keep": "mean"}, {"keep": "last"}, {"keep": "stats"}, {"dtype": "int8"}], ids=str)
def test_pooling_statistics_and_int8_stay_on_the_device(tmp_path, options, request, monkeypatch):
    folder = save(tmp_path / "model", "llama")
    how = {"hooks": HOOK, "precision": "exact", **options}
    on_cpu = extract(tmp_path / "cpu", folder, **how)
    gpu, calibrated = request.getfixturevalue("gpu"), Runner.calibrated
    monkeypatch.setattr(Runner, "calibrated", lambda *arguments: (calibrated(*arguments), gpu.clear())[0])
    on_gpu = extract(tmp_path / "gpu", folder, **how)

    assert gpu.products[torch.float32] > 0
    assert dict(gpu.waits) == {}
    ours, theirs = (analyze.spectrum(dataset).table["singular_value"][:5] for dataset in (on_gpu, on_cpu))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def test_a_batch_on_a_gpu_is_not_bounded_by_a_part(tmp_path, gpu, monkeypatch):
    sizes, prepare = [], PackedEngine.prepare
    folder = save(tmp_path / "model", "llama")
    monkeypatch.setattr(PackedEngine, "prepare", lambda *a: (sizes.append(sum(map(len, a[1]))), prepare(*a))[1])
    ax.extract_activations(tmp_path / "a", [[1, 5, 9, 7]] * 2048, name="a", model=folder, no_bos=True, shard_rows=32)
    assert sizes[-8:] == [1024] * 8


def test_a_dataset_that_a_gpu_began_is_finished_with_its_rounding_on_a_cpu(tmp_path):
    folder = save(tmp_path / "model", "llama")
    with pretend_gpu():
        begun = extract(tmp_path, folder, hooks=HOOK, dtype="float32", shard_rows=64).to_numpy()
    for file in [*tmp_path.glob("acts/receipts/**/00000001.json"), *tmp_path.glob("acts/catalog/**/*.complete")]:
        file.unlink()
    finished = extract(tmp_path, folder, hooks=HOOK, dtype="float32", shard_rows=64).to_numpy()
    exact = np.vstack([alone(folder, ids)[HOOK] for ids in SEQUENCES])
    assert row_error(finished, begun) < 0.003
    assert mean_row_error(finished[64:128], exact[64:128]) > 1e-4


@pytest.mark.parametrize("mode", ["add", "ablate"])
def test_steering_on_a_gpu_brings_back_only_the_chosen_tokens(store, mode, request):
    vector = analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])
    how = {"layers": 0, "mode": mode, "max_new_tokens": 5, "frequency_penalty": 0.5, "samples": 2}
    on_cpu = ax.steer(vector, ["elf", "a goal"], precision="half", **how)
    gpu = request.getfixturevalue("gpu")
    ax.steer(vector, "load it", **how)
    gpu.clear()
    on_gpu = ax.steer(vector, ["elf", "a goal"], **how)

    assert on_gpu.records() == on_cpu.records()
    assert gpu.products[torch.float32] == (10 if mode == "ablate" else 0)  # two for the edit of each step
    assert gpu.products[torch.float16] > 0
    assert gpu.waits["tolist in _continue"] == 5
    assert [wait for wait in gpu.waits if "load" in wait] == ["an upload in lazy_initialization"]  # of the KV cache


def test_a_sweep_on_a_gpu_gives_the_cpus_figures(store, request):
    vector = analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories[genre = 'sports']"])
    how = {"layers": 0, "coefficients": [0, 1], "samples": 2, "max_new_tokens": 4, "neutral": ["a day", "the rain"]}
    on_cpu = ax.sweep(store, vector, **how).table
    request.getfixturevalue("gpu")
    np.testing.assert_allclose(ax.sweep(store, vector, **how).table["loss"], on_cpu["loss"], rtol=0.01)
