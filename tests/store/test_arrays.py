import re

import numpy as np
import pytest
import tensorstore as ts
import zarr

import actstore as ax
from actstore.errors import DamagedError
from actstore.store.format.arrays import convert
from tests.store.made_up import DAMAGES, HOOK, counting_reads, damage, find, put, random_rows


@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_shard_is_an_error_that_names_it_on_every_kind_of_read(place, how):
    values = random_rows(192)
    put(place, values, shard_rows=64)
    key = find(place, "c/1/0")
    damage(place, key, how, find(place, "c/2/0"))
    made = ax.open_store(place)["made"]
    reads = [
        made.to_numpy,
        made.select(where="sequence = 70").to_numpy,
        made.select(sample=100).to_numpy,
        made.to_dask().compute,
        lambda: list(made.batches(10, shuffle=True)),
    ]
    for read in reads:
        with pytest.raises(DamagedError, match=f"{re.escape(key)} is .*Run the import that made it again"):
            read()
    np.testing.assert_array_equal(made.select(where="sequence < 64").to_numpy(), values[:64])


@pytest.mark.parametrize("kind", ["sparse", "far from zero"])
def test_swapped_shards_are_told_apart_however_alike_their_values(tmp_path, kind):
    values = random_rows(64, 8) * (np.arange(8) > 5) if kind == "sparse" else random_rows(64, 8) + 1e4
    put(tmp_path, values, shard_rows=32)
    damage(tmp_path, find(tmp_path, "c/0/0"), "swapped", find(tmp_path, "c/1/0"))
    with pytest.raises(DamagedError, match="c/0/0 is not the shard"):
        ax.open_store(tmp_path)["made"].to_numpy()


def test_a_shard_moved_together_with_its_receipt_is_noticed(tmp_path):
    put(tmp_path, random_rows(64), shard_rows=32)
    for own, other in [("c/0/0", "c/1/0"), ("00000000.json", "00000001.json")]:
        damage(tmp_path, find(tmp_path, own), "swapped", find(tmp_path, other))
    with pytest.raises(DamagedError, match=r"00000000\.json is a copy"):
        ax.open_store(tmp_path)["made"].to_numpy()


def test_the_shard_of_the_next_layer_is_noticed(store):
    key, other = (find(store.location, f"blocks.{layer}.hook_resid_post/c/0/0") for layer in (0, 1))
    damage(store.location, key, "swapped", other)
    with pytest.raises(DamagedError, match=re.escape(key)):
        store["stories"].select(hooks=HOOK, where="sequence = 0 and position = 3").to_numpy()


def test_a_shard_that_a_retried_writer_rounded_otherwise_is_accepted(store):
    selection = store["stories"].select(hooks=HOOK)
    again = selection.to_numpy() * np.float32(1.0005)
    array = find(store.location, f"{HOOK}/zarr.json").removesuffix("/zarr.json")
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{store.location}/{array}/"}}
    ts.open(spec).result().write(again).result()
    np.testing.assert_array_equal(selection.to_numpy(), again)


def test_a_narrow_query_reads_only_the_chunks_that_it_needs(tmp_path):
    values = random_rows(4096, 16)
    put(tmp_path, values, lengths=[8] * 512, shard_rows=1024)
    with counting_reads() as reads:
        store = ax.open_store(tmp_path)
        repr(store), len(store["made"]), store.info("made")
        assert not [key for key, _ in reads if key.startswith(("data/", "receipts/"))]
        selection = store["made[sequence in (3, 300)]"]
        np.testing.assert_array_equal(selection.to_numpy(), values[np.r_[24:32, 2400:2408]])
    chunk, index = 32 * 16 * 4 + 4, 32 * 16 + 4
    shards = [(key[-5:], size) for key, size in reads if ".zarr/" in key]
    assert shards == [("c/0/0", index), ("c/0/0", chunk), ("c/2/0", index), ("c/2/0", chunk)]
    assert [key[-6:] for key, _ in reads if key.startswith("receipts/")] == ["0.json", "2.json"]


def test_a_sample_of_all_rows_reads_no_table_but_the_index(tmp_path):
    made = put(tmp_path, random_rows(4096), shard_rows=1024)
    with counting_reads() as reads:
        made.select(sample=3).to_numpy()
    assert [key.split("/", 3)[3] for key, _ in reads if key.endswith(".parquet")] == ["index/parts.parquet"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_finite_float16_is_widened_exactly(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    widened = np.empty(len(halves), dtype)
    convert(halves, widened)
    assert widened.tobytes() == halves.astype(dtype).tobytes()


@pytest.mark.parametrize(("dtype", "shard_rows"), [("float16", 64), ("float32", 7)])
def test_zarr_reads_the_same_values_and_zeros_are_really_stored(tmp_path, dtype, shard_rows):
    values = random_rows(150, dtype=dtype)
    values[:70] = 0
    np.testing.assert_array_equal(put(tmp_path, values, shard_rows=shard_rows).to_numpy(dtype), values)
    array = zarr.open_array(ax.open_store(tmp_path).info("made").table.path[0], mode="r")
    np.testing.assert_array_equal(array[:], values)
    assert np.isnan(array.fill_value)


def test_a_million_rows_make_tens_of_files_a_hook(tmp_path):
    put(tmp_path, np.ones((1000, 1000, 1), np.float16))
    assert 10 < sum(path.is_file() for path in tmp_path.glob("data/*/*/*.zarr/**/*")) < 100
