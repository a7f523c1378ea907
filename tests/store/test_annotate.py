import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import actstore as ax
from actstore import analyze
from actstore.errors import DamagedError, UsageError
from tests.store.made_up import (
    HOOK,
    before_each_write,
    counting_reads,
    damage,
    files,
    find,
    put,
    random_rows,
    stopped_at_each_write,
)

LENGTHS = [3, 40, 2, 5, 1, 9]
IDS = ["007", "7", "b", "c", "d", "e"]


def make(place):
    metadata = pd.DataFrame({"id": IDS, "genre": ["x", "y"] * 3})
    return put(place, random_rows(sum(LENGTHS)), lengths=LENGTHS, metadata=metadata, shard_rows=16)


def column(place, name):
    rows = ax.open_store(place)["made"].rows.drop_duplicates("sequence")
    return [None if pd.isna(value) else value for value in rows[name]]


@pytest.fixture
def acts(tmp_path):
    make(tmp_path / "acts")
    return tmp_path / "acts"


def test_a_column_is_added_by_key_and_the_keys_that_did_not_match_are_reported(place, tmp_path):
    make(place)
    (tmp_path / "t.csv").write_text("ID,stars,text\ne,5,ignored\n007,1,\nzz,2,\nb,,\n7,3,\n7,3,\n")
    result = ax.annotate(place, "made", tmp_path / "t.csv", on="id")
    assert result.records() == [{"column": "stars", "matched": 4, "unmatched": 1}]
    assert ["left out: text" in result.notes[0], "id 'zz'" in result.notes[1], "4 of the 6" in result.notes[2]] == [
        True
    ] * 3
    assert column(place, "stars") == [1, 3, None, None, None, 5]
    assert len(ax.open_store(place)["made[stars > 2]"]) == 49
    assert not ax.verify(place).failed


def test_one_key_can_label_many_texts(acts):
    ax.annotate(acts, "made", pd.DataFrame({"genre": ["y", "x"], "long": ["why", "ex"]}), on="genre")
    assert column(acts, "long") == ["ex", "why"] * 3


def test_a_correction_changes_the_named_rows_alone(acts):
    fix = pd.DataFrame({"document": [1], "Genre": ["z"]})
    with pytest.raises(UsageError, match=r"already has genre\. Pass `overwrite=True`"):
        ax.annotate(acts, "made", fix, on="document")
    ax.annotate(acts, "made", fix, on="document", overwrite=True)
    assert column(acts, "genre") == ["x", "z", "x", "y", "x", "y"]
    ax.annotate(acts, "made", pd.DataFrame({"sequence": range(6), "genre": range(6)}), on="sequence", overwrite=True)
    assert column(acts, "genre") == list(range(6))
    make(acts)  # the first command is still recognised, and undoes nothing
    assert len(ax.open_store(acts)["made[genre = 1]"]) == 40


@settings(max_examples=8)
@given(edits=st.lists(st.dictionaries(st.tuples(st.integers(0, 6), st.integers(-1, 6)), st.integers(0, 9)), max_size=2))
def test_token_labels_equal_a_dictionary_that_is_updated(tmp_path_factory, edits):
    make(acts := tmp_path_factory.mktemp("acts"))
    known, tokens = {}, [(s, p) for s, length in enumerate(LENGTHS) for p in range(length)]
    for edit in ({(1, 39): 4}, *edits):
        edit = {(0, 0): 1, **edit}
        table = pd.DataFrame([(*key, tag) for key, tag in edit.items()], columns=["sequence", "position", "tag"])
        (line,) = ax.annotate(acts, "made", table, on="sequence,position", overwrite=True).records()
        assert (line["matched"], line["unmatched"]) == (len(edit.keys() & tokens), len(edit.keys() - set(tokens)))
        known |= edit
    made = ax.open_store(acts)["made"]
    assert list(made.rows.tag) == [known.get(token) for token in tokens]
    assert len(made.select(where="tag = 4")) == sum(known.get(token) == 4 for token in tokens)


@pytest.mark.parametrize(
    ("table", "on", "message"),
    [
        ({"id": ["b", "b"], "new": [1, 2]}, "id", "ambiguous.*id 'b'"),
        ({"genre": ["x"], "position": [1], "new": [1]}, "genre,position", "ambiguous.*several sequences"),
        ({"id": ["q"], "new": [1]}, "id", "No key.*The table has id 'q'. The dataset has id '007'"),
        ({"idd": ["b"], "new": [1]}, "id", "The table has no column 'id'.*Did you mean 'idd'"),
        ({"key": ["b"], "new": [1]}, "key", "'made' has no column 'key'"),
        ({"position": [1], "new": [1]}, "position", "do not say which text"),
        ({"id": ["b"], "text": ["new"]}, "id", "no column besides its keys but text"),
        ({"id": ["b"], "position": [0.5], "new": [1]}, "id,position", "whole numbers"),
        ({"id": ["b"], "position": [1], "genre": ["z"]}, "id,position", "a value for each sequence"),
        ({"id": ["b"], "genre": [0.5]}, "id", "holds text.*only some"),
    ],
)
def test_a_table_that_cannot_be_matched_is_refused_and_changes_nothing(acts, table, on, message):
    before = files(acts)
    with pytest.raises(UsageError, match=message):
        ax.annotate(acts, "made", pd.DataFrame(table), on=on, overwrite=True)
    assert files(acts) == before


def test_names_and_values_are_never_sql(acts):
    name = 'x"); DROP TABLE stored; --'
    ax.annotate(acts, "made", pd.DataFrame({"id": ["b", "'; --"], name: ["'", "x"]}), on="id")
    assert column(acts, name) == [None, None, "'", None, None, None]


def test_a_stop_before_any_write_leaves_the_old_columns_whole(acts):
    table = pd.DataFrame({"id": IDS, "genre": list("abcdef"), "new": range(6)})
    stops = 0
    for _ in stopped_at_each_write(lambda: ax.annotate(acts, "made", table, on="id", overwrite=True)):
        assert (column(acts, "genre"), "new" in ax.open_store(acts)["made"].columns) == (["x", "y"] * 3, False)
        stops += 1
    assert stops > 4
    assert (column(acts, "genre"), column(acts, "new"), ax.verify(acts).failed) == (
        list("abcdef"),
        list(range(6)),
        False,
    )


@pytest.mark.parametrize(("other", "columns"), [("second", {"first": 1, "second": 2}), ("First", {"First": 2})])
def test_two_annotations_at_once_both_count_unless_they_write_one_column(acts, other, columns):
    waiting = [other]

    def overtake(key):
        if key.endswith(".annotation") and waiting:
            ax.annotate(acts, "made", pd.DataFrame({"id": ["007"], waiting.pop(): [2]}), on="id")

    with before_each_write(overtake):
        try:
            ax.annotate(acts, "made", pd.DataFrame({"id": ["007"], "first": [1]}), on="id")
        except UsageError as error:
            waiting.append(str(error))
    assert [message[:28] for message in waiting] == ["Another annotate wrote First"] * (other == "First")
    assert {name: column(acts, name)[0] for name in columns} == columns


def test_no_cached_result_of_old_labels_is_served_and_others_still_are(acts):
    def mean(name):
        return analyze.feature_vector(ax.open_store(acts)[name].select(keep_first=True))[HOOK]

    mean("made"), mean("made[genre = 'x']"), mean("made[id = '7']")
    ax.annotate(acts, "made", pd.DataFrame({"id": ["b", "d"], "genre": "y"}), on="id", overwrite=True)
    np.testing.assert_allclose(mean("made[genre = 'x']"), random_rows(60)[:3].mean(axis=0), atol=1e-6)
    with counting_reads() as reads:
        mean("made"), mean("made[id = '7']")
    assert not [key for key, _ in reads if ".zarr" in key]


def test_a_vector_is_known_by_the_labels_that_it_was_made_from(store):
    vector = analyze.feature_vector(store["stories[split = 'train']"])
    swapped = pd.DataFrame({"document": range(24), "split": ["test"] * 16 + ["train"] * 8})
    ax.annotate(store.location, "stories", swapped, on="document", overwrite=True)
    assert ax.classify(vector, store["stories[split = 'test']"], layers=1).table["seen"].all()


def test_a_damaged_annotation_is_noticed_and_a_whole_table_mends_it(acts):
    table = pd.DataFrame({"id": IDS, "new": range(6)})
    ax.annotate(acts, "made", table, on="id")
    damage(acts, key := find(acts, "annotations/*/00000000.parquet"), "flipped")
    with pytest.raises(DamagedError, match="annotate again"):
        column(acts, "new")
    assert [key in problem for problem in ax.verify(acts).table.problem] == [True]
    ax.annotate(acts, "made", table, on="id", overwrite=True)
    assert (column(acts, "new"), ax.verify(acts).failed) == (list(range(6)), False)


def test_a_column_of_numbers_that_has_to_stay_text_is_pointed_out(acts, tmp_path):
    (tmp_path / "t.csv").write_text("id,stars\nb,5\nc,n/a\nd,3\n")
    assert (
        "'stars' is kept as text: 'n/a' is not a number"
        in ax.annotate(acts, "made", tmp_path / "t.csv", on="id").notes[0]
    )


@pytest.mark.parametrize("key", ["1.10", "2.0", "TRUE"])
def test_a_key_that_the_dataset_holds_as_text_is_matched_by_its_spelling(tmp_path, key):
    sections = ["1.1", "1.10", "2", "2.0", "true", "TRUE"]
    put(tmp_path / "acts", random_rows(6), metadata={"section": sections})
    (tmp_path / "t.csv").write_text(f"Section,label\n{key},x\n")
    ax.annotate(tmp_path / "acts", "made", tmp_path / "t.csv", on="section")
    assert column(tmp_path / "acts", "label") == ["x" if section == key else None for section in sections]


def test_a_column_that_is_computed_cannot_be_replaced(acts):
    with pytest.raises(UsageError, match="but from_end, which cannot be changed"):
        ax.annotate(acts, "made", pd.DataFrame({"id": ["b"], "from_end": [9]}), on="id", overwrite=True)
