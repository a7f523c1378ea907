"""Records and tables that are damaged, or from another release."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import actstore as ax
from actstore.errors import ActstoreError, DamagedError
from actstore.store.format.vocabulary import vocabulary
from tests.formats.test_releases import KEPT
from tests.store.made_up import HOOK, find, put, random_rows


def test_one_damaged_record_hides_no_other_dataset(tmp_path):
    for name in ("bad", "good"):
        put(tmp_path, random_rows(3), name)
    (tmp_path / "catalog/bad/dataset.json").write_text("{")
    result = ax.open_store(tmp_path).info()
    assert [(line["dataset"], line["rows"], line["complete"]) for line in result.records()] == [
        ("bad", None, False),
        ("good", 3, True),
    ]
    assert "bad: damaged" in repr(ax.open_store(tmp_path))


@pytest.mark.parametrize("change", [{"keep": "sketch"}, {"dtype": "int4"}, {"rows": [1, 2], "layout": "ragged"}])
def test_a_record_of_a_newer_release_asks_for_an_upgrade(tmp_path, change):
    put(tmp_path, random_rows(3))
    path = tmp_path / "catalog/made/dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DamagedError, match=r"newer release.*Upgrade actstore\.$"):
        ax.open_store(tmp_path)["made"]


def test_fields_that_a_later_release_adds_to_a_vectors_terms_are_ignored(store):
    vector = ax.analyze.feature_vector(store["stories[split = 'train']"])
    (term,) = vector.terms
    later = {**term, "novel": 1, "view": {**term["view"], "stride": 2}}
    store.vectors["later"] = ax.Vector({HOOK: vector[HOOK]}, store.model, (later,))
    assert ax.classify(store.vectors["later"], store["stories"]).table["seen"].sum() == 16


@pytest.fixture(scope="module", params=["this", "1.0.0"])
def intact(request, tmp_path_factory):
    """A store, and what reading it gives. The tables of 1.0.0 have no seal."""
    folder = shutil.copytree(KEPT / "acts", tmp_path_factory.mktemp("intact") / "acts")
    if request.param == "this":
        ax.copy(ax.open_store(folder)["stories"].select(hooks=HOOK), folder := folder.with_name("new"))
    return folder, read(folder)


def read(folder):
    stories = ax.open_store(folder)["stories"].select(hooks=HOOK)
    return stories.rows.to_json(), stories.to_numpy().tobytes()


@settings(max_examples=40)
@given(
    pattern=st.sampled_from(["stories/*/sequences/00000001.parquet", "vocabulary.parquet"]),
    place=st.floats(0, 1, exclude_max=True),
    bit=st.integers(0, 7),
)
def test_a_flipped_bit_in_a_parquet_footer_is_harmless_or_named_by_the_reader_and_by_verify(
    intact, pattern, place, bit
):
    folder, expected = intact
    path = folder / (key := find(folder, pattern))
    content = np.frombuffer(original := path.read_bytes(), np.uint8).copy()
    content[-1 - int(place * (int.from_bytes(original[-8:-4], "little") + 8))] ^= 1 << bit
    path.write_bytes(content.tobytes())
    vocabulary.cache_clear()
    try:
        assert read(folder) == expected
    except ActstoreError as error:
        assert key in str(error)  # noqa: PT017 (either outcome is right)
        assert any(key in problem for problem in ax.verify(folder).table.problem)
    finally:
        path.write_bytes(original)
