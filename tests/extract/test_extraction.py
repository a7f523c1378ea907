import numpy as np
import pandas as pd
import pytest
import torch
import zarr
from safetensors.torch import load_file, save_file

import actstore as ax
from actstore.errors import IncompleteError, UsageError
from actstore.runtime.bars import listener
from actstore.store.format.summaries import stored_summary
from tests import oracles
from tests.conftest import save_tiny_model
from tests.store.made_up import before_each_write, files

HOOK = "blocks.1.hook_resid_post"
BOS = "<|endoftext|>"
LONG = "".join(f"{number}," for number in range(100, 140))  # 160 tokens, where the context is 64


@pytest.fixture
def extract(tmp_path, tiny):
    """Extracts one hook, and gives the dataset and the summary."""

    def extract(inputs, name="texts", **options):
        options = {"model": tiny, "hooks": HOOK, "dtype": "float32"} | options
        (summary,) = ax.extract_activations(tmp_path / "acts", inputs, name=name, **options).records()
        return ax.open_store(tmp_path / "acts")[name], summary

    return extract


def spelled(selection):
    return list(selection.rows.groupby("sequence").token.sum())


def assert_rows(selection, expected):
    values, expected = selection.to_numpy(), np.vstack(expected)
    assert values.shape == expected.shape
    assert oracles.row_error(values, expected) < 1e-4


@pytest.mark.parametrize("shard_rows", [5, 32, None])
def test_a_texts_rows_are_its_own_whatever_its_neighbours_and_the_shards(extract, tiny, shard_rows):
    texts = ["a", LONG[:63], "an elf", "a", f"x{BOS}y"]
    for name, order in [("forward", texts), ("backward", texts[::-1])]:
        dataset, _ = extract(order, name, shard_rows=shard_rows)
        expected = oracles.rows(tiny, order, HOOK)
        assert_rows(dataset, expected)
        assert_rows(dataset.select(pool="last"), [rows[-1] for rows in expected])


def test_the_default_is_the_raw_residual_stream_in_float16(tmp_path, tiny):
    ax.extract_activations(tmp_path, ["an elf"], name="texts", model=tiny)
    expected = oracles.activations(tiny, oracles.tokens(tiny, "an elf"))
    lines = ax.open_store(tmp_path).info("texts").records()
    assert [line["hook"] for line in lines] == ["blocks.0.hook_resid_pre", "blocks.0.hook_resid_post", HOOK]
    for line in lines:
        values = zarr.open_array(line["path"], mode="r")[:]
        assert values.dtype == np.float16
        assert oracles.row_error(values, expected[line["hook"]]) < 1e-3


def test_there_is_one_bos_or_none_and_a_literal_one_is_a_token(extract, tiny):
    assert list(extract([f"a{BOS}b"])[0].rows.token) == [BOS, "a", BOS, "b"]
    bare, _ = extract(["an elf"], "bare", no_bos=True)
    assert spelled(bare) == ["an elf"]
    assert_rows(bare, oracles.rows(tiny, ["an elf"], HOOK, bos=False))
    ids, _ = extract([oracles.tokens(tiny, "ab", bos) for bos in (True, False)], "ids")
    assert (spelled(ids), set(ids.rows.text)) == ([f"{BOS}ab"] * 2, {"ab"})


def test_a_tokenizer_that_adds_its_own_bos_gives_no_second_one(extract, tmp_path):
    from tokenizers import Tokenizer, processors

    model = save_tiny_model(tmp_path / "model")
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 256)])
    tokenizer.save(f"{model}/tokenizer.json")
    assert spelled(extract(["ab"], model=model)[0]) == [f"{BOS}ab"]
    assert spelled(extract(["ab"], "bare", model=model, no_bos=True)[0]) == ["ab"]


@pytest.mark.parametrize(
    ("options", "starts", "room", "counts"),
    [
        ({}, [0, 63, 126], 63, {"split_texts": 1, "dropped_tokens": 0}),
        ({"no_bos": True}, [0, 64, 128], 64, {"split_texts": 1, "dropped_tokens": 0}),
        ({"max_tokens": 11}, [0], 10, {"cut_texts": 1, "dropped_tokens": 150}),
        ({"window": 51}, [0, 50, 100], 50, {"short_texts": 1, "cut_texts": 1, "dropped_tokens": 12}),
        ({"window": 11, "windows_per_text": 3}, [0, 75, 150], 10, {"short_texts": 1, "dropped_tokens": 132}),
    ],
)
def test_a_long_text_loses_and_repeats_only_what_was_asked_and_counted(extract, tiny, options, starts, room, counts):
    dataset, summary = extract([LONG, "", "ab"], **options)
    texts = [LONG[start : start + room] for start in starts] + ["ab"] * ("window" not in options)
    bos = "no_bos" not in options
    assert spelled(dataset) == [BOS * bos + text for text in texts]
    last = dataset.select(pool="last").rows
    assert (list(last.text), list(last.document)) == (texts, [int(text == "ab") for text in texts])
    assert_rows(dataset, oracles.rows(tiny, texts, HOOK, bos))
    assert summary | counts | {"empty_texts": 1, "sequences": len(texts), "rows": len(dataset)} == summary


def test_the_pieces_of_a_text_join_up_even_when_a_character_is_cut(extract):
    text = "né 🙂" * 30
    assert "".join(extract([text])[0].select(pool="last").rows.text) == text


@pytest.mark.parametrize(("keep", "keep_first"), [("last", False), ("mean", False), ("mean", True)])
def test_keep_stores_a_row_a_sequence(extract, tiny, stories, keep, keep_first):
    dataset, summary = extract(stories, keep=keep, keep_first=keep_first, shard_rows=7)
    rows = oracles.rows(tiny, stories.text, HOOK)
    expected = [own[-1] if keep == "last" else own[not keep_first :].mean(axis=0) for own in rows]
    assert summary["rows"] == 24
    assert_rows(dataset, expected)
    assert_rows(dataset.select(where="genre = 'sports'", pool=keep), expected[1::2])
    assert list(dataset.rows.token.fillna("")) == [text[-1] * (keep == "last") for text in stories.text]
    with pytest.raises(UsageError, match="keep='all'"):
        dataset.select(pool="mean" if keep == "last" else "last")


def test_keep_stats_stores_the_moments_and_refuses_what_needs_rows(extract, tiny, stories):
    dataset, _ = extract(stories, keep="stats", shard_rows=100)
    for keep_first in (False, True):
        rows = np.vstack([own[not keep_first :] for own in oracles.rows(tiny, stories.text, HOOK)])
        summary = stored_summary(dataset.union.first, HOOK, keep_first)
        assert summary.moments.count == len(rows)
        assert oracles.row_error(summary.moments.gram, rows.T @ rows) < 1e-4
        assert oracles.row_error(summary.units.total, (rows.T / np.linalg.norm(rows, axis=1)).sum(axis=1)) < 1e-4
    for ask in (dataset.to_numpy, lambda: dataset.rows, lambda: dataset.batches(4), lambda: dataset.select(sample=3)):
        with pytest.raises(UsageError, match="`keep='stats'`, and this needs rows"):
            ask()


def test_a_template_is_filled_from_the_columns_and_nothing_else(extract):
    table = pd.DataFrame({"text": ["{who}", "b"], "who": ["me", None]})
    assert spelled(extract(table, template="{who}: {text} {{x}}", no_bos=True)[0]) == ["me: {who} {x}", ": b {x}"]


def test_limit_counts_texts_and_clashing_columns_are_renamed(extract):
    table = pd.DataFrame({"text": ["a", " ", "b", "c"], "position": [1, 2, 3, 4], "Token": list("wxyz")})
    rows = extract(table, limit=2)[0].select(pool="last").rows
    assert rows[["token", "position", "input_position", "input_Token"]].to_numpy().tolist() == [
        ["a", 1, 1, "w"],
        ["b", 1, 3, "y"],
    ]


def test_a_dry_run_shows_tokens_rows_and_bytes_and_writes_nothing(tmp_path, tiny):
    result = ax.extract_activations(tmp_path / "acts", ["a b", LONG], name="texts", model=tiny, dry_run=True)
    assert result.table[["sequences", "rows", "bytes"]].to_numpy().tolist() == [[4, 167, 167 * 32 * 2 * 3]]
    assert f"  '{BOS}' 'a' ' ' 'b'" in result.notes
    assert "It needs 32.1 kB." in result.notes
    assert not (tmp_path / "acts").exists()


def test_progress_is_shown_while_the_input_is_still_being_read(tmp_path, tiny):
    seen = []

    def texts():
        yield from ["a"] * 2500
        assert seen[-1] == ("Reading", 2000)

    token = listener.set(lambda label, bar: seen.append((label, bar["n"])))
    try:
        ax.extract_activations(tmp_path, texts(), name="texts", model=tiny, dry_run=True)
    finally:
        listener.reset(token)
    assert seen[-1] == ("Tokenising", 2500)


def test_a_value_too_large_for_float16_is_an_error_that_names_the_hook(extract, tmp_path):
    model = save_tiny_model(tmp_path / "model")
    weights = load_file(f"{model}/model.safetensors")
    weights["transformer.h.1.mlp.c_proj.bias"] = torch.full((32,), 1e5)
    save_file(weights, f"{model}/model.safetensors")
    with pytest.raises(UsageError, match=f"{HOOK} has a value that float16 cannot hold.*dtype='auto'"):
        extract(["ab"], model=model, hooks="resid", dtype="float16")
    with pytest.raises(IncompleteError):
        ax.open_store(tmp_path / "acts")["texts"].select(hooks=HOOK).to_numpy()
    assert extract(["ab"], "wide", model=model)[0].to_numpy().min() > 9e4


def test_more_hooks_are_added_without_touching_those_that_are_there(store, tiny, stories):
    before, written = files(store.location), []
    with before_each_write(written.append):
        ax.extract_activations(store.location, stories, name="stories", hooks="resid_pre,mlp_out", dtype="float32")
    assert not [key for key in written if "resid" in key]
    assert before.items() < files(store.location).items()
    assert len(store["stories"].hooks) == 5
    added = "blocks.1.hook_mlp_out"
    assert_rows(store["stories"].select(hooks=added), oracles.rows(tiny, stories.text, added))


def test_the_same_texts_from_another_file_run_nothing(store, stories, tmp_path):
    before = files(store.location)
    stories.to_csv(tmp_path / "again.csv", index=False)
    result = ax.extract_activations(store.location, tmp_path / "again.csv", name="stories", dtype="float32")
    assert "nothing was run" in result.notes[0]
    assert files(store.location) == before


def test_other_texts_or_settings_under_a_name_are_refused_naming_the_difference(store, stories, other_tiny):
    before = files(store.location)
    for change, message in [
        ({"inputs": stories[:20]}, "it has 24 texts, and the input has 20"),
        ({"inputs": stories[::-1]}, "the texts differ in wording or order"),
        ({"inputs": stories.assign(text=stories.text.str.replace("elf", "elk"))}, "the texts differ"),
        ({"inputs": stories.assign(split="test")}, "the columns differ: split"),
        ({"columns": "split"}, "the columns differ: genre"),
        ({"dtype": "float16"}, "`dtype` was 'float32' and is now 'float16'"),
        ({"precision": "fast"}, "`precision` was 'exact' and is now 'fast'"),
        ({"keep": "last"}, "`keep` was 'all' and is now 'last'"),
        ({"no_bos": True}, "`no_bos` was not given and is now given"),
        ({"template": "{text}."}, "`template` was not given"),
        ({"max_tokens": 5}, "`max_tokens` was not given and is now 5"),
        ({"limit": 3}, "`limit` was not given and is now 3"),
        ({"shard_rows": 64}, "`shard_rows` was 256 and is now 64"),
        ({"model": other_tiny}, f"not of {other_tiny}. Use another store"),
    ]:
        with pytest.raises(UsageError, match=message):
            ax.extract_activations(
                store.location, **{"inputs": stories, "name": "stories", "dtype": "float32"} | change
            )
    assert files(store.location) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "/no/such/model"}, "Cannot find the model"),
        ({"hooks": "blocks.2.hook_resid_post"}, "has no hook"),
        ({"layers": "1-5"}, "has no layer 2-5"),
        ({"text_column": "txet"}, "txet"),
        ({"columns": "gnre"}, "gnre"),
        ({"inputs": "absent.csv"}, r"absent\.csv"),
        ({"inputs": "empty.txt"}, r"empty\.txt"),
        ({"inputs": [" ", ""]}, "no text"),
        ({"inputs": [[1, 257]]}, "from 0 to 256"),
        ({"inputs": iter(["a"] * 1500 + [3])}, "must be a string"),
        ({"name": "a/b"}, "cannot name a dataset"),
        ({"template": "{gnre} {text}"}, "Did you mean 'genre'"),
        ({"template": "no place"}, r"Put \{text\} in it"),
        ({"window": 65}, "past the context"),
        ({"window": 64}, "Use a shorter `window`"),
        ({"windows_per_text": 2}, "Add `window"),
        ({"max_tokens": 1}, "BOS alone"),
        ({"keep_first": True}, "keep='mean'"),
        ({"shard_rows": 10**9}, "`shard_rows=1000000000` is too large. The limit is 268,435,456"),
        ({"inputs": [[1]], "template": "{text}"}, "a template needs texts"),
        ({"inputs": [[10**30]]}, "a list of token ids"),
        ({"header": "a,b"}, "no input is one"),
        ({"inputs": None}, "No inputs were given, and .* has no dataset 'stories'"),
        ({"limit": 0}, "`limit`"),
    ],
)
def test_a_mistake_is_a_short_message_and_leaves_nothing(tmp_path, monkeypatch, tiny, stories, change, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    with pytest.raises(UsageError, match=message) as refusal:
        ax.extract_activations("acts", **{"inputs": stories, "name": "stories", "model": tiny} | change)
    assert len(str(refusal.value)) < 450
    assert not (tmp_path / "acts").exists()
