"""Where `annotate` meets unions, types, copies, removals and vectors."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import actstore as ax
from actstore import analyze
from actstore.errors import UsageError
from actstore.storage import open_storage
from actstore.store.format.tables import write_table
from actstore.vectors import Origin
from tests.store.made_up import HOOK, before_each_write, damage, files, find, put, random_rows, stopped_at_each_write

LONG = [1234567890123456789 + n for n in range(4)]


def make(acts, name="a", seed=0, **columns):
    """Four sequences, in two parts."""
    return put(acts, random_rows(4, seed=seed), name, metadata=columns or None, shard_rows=2)


def column(acts, dataset, name):
    return [None if pd.isna(value) else value for value in ax.open_store(acts)[dataset].rows[name]]


def test_a_row_about_another_dataset_labels_nothing(tmp_path):
    make(tmp_path, "a", id=list("wxyz")), make(tmp_path, "b", id=list("wxyz"))
    table = pd.DataFrame({"dataset": ["b", "a[id != 'w']"], "sequence": [0, 1], "id": ["w", "x"], "new": [1, 2]})
    for on in ("sequence", "id"):
        result = ax.annotate(tmp_path, "a", table, on=on, columns="new", overwrite=True)
        assert (column(tmp_path, "a", "new"), result.records()[0]["unmatched"]) == ([None, 2, None, None], 1)
    with pytest.raises(UsageError, match=r"No key.*dataset 'b' and sequence 0"):
        ax.annotate(tmp_path, "a", table[:1], on="sequence", columns="new", overwrite=True)


def test_a_users_own_column_named_dataset_is_no_key(tmp_path):
    make(tmp_path, id=list("wxyz"), dataset=["imdb"] * 4)
    ax.annotate(tmp_path, "a", pd.DataFrame({"dataset": ["imdb"], "id": ["x"], "new": [2]}), on="id")
    assert column(tmp_path, "a", "new") == [None, 2, None, None]


def test_a_union_is_annotated_by_a_key_of_its_own_or_by_dataset_and_number(tmp_path):
    make(tmp_path, "a", id=[1, 2, 3, 4]), make(tmp_path, "b", id=["4", "5", "x", "y"]), make(tmp_path, "c")
    result = ax.annotate(tmp_path, "a+b+c", pd.DataFrame({"id": [4, 5, 6], "new": [7, 8, 9]}), on="id")
    assert result.records() == [{"column": "new", "matched": 2, "unmatched": 1}]
    assert [column(tmp_path, name, "new") for name in "abc"] == [[None] * 3 + [7], [7, 8, None, None], [None] * 4]
    table = pd.DataFrame({"sequence": [0, 1], "other": ["p", "q"]})
    with pytest.raises(UsageError, match="counts sequence from 0"):
        ax.annotate(tmp_path, "a+c", table, on="sequence")
    ax.annotate(tmp_path, "a+c", table.assign(dataset=["c", "a"]), on="sequence")
    assert column(tmp_path, "a+c", "other") == [None, "q", None, None, "p", None, None, None]


def test_a_union_changes_whole_or_not_at_all(place):
    make(place, "a", id=list("stuv"), old=[1] * 4), make(place, "b", id=list("wxyz"), old=[1] * 4)
    table = pd.DataFrame({"id": ["s", "z"], "old": [2, 3]})
    stops = 0
    for _ in stopped_at_each_write(lambda: ax.annotate(place, "a+b", table, on="id", overwrite=True)):
        stops += 1
        assert (column(place, "a+b", "old"), ax.verify(place).failed) == ([1] * 8, False)
    assert stops > 8
    assert (column(place, "a+b", "old"), ax.verify(place).failed) == ([2, *[1] * 6, 3], False)


def test_verify_tells_a_stopped_annotate_from_a_lost_outcome(tmp_path):
    make(tmp_path, "a", id=list("stuv")), make(tmp_path, "b", id=list("wxyz"))
    table = pd.DataFrame({"id": ["s", "z"], "new": [2, 3]})
    notes = set()
    for _ in stopped_at_each_write(lambda: ax.annotate(tmp_path, "a", table, on="id")):
        result = ax.verify(tmp_path)
        assert not result.failed
        notes.update(result.notes)
    assert "An annotate of a was stopped, or is still running. It has changed no label." in notes
    ax.annotate(tmp_path, "a+b", table, on="id", overwrite=True)
    damage(tmp_path, find(tmp_path, "outcomes/*"), "deleted")
    assert ["annotation of new is lost" in problem for problem in ax.verify(tmp_path).table.problem] == [True] * 2


def test_a_union_is_left_alone_if_its_last_dataset_refuses(tmp_path):
    make(tmp_path, "a", id=list("stuv"), old=[1] * 4), make(tmp_path, "b", id=list("wxyz"), old=[True] * 4)
    before = files(tmp_path)
    with pytest.raises(UsageError, match="In 'b', the column 'old' holds true and false"):
        ax.annotate(tmp_path, "a+b", pd.DataFrame({"id": ["s", "z"], "old": [2, 3]}), on="id", overwrite=True)
    assert files(tmp_path) == before


def test_an_annotation_that_overtakes_one_of_a_union_is_not_undone_by_it(tmp_path):
    make(tmp_path, "a", id=list("stuv")), make(tmp_path, "b", id=list("wxyz"))
    waiting = [pd.DataFrame({"id": ["t"], "new": [9]})]

    def overtake(key):
        if key.startswith("outcomes/") and waiting:
            ax.annotate(tmp_path, "a", waiting.pop(), on="id")

    with before_each_write(overtake), pytest.raises(UsageError, match="Another annotate wrote new"):
        ax.annotate(tmp_path, "a+b", pd.DataFrame({"id": ["s", "z"], "new": [2, 3]}), on="id")
    assert (column(tmp_path, "a+b", "new"), ax.verify(tmp_path).failed) == ([None, 9, *[None] * 6], False)


def test_drop_removes_an_added_column_and_undoes_corrections(tmp_path):
    make(tmp_path, genre=list("xxyy"))
    table = pd.DataFrame({"sequence": [0], "genre": ["y"], "new": [1], "kept": [2]})
    ax.annotate(tmp_path, "a", table, on="sequence", overwrite=True)
    assert analyze.cosine(ax.open_store(tmp_path)["a[genre = 'y']"]).table["rows"][0] == 3
    result = ax.annotate(tmp_path, "a", drop="NEW,genre")
    assert result.records() == [{"column": "new", "now": "removed"}, {"column": "genre", "now": "as it came"}]
    assert analyze.cosine(ax.open_store(tmp_path)["a[genre = 'y']"]).table["rows"][0] == 2
    assert ("new" in ax.open_store(tmp_path)["a"].columns, column(tmp_path, "a", "kept")[0]) == (False, 2)
    ax.annotate(tmp_path, "a", pd.DataFrame({"sequence": [1], "new": ["text"]}), on="sequence")
    assert (column(tmp_path, "a", "new"), ax.verify(tmp_path).failed) == ([None, "text", None, None], False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": "genre"}, "has not added or corrected 'genre'"),
        ({"drop": "genre", "on": "sequence", "overwrite": True}, "Leave out `on`, `overwrite`"),
        ({"drop": "genre", "table": "t.csv"}, "Leave out the table"),
        ({"on": "sequence"}, "needs a table"),
    ],
)
def test_drop_takes_only_what_annotate_wrote_and_no_other_option(tmp_path, options, message):
    make(tmp_path, genre=list("xxyy"))
    with pytest.raises(UsageError, match=message):
        ax.annotate(tmp_path, "a", **options)


def test_a_float_is_a_key_only_while_it_keeps_every_digit(tmp_path):
    make(tmp_path, id=[*LONG[:3], 7])
    with pytest.raises(UsageError, match="more digits than a float keeps"):
        ax.annotate(tmp_path, "a", pd.DataFrame({"id": [LONG[0], None], "new": [1, 2]}), on="id")
    ax.annotate(tmp_path, "a", pd.DataFrame({"id": [7.0, 7.5, None], "new": [1, 2, 3]}), on="id")
    ax.annotate(tmp_path, "a", pd.DataFrame({"id": [LONG[1]], "new": [4]}), on="id", overwrite=True)
    assert column(tmp_path, "a", "new") == [None, 4, None, 1]


def test_a_correction_rounds_no_id(tmp_path):
    make(tmp_path, id=LONG)

    def correct(*ids):
        table = pd.DataFrame({"sequence": range(len(ids)), "id": ids})
        ax.annotate(tmp_path, "a", table, on="sequence", overwrite=True)

    correct(7.0, None)
    for ids, message in [((7.5,), "would lose digits"), ((LONG[0], None), "has lost digits")]:
        with pytest.raises(UsageError, match=message):
            correct(*ids)
    assert column(tmp_path, "a", "id") == [7, None, *LONG[2:]]


def test_an_empty_column_has_no_type(tmp_path):
    make(tmp_path, "a", rating=[3, 4, 10, 2]), make(tmp_path, "b", rating=[None] * 4)
    for where in ("rating >= 4", "rating >= '4'"):
        assert len(ax.open_store(tmp_path)[f"b[{where}]"]) == 0
        assert column(tmp_path, f"b+a[{where}]", "rating") == [4, 10]
    ax.annotate(tmp_path, "b", pd.DataFrame({"sequence": [1], "rating": [10]}), on="sequence", overwrite=True)
    ax.annotate(tmp_path, "a", pd.DataFrame({"sequence": [1], "rating": [None]}), on="sequence", overwrite=True)
    assert column(tmp_path, "a+b[rating > 9]", "rating") == [10, 10]
    ax.annotate(tmp_path, "b", pd.DataFrame({"sequence": [1], "rating": [None]}), on="sequence", overwrite=True)
    assert len(ax.open_store(tmp_path)["b[rating != 'x']"]) == 0


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ([True, False] * 2, [1, 0] * 2, "a has true and false; b has whole numbers"),
        ([1, 2, 3, 10], list("wxyz"), "a has whole numbers; b has text"),
        (LONG, [0.5] * 4, f"such as {LONG[0]}, which would lose digits"),
    ],
)
def test_a_column_whose_types_cannot_be_joined_is_refused_wherever_it_is_read(tmp_path, one, other, message):
    make(tmp_path / "acts", "a", label=one), make(tmp_path / "acts", "b", 1, label=other)
    union = ax.open_store(tmp_path / "acts")["a+b"]
    for read in (
        lambda: union.rows,
        lambda: union.select(where="label IS NULL"),
        lambda: ax.probe(union, label="label"),
        lambda: ax.copy(union, tmp_path / "copy"),
    ):
        with pytest.raises(UsageError, match=message):
            read()
    np.testing.assert_array_equal(union.to_numpy(), np.concatenate([random_rows(4), random_rows(4, seed=1)]))


@pytest.mark.parametrize("as_before", [False, True])
def test_a_token_column_named_pooled_moves_no_position(tmp_path, tiny, as_before):
    acts = tmp_path / "acts"
    ax.extract_activations(acts, ["abc", "de"], name="a", model=tiny, hooks=HOOK, keep="last", where="from_end = 1")
    table = pd.DataFrame({"sequence": [0, 0, 1], "position": [1, 2, 2], "pooled": [True, False, True]})
    ax.annotate(acts, "a", table, on="sequence,position")
    if as_before:  # as 1.1.0 stored it
        key, record = find(acts, "annotations/*/*.parquet"), acts / find(acts, "*.annotation")
        write_table(open_storage(acts), key, pq.read_table(acts / key).rename_columns(["sequence", "tokens:pooled"]))
        record.write_text(json.dumps(dict(list(json.loads(record.read_text()).items())[:5])))
    assert (column(acts, "a", "position"), column(acts, "a", "pooled")) == ([2, 1], [False, None])


def test_a_long_value_of_many_sequences_is_held_once(tmp_path):
    put(tmp_path, random_rows(5000, 1), metadata={"book": [0, 1] * 2500})
    table, pool = pd.DataFrame({"book": [0, 1], "notes": ["x" * 10_000, "y"]}), pa.default_memory_pool()
    pa.set_memory_pool(watched := pa.proxy_memory_pool(pool))
    try:
        ax.annotate(tmp_path, "made", table, on="book")
    finally:
        pa.set_memory_pool(pool)
        KEPT_POOLS.append(watched)
    assert watched.max_memory() < 8e6  # a copy for each sequence takes 25 MB
    assert column(tmp_path, "made[sequence >= 4998]", "notes") == ["x" * 10_000, "y"]


KEPT_POOLS = []  # a pool must outlive whatever it has allocated


def test_nothing_of_a_removed_dataset_returns(tmp_path):
    def labelled():
        make(tmp_path, label=[0] * 4)
        for value in (1, 2):
            ax.annotate(tmp_path, "a", pd.DataFrame({"sequence": [0], "label": [value]}), on="sequence", overwrite=True)

    labelled()
    seen = set()
    for _ in stopped_at_each_write(lambda: ax.remove(tmp_path, "a")):
        is_gone = "a" not in ax.open_store(tmp_path)
        assert ["removal was stopped" in problem for problem in ax.verify(tmp_path).table.problem] == [True] * is_gone
        assert make(tmp_path, label=[0] * 4).rows.label[0] == (0 if is_gone else 2)
        seen.add(is_gone)
        labelled()
    assert (seen, list(files(tmp_path))) == ({False, True}, ["actstore.json"])


def test_labels_and_hooks_that_lost_their_records_are_reported_until_their_commands_run_again(tmp_path):
    table = pd.DataFrame({"sequence": [0], "label": [1]})
    make(tmp_path, label=[0] * 4)
    before = set(files(tmp_path))
    put(tmp_path, random_rows(4), "a", "hook_embed", metadata={"label": [0] * 4})
    ax.annotate(tmp_path, "a", table, on="sequence", overwrite=True)
    whole = files(tmp_path)
    for key in whole.keys() - before:
        if key.startswith("catalog/"):
            damage(tmp_path, key, "deleted")
    problems = sorted(problem.split(" holds ")[1][:27] for problem in ax.verify(tmp_path, repair=True).table.problem)
    assert problems == ["labels that no record names", "values that no record names"]
    put(tmp_path, random_rows(4), "a", "hook_embed", metadata={"label": [0] * 4})
    ax.annotate(tmp_path, "a", table, on="sequence", overwrite=True)
    assert (files(tmp_path), ax.verify(tmp_path).failed) == (whole, False)


def test_an_interrupted_annotate_leaves_no_file(tmp_path):
    make(tmp_path)
    before = files(tmp_path)

    def interrupt(key):
        if key.endswith(".annotation"):
            raise KeyboardInterrupt

    with before_each_write(interrupt), pytest.raises(KeyboardInterrupt):
        ax.annotate(tmp_path, "a", pd.DataFrame({"sequence": [0], "label": [1]}), on="sequence")
    assert files(tmp_path) == before


def test_of_two_vectors_under_one_name_one_is_refused(tmp_path):
    store = ax.open_store(make(tmp_path).union.storage.location)
    first, second = (ax.Vector({HOOK: np.full(6, value)}, store.model) for value in (1.0, 2.0))
    waiting = [first]

    def overtake(key):
        if waiting:
            store.vectors["v"] = waiting.pop()

    with before_each_write(overtake), pytest.raises(UsageError, match="another vector named 'v'"):
        store.vectors["v"] = second
    assert list(store.vectors["v"][HOOK]) == [1] * 6


def test_a_table_that_counts_the_rows_of_the_input_labels_the_right_texts(tmp_path, tiny):
    acts, corpus = tmp_path / "acts", tmp_path / "corpus.csv"
    corpus.write_text("text,genre\nelf,x\n,x\ngoal,y\nspell,x\n")
    ax.extract_activations(acts, corpus, name="a", model=tiny, hooks=HOOK, keep="last")
    ax.copy(ax.open_store(acts)["a[genre = 'x']"], acts, name="b")
    table = pd.DataFrame({"input_row": range(4), "new": ["elf", "blank", "goal", "spell"]})
    with pytest.raises(UsageError, match="has 3 documents, from 4 rows of input"):
        ax.annotate(acts, "a", table.rename(columns={"input_row": "document"}), on="document")
    for name, texts in {"a": ["elf", "goal", "spell"], "b": ["elf", "spell"]}.items():
        ax.annotate(acts, name, table, on="input_row")
        assert column(acts, name, "new") == column(acts, name, "text") == texts


def test_a_vector_finds_its_rows_by_the_very_labels_that_it_read(tmp_path):
    def label(*labels):
        ax.annotate(tmp_path, "a", pd.DataFrame({"sequence": range(4), "label": labels}), on="sequence", overwrite=True)

    def found():
        rows = ax.open_store(tmp_path).rows_of(origin)
        return rows if rows is None else list(rows.rows.sequence)

    make(tmp_path, label=[1] * 4), label(1, 0, 0, 1)
    origin = Origin.model_validate(analyze.feature_vector(ax.open_store(tmp_path)["a[label = 1]"]).terms[0])
    damage(tmp_path, find(tmp_path, "annotations/*/*1.parquet"), "flipped")
    label(0, 1, 1, 1)
    assert found() is None
    label(1, 0, 0, 1)
    assert found() == [0, 3]
    ax.remove(tmp_path, "a"), make(tmp_path, label=[1] * 4)
    assert found() is None
    label(0, 1, 1, 0)
    assert found() is None
    label(1, 0, 0, 1), label(0, 0, 0, 1)
    assert found() == [0, 3]
    ax.remove(tmp_path, "a"), make(tmp_path, seed=1, label=[1] * 4), label(1, 0, 0, 1)
    assert found() is None


def test_a_name_that_the_store_uses_gets_the_prefix_that_it_gets_in_an_input(tmp_path):
    make(tmp_path, token_count=[5] * 4, document=[3, 2, 1, 0])
    table = pd.DataFrame({"sequence": [0], "token_count": [6], "tokens:x": [7], "text": ["t"]})
    with pytest.raises(UsageError, match="text is built in"):
        ax.annotate(tmp_path, "a", table, on="sequence", columns="text,input_token_count", overwrite=True)
    ax.annotate(tmp_path, "a", table, on="sequence", overwrite=True)
    assert (column(tmp_path, "a", "input_token_count"), column(tmp_path, "a", "input_tokens:x")[0]) == ([6, 5, 5, 5], 7)
    with pytest.raises(UsageError, match="had its own column document"):
        ax.annotate(tmp_path, "a", pd.DataFrame({"document": [3], "new": [1]}), on="document")
