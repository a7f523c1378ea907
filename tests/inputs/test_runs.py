"""Records that are turned into columns give what they give one by one."""

import json

import pytest
from hypothesis import given, settings, strategies as st

from actstore.errors import UsageError
from actstore.inputs import Corpus

TEXTS = st.sampled_from(["a story", " padded ", "", " \u3000", None, "7", '[{"role": "user"}]'])
COLUMNS = [
    st.integers(-3, 3),
    st.sampled_from([2**53 + 1, 2**63, 1]),
    st.sampled_from([0.5, 1e-7, float("nan"), 3.0]),
    st.sampled_from([1, 2.5]),
    st.booleans(),
    st.sampled_from(["a", "", "1", "1,5"]),
    st.sampled_from([True, 1, "x", [1], {"a": 1}]),
]


@st.composite
def record_lists(draw):
    """Stretches of like records, each stretch with fields of its own."""
    records = []
    for _ in range(draw(st.integers(1, 3))):
        names = draw(st.lists(st.sampled_from(["a", "b", "source"]), unique=True))
        fields = {"text": TEXTS} | {name: st.none() | draw(st.sampled_from(COLUMNS)) for name in names}
        records += draw(st.lists(st.fixed_dictionaries(fields), min_size=1, max_size=6))
    return records


def outcome(inputs, **options):
    try:
        corpus = Corpus(inputs, **options)
        batches = list(corpus)
    except UsageError as error:
        return str(error)
    columns = [(name, column.type) for name, column in batches[0].columns.items()]
    rows = [
        row
        for batch in batches
        for row in zip(*(a.to_pylist() for a in (batch.texts, batch.input_rows, *batch.columns.values())), strict=True)
    ]
    return columns, rows, corpus.skipped, corpus.notes()


@settings(max_examples=150)
@given(record_lists(), st.sampled_from(["objects", "file", "files"]), st.none() | st.integers(1, 8), st.booleans())
def test_a_run_gives_what_its_records_give_alone(tmp_path_factory, records, form, limit, strip):
    inputs = records
    if form != "objects":
        folder = tmp_path_factory.mktemp("inputs")
        inputs = [folder / name for name in ("a.jsonl", "b.jsonl")[: 1 + (form == "files")]]
        for path in inputs:
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
    outcomes = []
    for fewest in (1, 1000):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("actstore.inputs.picking.FEWEST_RECORDS", fewest)
            outcomes.append(outcome(inputs, limit=limit, strip=strip))
    assert outcomes[0] == outcomes[1]


def test_no_record_past_the_limit_is_taken():
    records = iter([{"text": "" if number % 3 == 0 else "a"} for number in range(600)])
    assert sum(len(batch.texts) for batch in Corpus(records, limit=200)) == 200
    assert len(list(records)) == 300


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (r'{"text": "\ud800", "n": 1}', "lone surrogate"),
        (r'{"text": "a", "n": "\ud800"}', "lone surrogate"),
        ('{"text": 5, "n": 1}', "a text must be a string"),
        ('{"text": "a", "n": 1, "n": 2}', "the key 'n' twice"),
        ('{"text": "a", "n": }', "broken JSON"),
    ],
)
def test_a_mistake_among_many_like_lines_names_its_own(tmp_path, line, cause):
    lines = ['{"text": "a", "n": 1}'] * 300
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, "", *lines, line, *lines]))
    with pytest.raises(UsageError, match=f"a.jsonl, line 602: .*{cause}"):
        list(Corpus(tmp_path / "a.jsonl"))
