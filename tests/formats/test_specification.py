"""docs/format.md, read as a specification and held against a new store and the kept ones."""

import base64
import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import google_crc32c
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import actstore as ax
from actstore import analyze
from actstore.errors import StorageError
from tests.store.made_up import HOOK, before_each_write, files, random_rows

PAGE = (Path(__file__).parents[2] / "docs/format.md").read_text()
KEPT = {"1.0.0": Path(__file__).parent / "1", "1.1": Path(__file__).parent / "1.1"}
PLACEHOLDERS = {"NAME": r"[\w.-]+", "HOOK": r"[\w.]+", "PART": r"\d{8}", "N": r"\d{8}"}
PLACEHOLDERS |= dict.fromkeys("DEAJ", "[0-9a-f]{16}")
RECORDS = {
    "actstore.json": "Store record",
    "catalog/*/dataset.json": "Dataset record",
    "catalog/*/*/*.json": "Extraction record",
    "catalog/*/*/*.annotation": "Annotation record",
    "receipts/*/*/*/*.json": "Receipt",
}
TABLES = {
    "vocabulary.parquet": "Vocabulary",
    "data/*/*/sequences/*.parquet": "Sequences",
    "data/*/*/rows/*.parquet": "Rows",
    "data/*/*/*.stats/**/*.parquet": "Statistics",
    "vectors/*.parquet": "Vector",
}


def table_under(heading, root=None):
    """The first two cells of each row of a table of the page, as far as they apply to that store."""
    section = PAGE.split(f"# {heading}\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \|(.*)", section, re.MULTILINE)
    later = {KEPT["1.0.0"]: ("*1.1*", "*2.0*"), KEPT["1.1"]: ("*2.0*",)}.get(root, ())
    return {name: second for name, second, rest in rows if not any(mark in second + rest for mark in later)}


def spelled(kind):
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return f"list of {kind.value_type}"
    return str(kind).removeprefix("large_")


@pytest.fixture(scope="module")
def new(tmp_path_factory, tiny, stories):
    """A store with an object of every kind."""
    folder = tmp_path_factory.mktemp("new") / "acts"
    for name, keep in {"stories": "all", "means": "mean", "lasts": "last", "summed": "stats"}.items():
        ax.extract_activations(folder, stories, name=name, model=tiny, keep=keep, shard_rows=256)
    ax.import_activations(folder, random_rows(40, 3), name="imported", hook=HOOK, model=tiny, shard_rows=128)

    def stop_at(pattern):
        keys = []

        def stop(key):
            keys.append(key)
            if any(re.search(pattern, one) for one in keys):
                raise StorageError("stopped")

        return stop

    fix = {"on": "document", "overwrite": True}
    with before_each_write(stop_at(".complete")), pytest.raises(StorageError):
        ax.extract_activations(folder, ["an elf"], name="unfinished", keep="stats")
    ax.annotate(folder, "stories", pd.DataFrame({"document": [1], "stars": [5]}), on="document")
    ax.annotate(folder, "stories", pd.DataFrame({"document": [0, 1], "genre": ["sports", "fantasy"]}), **fix)
    ax.annotate(
        folder, "stories+means", pd.DataFrame({"split": ["test"], "genre": ["fantasy"]}), **fix | {"on": "split"}
    )
    ax.annotate(folder, "stories", pd.DataFrame({"document": [2], "split": ["test"]}), **fix)
    ax.annotate(folder, "stories", drop="split")
    with before_each_write(stop_at(r"outcomes/\w+$")), pytest.raises(StorageError):
        ax.annotate(
            folder, "stories+means", pd.DataFrame({"genre": ["fantasy"], "split": ["x"]}), on="genre", overwrite=True
        )
    with before_each_write(stop_at("dataset.json")), pytest.raises(StorageError):
        ax.remove(folder, "imported")
    ax.open_store(folder).vectors["v"] = analyze.feature_vector(ax.open_store(folder)["stories"])
    shutil.rmtree(folder / "cache")
    return folder


def refuse(key):
    raise StorageError("read-only")


@pytest.fixture(params=["new", *KEPT])
def root(request):
    """Reading a kept store must not add an index or a cache to it."""
    with before_each_write(refuse) if request.param in KEPT else nullcontext():
        yield KEPT.get(request.param) or request.getfixturevalue("new")


def test_the_listed_keys_are_those_of_a_store(new):
    def pattern(key):
        return re.sub(r"\b[A-Z]+\b", lambda word: PLACEHOLDERS.get(word[0], r"(0|[1-9]\d*)"), re.escape(key))

    listed = list(table_under("Keys"))
    kinds = {
        key: [kind for kind in listed if re.fullmatch(pattern(kind), key)]
        for root in (new, *KEPT.values())
        for key in files(root)
    }
    assert [key for key, found in kinds.items() if len(found) != 1] == []
    assert {kinds[key][0] for key in files(new)} == set(listed)


@pytest.mark.parametrize("pattern", RECORDS)
def test_records_have_the_listed_fields(root, pattern):
    expected = (
        set() if root == KEPT["1.0.0"] and "annotation" in pattern else {tuple(table_under(RECORDS[pattern], root))}
    )
    assert {tuple(json.loads(path.read_text())) for path in root.glob(pattern)} == expected


def test_the_model_is_recorded_alike_in_the_store_and_in_a_vector(root):
    model = json.loads((root / "actstore.json").read_text())["model"]
    about = json.loads(pq.read_metadata(next(root.glob("vectors/*"))).metadata[b"actstore.vector"])
    assert (list(model), about["model"]) == (list(table_under("Model record", root)), model)
    assert [name for name in about if name != "decision"] == list(table_under("Vector record", root))
    assert set(about["terms"][0]) == set(table_under("Term", root))


@pytest.mark.parametrize("pattern", TABLES)
def test_tables_have_the_listed_columns_and_know_their_keys(root, pattern):
    paths = list(root.glob(pattern))
    assert paths
    for path in paths:
        key, listed = path.relative_to(root), list(table_under(TABLES[pattern], root).items())
        found = [(field.name, spelled(field.type)) for field in pq.read_schema(path)]
        theirs = []
        if TABLES[pattern] == "Sequences":
            record = json.loads((root / "catalog" / key.parts[1] / "dataset.json").read_text())
            lists = [*record.get("token_columns", []), *(["pooled"] if "where" in record["settings"] else [])]
            theirs = [*record["columns"], *(f"tokens:{name}" for name in lists)]
            theirs += ["actstore.input_row"] if record.get("input_rows") else []
        assert (found[: len(listed)], sorted(name for name, _ in found[len(listed) :])) == (listed, sorted(theirs))
        assert pq.read_metadata(path).metadata[b"actstore.key"] == key.as_posix().encode()
        if root != KEPT["1.0.0"]:
            seal, content = pq.read_metadata(path).metadata[b"actstore.seal"], path.read_bytes()
            assert seal == b"%016x%08x" % (len(content), google_crc32c.value(content.replace(seal, b"")))


def test_shards_and_receipts_can_be_rebuilt_byte_for_byte_from_the_description(root):
    def with_crc(content):
        return content + google_crc32c.value(content).to_bytes(4, "little")

    shards = list(root.glob("data/*/*/*.zarr/blocks.*/c/*/0"))
    assert len(shards) > 5
    for path in shards:
        _, name, d, group, hook, _, part, _ = path.relative_to(root).parts
        dataset = json.loads((root / "catalog" / name / "dataset.json").read_text())
        e, size = group.removesuffix(".zarr"), dataset["shard_rows"]
        step = json.loads((root / "catalog" / name / d / f"{e}.json").read_text())["chunk_rows"]
        receipt = json.loads((root / "receipts" / name / d / e / f"{part:0>8}.json").read_text())
        values = ax.open_store(root)[name].select(hooks=hook).to_numpy(dataset["dtype"])[int(part) * size :][:size]
        filled = np.concatenate([values, np.full((-len(values) % step, values.shape[1]), np.nan, values.dtype)])
        blocks = filled.reshape(-1, step, values.shape[1])
        chunks = [with_crc(block.tobytes()) for block in blocks]
        places = [(n * len(chunk), len(chunk)) for n, chunk in enumerate(chunks)]
        index = np.array(places + [(2**64 - 1,) * 2] * (size // step - len(chunks)), "<u8")
        assert path.read_bytes() == b"".join(chunks) + with_crc(index.tobytes())
        assert base64.b64decode(receipt["crcs"][hook]) == b"".join(chunk[-4:] for chunk in chunks)
        sums = np.nansum(blocks[:, :, :4], axis=1, dtype=np.float64).ravel()
        np.testing.assert_allclose(np.frombuffer(base64.b64decode(receipt["sums"][hook]), "<f4"), sums, rtol=1e-6)


@pytest.mark.parametrize("name", ["stories", "means", "lasts", "imported"])
def test_the_table_of_rows_is_what_a_selection_reports(root, name):
    table = pq.read_table(sorted(root.glob(f"data/{name}/*/rows/*.parquet"))).to_pydict()
    rows = ax.open_store(root)[name].rows
    assert table == {"row": list(range(len(rows))), **rows[["sequence", "position", "token_id"]].to_dict("list")}


def test_the_examples_read_what_actstore_reads(new, monkeypatch):
    monkeypatch.chdir(new.parent)
    found = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, found)
    stories = ax.open_store(new)["stories"].select(hooks=found["hook"])
    fantasy = stories.select(where="genre = 'fantasy' and position > 0")
    assert set(fantasy.rows.sequence) == {1, *range(2, 16, 2), *range(16, 24)}
    labelled = found["sequences"].order("sequence").df()
    assert (list(labelled.split), list(labelled.stars.fillna(0))) == (["train"] * 16 + ["test"] * 8, [0, 5] + [0] * 22)
    assert list(found["wanted"].token) == list(fantasy.rows.token)
    np.testing.assert_array_equal(found["values"], fantasy.to_numpy())
    np.testing.assert_allclose(found["mean"], stories.to_numpy("float64").mean(axis=0), atol=1e-12)
    np.testing.assert_array_equal(found["last"], stories.to_numpy()[-1])


def test_int8_decodes_with_zarr_alone(tmp_path, tiny, stories):
    ax.extract_activations(tmp_path, stories, name="a", model=tiny, hooks=HOOK, dtype="int8", shard_rows=256)
    found = {}
    exec(re.search(r"### int8.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], found)
    store = ax.open_store(tmp_path)
    np.testing.assert_allclose(found["decode"](store.info("a").table["path"][0]), store["a"].to_numpy(), atol=1e-5)
