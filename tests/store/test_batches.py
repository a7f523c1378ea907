import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.utils.data import DataLoader

from actstore.errors import UsageError
from tests.store.made_up import counting_reads, put

ROWS, LENGTH = 4000, 10
TRAINED = [row for row in range(ROWS) if row % LENGTH]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Each row holds its own number, and twice that."""
    values = np.arange(ROWS, dtype=np.float32).reshape(-1, LENGTH, 1) * np.float32([1, 2])
    metadata = pd.DataFrame({"label": np.arange(ROWS // LENGTH) % 7})
    return put(tmp_path_factory.mktemp("s"), values, metadata=metadata, shard_rows=512)


def numbers(batches):
    return [batch[:, 0].int().tolist() for batch in batches]


def test_batches_come_in_order_and_without_position_0(made):
    assert numbers(made.batches(1000)) == [TRAINED[start : start + 1000] for start in range(0, 3600, 1000)]
    assert numbers(made.select(keep_first=True).batches(ROWS)) == [list(range(ROWS))]


@settings(max_examples=40)
@given(
    below=st.integers(10, 700),
    size=st.integers(2, 90),
    world_size=st.integers(1, 5),
    buffer_rows=st.none() | st.integers(20, 300),
    start=st.integers(0, 8),
    shuffle=st.booleans(),
)
def test_ranks_share_out_each_row_once_in_as_many_batches_and_can_resume(
    made, below, size, world_size, buffer_rows, start, shuffle
):
    selection = made.select(where=f"sequence * {LENGTH} + position < {below}")
    options = {"shuffle": shuffle, "world_size": world_size, "buffer_rows": buffer_rows}
    epochs = [selection.batches(size, rank=rank, **options) for rank in range(world_size)]
    shares = [numbers(epoch) for epoch in epochs]
    assert sorted(row for share in shares for batch in share for row in batch) == [r for r in TRAINED if r < below]
    assert len({*map(len, shares), *map(len, epochs)}) == 1
    assert all(0 < len(batch) <= size for share in shares for batch in share)
    assert numbers(selection.batches(size, rank=world_size - 1, start=start, **options)) == shares[-1][start:]


def test_the_order_is_fixed_by_the_seed_and_the_epoch(made):
    def order(**options):
        return numbers(made.batches(64, shuffle=True, **options))

    assert order(seed=3, epoch=1) == order(seed=3, epoch=1)
    assert len({str(order(seed=seed, epoch=epoch)) for seed in (0, 1) for epoch in (0, 1)}) == 4


def test_a_batch_mixes_distant_parts_even_from_a_small_buffer(made):
    for batch in numbers(made.batches(100, shuffle=True, buffer_rows=600)):
        assert len({row // 512 for row in batch}) >= 5
        assert np.mean(np.diff(batch) == 1) < 0.1


@pytest.mark.parametrize("pool", [None, "last", "mean"])
def test_rows_and_their_labels_move_together(made, pool):
    selection = made.select(where="label != 2", pool=pool, sample=300)
    seen = 0
    for values, rows in selection.batches(64, shuffle=True, buffer_rows=100, columns=["label", "sequence"]):
        sequences = (values[:, 0] // LENGTH).int().numpy()
        assert (list(rows.sequence), list(rows.label)) == (list(sequences), list(sequences % 7))
        seen += len(values)
    assert seen == 300


def test_drop_last_gives_full_batches_of_the_asked_type(made):
    batches = list(made.select(center_rows=True).batches(500, world_size=2, drop_last=True, dtype=torch.float64))
    assert [(batch.shape, batch.dtype) for batch in batches] == [((500, 2), torch.float64)] * 3
    assert batches[0][:2].tolist() == [[-0.5, 0.5], [-1, 1]]


def test_resuming_does_not_read_the_earlier_batches(made):
    with counting_reads() as reads:
        list(made.batches(100, start=35, buffer_rows=100))
    assert {key[-5:] for key, _ in reads if ".zarr/" in key} == {"c/7/0"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "no rank 2"),
        ({"rank": 0, "world_size": 7}, "equal batches"),
        ({"rank": 6, "world_size": 7}, "equal batches"),
        ({"dtype": "int8"}, "cannot be read as int8"),
        ({"columns": "lable"}, "Did you mean 'label'"),
    ],
)
def test_batches_that_cannot_be_made_are_refused_at_once(made, options, message):
    with pytest.raises(UsageError, match=message):
        made.batches(1, **options)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("context", "workers"), [("fork", 3), ("spawn", 1)])
def test_a_data_loader_gives_the_order_of_one_process(made, context, workers):
    epoch = made.select(where="label < 3").batches(50, shuffle=True, buffer_rows=300, start=2, split_workers=False)
    loader = DataLoader(epoch, batch_size=None, num_workers=workers, multiprocessing_context=context, timeout=120)
    assert numbers(loader) == numbers(epoch)
    assert len(loader) == len(numbers(epoch))


def test_a_worker_can_be_forked_after_other_threads_have_filtered(made):
    selection = made.select(where="label = 0")
    selection.to_dask().compute(scheduler="threads")
    epoch = selection.batches(500)
    assert numbers(DataLoader(epoch, None, num_workers=1, multiprocessing_context="fork", timeout=120)) == numbers(
        epoch
    )


def test_a_forked_worker_on_a_bucket_is_told_to_spawn(bucket):
    epoch = put(bucket, np.ones((40, 2), np.float32)).batches(10)
    with pytest.raises(UsageError, match="multiprocessing_context='spawn'"):
        list(DataLoader(epoch, batch_size=None, num_workers=1, multiprocessing_context="fork", timeout=120))
    assert len(list(DataLoader(epoch, batch_size=None, num_workers=1, multiprocessing_context="spawn"))) == 4


def test_workers_keep_an_unshuffled_order_and_each_reads_its_share(made, monkeypatch):
    shares = []
    for worker in range(3):
        info = SimpleNamespace(id=worker, num_workers=3)
        monkeypatch.setattr("actstore.store.read.batches.get_worker_info", lambda info=info: info)
        with counting_reads() as reads:
            shares.append(numbers(made.batches(200)))
        assert sum(size for key, size in reads if ".zarr" in key) < 0.6 * ROWS * 8
    assert [row for turn in itertools.zip_longest(*shares, fillvalue=[]) for batch in turn for row in batch] == TRAINED


def test_a_larger_buffer_reads_longer_runs_and_mixes_as_many_of_them(tmp_path, monkeypatch):
    values = np.arange(1 << 17, dtype=np.float32)[:, None]
    rows = put(tmp_path, values)
    monkeypatch.setattr("actstore.store.read.batches._SHUFFLED_BYTES", 4 * 2048)

    def measured(buffer_rows):
        with counting_reads() as reads:
            batches = [batch[:, 0].long() for batch in rows.batches(256, shuffle=True, buffer_rows=buffer_rows)]
        assert torch.cat(batches).sort().values.tolist() == list(range(1 << 17))
        return len(reads), np.mean([len((batch // 256).unique()) for batch in batches])

    (many, mixed), (few, also_mixed) = measured(None), measured(8 * 2048)
    assert few < many / 6
    assert also_mixed >= mixed


@pytest.mark.parametrize("start", [0, 5])
def test_split_workers_each_read_their_own_share_and_can_resume(made, monkeypatch, start):
    def share(worker, start):
        monkeypatch.setattr(
            "actstore.store.read.batches.get_worker_info", lambda: SimpleNamespace(id=worker, num_workers=3)
        )
        with counting_reads() as reads:
            given = numbers(made.batches(100, shuffle=True, buffer_rows=256, start=start))
        assert sum(size for key, size in reads if ".zarr" in key) < 0.5 * ROWS * 8
        return given

    def epoch(start):
        turns = itertools.zip_longest(*(share(worker, start) for worker in range(3)))
        return [batch for turn in turns for batch in turn if batch]

    assert sorted(row for batch in epoch(0) for row in batch) == TRAINED
    assert epoch(start) == epoch(0)[start:]


@pytest.mark.parametrize("pool", [None, "mean"])
def test_several_hooks_come_row_for_row(store, pool):
    stories = store["stories"].select(pool=pool)
    batches = list(stories.batches(10, shuffle=True, buffer_rows=70, columns="sequence"))
    order = np.concatenate([rows.index for _, rows in batches])
    assert list(batches[0][0]) == list(stories.hooks)
    for hook in stories.hooks:
        expected = stories.select(hooks=hook, where="position > 0").to_numpy()[order]
        np.testing.assert_array_equal(torch.cat([by_hook[hook] for by_hook, _ in batches]), expected)


@pytest.mark.parametrize("normalize", [True, "center", "unit"])
def test_normalized_rows_are_those_of_numpy(store, normalize):
    stories = store["stories"].select(where="position > 0", hooks="resid_post")
    batches = stories.batches(50, normalize=normalize)
    for hook in stories.hooks:
        rows = stories.select(hooks=hook).to_numpy("float64")
        centred = rows - rows.mean(axis=0) * (normalize == "center")
        lengths = np.linalg.norm(rows, axis=1, keepdims=True) if normalize == "unit" else np.sqrt(np.mean(centred**2))
        given = torch.cat([batch[hook] for batch in batches]).numpy()
        np.testing.assert_allclose(given, centred / lengths, atol=1e-5)
        if normalize != "unit":
            np.testing.assert_allclose(given / batches.scales[hook] + batches.means.get(hook, 0), rows, atol=1e-4)


@pytest.mark.parametrize("pool", [None, "max"])
def test_a_value_that_float16_cannot_hold_is_refused_and_not_made_infinite(tmp_path, pool):
    rows = put(tmp_path, np.full((4, 2), 1e5, "float32"), lengths=[4]).select(pool=pool)
    for read in (lambda: rows.to_numpy("float16"), lambda: list(rows.batches(2, shuffle=True, dtype="float16"))):
        with pytest.raises(UsageError, match="too large for float16"):
            read()
