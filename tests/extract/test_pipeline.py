import threading

import numpy as np
import pytest
from torch.profiler import ProfilerActivity, profile

import actstore as ax
from actstore.errors import StorageError
from actstore.extract.run import parts, spans
from actstore.extract.run.computing import compute_parts
from actstore.extract.run.runner import tasks_of
from actstore.models.engines import make_engine
from actstore.models.engines.packed import PackedEngine
from actstore.models.model import find_model
from actstore.store import writing
from actstore.store.format.dataset import Dataset
from tests.models.checkpoints import alone, save, sequences_of
from tests.oracles import row_error

HOOK = "blocks.0.hook_resid_post"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama", max_position_embeddings=10_000)


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(spans, "_CPU_TOKENS", 32)


def extract(folder, model, sequences, **options):
    ax.extract_activations(
        folder, sequences, name="a", model=model, hooks=HOOK, no_bos=True, dtype="float32", **options
    )
    store = ax.open_store(folder)
    return Dataset.load(store._storage, store.model, "a")


def test_a_sequence_that_spans_parts_is_run_once(llama, tmp_path, monkeypatch):
    lengths, prepare, sequences = [], PackedEngine.prepare, sequences_of(20, 256, 3, 100, 40)

    def counting(engine, batch, last_only):
        prepared = prepare(engine, batch, last_only)
        return lambda take: (lengths.extend(map(len, batch)), prepared(take))

    monkeypatch.setattr(PackedEngine, "prepare", counting)
    extract(tmp_path, llama, sequences, shard_rows=32)
    assert sorted(length for length in lengths if length > 12) == [20, 40, 100, 256]  # the engine's check has 12
    theirs = np.vstack([alone(llama, ids)[HOOK] for ids in sequences])
    assert row_error(ax.open_store(tmp_path)["a"].to_numpy(), theirs) < 1e-4


@pytest.mark.parametrize("span", [1, 4])
def test_a_part_has_the_same_bits_whichever_parts_its_worker_has(llama, tmp_path, monkeypatch, span):
    monkeypatch.setattr(spans, "_CPU_TOKENS", 64 * span)
    monkeypatch.setattr(spans, "_FEWEST_SPANS", 1)
    dataset = extract(tmp_path, llama, sequences_of(20, 256, 3, 100, 40), shard_rows=64)
    engine, stored = make_engine(find_model(llama), [HOOK], "float32", "cpu"), ax.open_store(tmp_path)["a"].to_numpy()
    for computed in compute_parts(dataset, dataset.extractions[0], engine, [6, 4, 1, 5], span, lambda rows: None):
        assert np.array_equal(computed.results[HOOK](), stored[dataset.record.rows_of(computed.part)])


def test_tasks_repeat_at_most_a_fifth_of_long_sequences(llama, tmp_path):
    dataset = extract(tmp_path, llama, sequences_of(*[130] * 14), shard_rows=32)
    tasks = list(tasks_of(dataset, list(range(57)), 1, 10_000))
    assert [len(task) for task in tasks] == [21, 21, 15]
    assert list(tasks_of(dataset, [0, 1, 9], 1, 10_000)) == [[0, 1], [9]]
    assert [task[0] for task in tasks_of(dataset, list(range(57)), 8, 10_000)] == list(range(0, 57, 8))


def test_no_array_grows_with_the_square_of_a_sequence(llama):
    engine = make_engine(find_model(llama), [HOOK], "float32", "cpu")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        engine.prepare([np.array(sequences_of(4000)[0])], False)(lambda *given: None)
    assert 0 < max(event.self_cpu_memory_usage for event in profiled.events()) < 4000**2 / 3


@pytest.mark.parametrize("most", [1, 5])
def test_the_model_goes_on_while_uploads_wait_but_only_so_far(tiny, tmp_path, monkeypatch, most):
    """Uploads are held until `most` are in flight and one part more has been computed."""
    computed, release, seen = [], threading.Event(), []
    together, write_part = threading.Barrier(most), writing.write_part

    def counting(*arguments):
        for one in compute_parts(*arguments):
            computed.append(one.part)
            if len(computed) == most + 1:
                release.set()
            yield one

    def held(dataset, extraction, part, values):
        if part < most:
            assert release.wait(30)
            together.wait(30)
            seen.append(len(computed))
        write_part(dataset, extraction, part, values)

    monkeypatch.setattr(parts, "_MOST_BYTES_IN_FLIGHT", most * 32 * 32 * 4)
    monkeypatch.setattr("actstore.extract.run.computing.compute_parts", counting)
    monkeypatch.setattr(parts, "write_part", held)
    assert extract(tmp_path, tiny, sequences_of(*[32] * 12), shard_rows=32).complete
    assert seen[0] == most + 1


def test_a_failed_upload_gets_no_receipt_and_ends_the_run(tiny, tmp_path, monkeypatch):
    encode = writing.encode_shard

    def failing(values, *sizes):
        if len(values) < 32:
            raise StorageError("The bucket is away.")
        return encode(values, *sizes)

    monkeypatch.setattr(writing, "encode_shard", failing)
    with pytest.raises(StorageError, match="away"):
        extract(tmp_path, tiny, sequences_of(40, 40, 30), shard_rows=32)
    assert sorted(int(file.stem) for file in tmp_path.glob("receipts/**/*.json")) == [0, 1, 2]
