"""`extract` without inputs, and texts that bring their own start token."""

import functools

import numpy as np
import pytest
import torch

import actstore as ax
from actstore.commands.table import COMMANDS
from actstore.errors import DamagedError, StorageError, UsageError
from tests import oracles
from tests.store.made_up import before_each_write, counting_reads, damage, files, find, put, random_rows

BOS, HOOK = "<|endoftext|>", "blocks.0.hook_mlp_out"
TEXTS = ["an elf", "a much longer text, over a shard", "b"]  # 42 rows


@pytest.fixture
def extract(tiny):
    how = {"name": "made", "model": tiny, "hooks": HOOK, "dtype": "float32", "shard_rows": 8}
    return lambda store, texts=TEXTS, **options: ax.extract_activations(store, texts, **how | options)


def cut_short(run, part=4):
    def watch(key):
        if key.startswith("receipts/") and int(key[-13:-5]) >= part:
            raise StorageError("injected")

    with before_each_write(watch), pytest.raises(StorageError, match="injected"):
        run()


def tables_read(reads):
    return {int(key[-16:-8]) for key, _ in reads if "/sequences/" in key}


@pytest.mark.parametrize("options", [{}, {"keep": "mean", "shard_rows": 1}, {"keep": "stats", "no_bos": True}])
def test_without_inputs_or_options_it_finishes_what_was_begun(tmp_path, extract, options):
    extract(tmp_path / "unbroken", **options)
    cut_short(lambda: extract(tmp_path / "acts", **options), part=1)
    (row,) = COMMANDS["extract"].run({"store": tmp_path / "acts", "name": "made"}).records()
    assert files(tmp_path / "acts") == files(tmp_path / "unbroken")
    assert (row["documents"], row["dropped_tokens"]) == (3, None)
    assert "nothing was run" in ax.extract_activations(tmp_path / "acts", name="made").notes[0]


@pytest.mark.parametrize("inputs", [None, TEXTS])
def test_resuming_reads_only_the_tables_that_the_unfinished_parts_need(tmp_path, extract, inputs):
    cut_short(lambda: extract(tmp_path, shard_rows=4), part=10)
    with counting_reads() as reads:
        extract(tmp_path, inputs, shard_rows=4)
    assert 10 in tables_read(reads) <= set(range(1, 11))


def test_hooks_and_layers_are_added_from_the_stored_tokens(tmp_path, extract, tiny):
    extract(tmp_path)
    before = files(tmp_path)
    assert f"  '{BOS}' 'a' 'n' ' ' 'e' 'l' 'f'" in ax.extract_activations(tmp_path, name="made", dry_run=True).notes
    assert files(tmp_path) == before
    ax.extract_activations(tmp_path, name="made", layers=1)
    assert ax.open_store(tmp_path)["made"].hooks == (HOOK, "blocks.1.hook_mlp_out")
    ax.extract_activations(tmp_path, name="made", hooks="resid", layers=1)
    made = ax.open_store(tmp_path)["made"]
    assert len(made.hooks) == 3
    for hook in made.hooks:
        values = made.select(hooks=hook, where="sequence = 1").to_numpy()
        assert oracles.row_error(values, oracles.rows(tiny, TEXTS, hook)[1]) < 1e-4


def test_the_loss_is_stored_with_the_hooks_or_added_later(tmp_path, extract, tiny):
    cut_short(lambda: extract(tmp_path / "at once", loss=True))
    ax.extract_activations(tmp_path / "at once", name="made")
    extract(tmp_path / "later")
    ax.extract_activations(tmp_path / "later", name="made", loss=True)
    expected = []
    for text in TEXTS:
        ids = torch.tensor(oracles.tokens(tiny, text))
        logits = oracles.load(tiny)[0](ids[None]).logits[0].detach()
        expected += [np.nan, *torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")]
    for store in (tmp_path / "at once", tmp_path / "later"):
        np.testing.assert_allclose(ax.open_store(store)["made"].rows.loss, expected, atol=1e-4)
        assert "nothing was run" in extract(store, loss=True).notes[0]
    with pytest.raises(UsageError, match="stores none"):
        extract(tmp_path / "stats", keep="stats", loss=True)


def test_an_option_that_contradicts_the_dataset_is_refused_even_if_it_is_the_default(tmp_path, extract, other_tiny):
    extract(tmp_path, {"text": TEXTS, "n": [1, 2, 3]}, keep="last", max_tokens=9)
    resume, before = functools.partial(ax.extract_activations, tmp_path, name="made"), files(tmp_path)
    for change, message in [
        ({"dtype": "float16"}, "`dtype` was 'float32' and is now 'float16'"),
        ({"keep": "all"}, "`keep` was 'last' and is now 'all'"),
        ({"max_tokens": 5}, "`max_tokens` was 9 and is now 5"),
        ({"no_bos": True}, "`no_bos` was not given"),
        ({"limit": 2}, "`limit` was not given"),
        ({"shard_rows": 4}, "`shard_rows` was 8"),
        ({"columns": "m"}, r"`columns` was \['n'\]"),
        ({"format": "csv"}, "nothing for `format` to read"),
        ({"model": other_tiny}, "Use another store"),
        ({"name": "maed"}, "no dataset 'maed' to resume.* Did you mean 'made'"),
    ]:
        with pytest.raises(UsageError, match=message):
            resume(**change)
    resume(keep="last", dtype="float32", max_tokens=9, columns="N")
    assert files(tmp_path) == before


def test_an_imported_dataset_has_no_tokens_to_resume_from(tmp_path):
    put(tmp_path, random_rows(3))
    with pytest.raises(UsageError, match="was imported, so it holds no tokens"):
        ax.extract_activations(tmp_path, name="made")


def test_a_damaged_table_of_an_unfinished_part_is_restored_from_the_inputs(tmp_path, extract):
    extract(tmp_path / "unbroken")
    cut_short(lambda: extract(tmp_path / "acts"))
    damage(tmp_path / "acts", find(tmp_path / "acts", "sequences/00000005.parquet"), "truncated")
    with pytest.raises(DamagedError, match="inputs"):
        extract(tmp_path / "acts", None)
    extract(tmp_path / "acts")
    assert files(tmp_path / "acts") == files(tmp_path / "unbroken")


def test_a_text_that_begins_with_the_bos_gets_no_second_one(tmp_path, extract):
    result = extract(tmp_path, [f"{BOS}ab", "ab", BOS])
    extract(tmp_path, ["ab"], name="framed", template=BOS + "{text}")
    store = ax.open_store(tmp_path)
    assert list(store["made"].rows.token) == [BOS, "a", "b", BOS, "a", "b", BOS]
    assert list(store["framed"].rows.token) == [BOS, "a", "b"]
    assert "Texts that already began with a start token, and so got no second one: 2." in result.notes
