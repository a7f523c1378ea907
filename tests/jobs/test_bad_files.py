"""Job files that are malformed, or far larger than they look. Each gets a message, and none a traceback."""

import contextlib

import pytest
from hypothesis import given, settings, strategies as st

import actstore as ax
from actstore.commands.table import COMMANDS, STEPS
from actstore.errors import ActstoreError, UsageError
from actstore.jobs.shipping import pack
from actstore.jobs.steps import read_job
from actstore.jobs.written import Written

# None of them leads to a bucket, or out of the test's folder.
VALUES = [
    *("a", "a.csv", "a.png", "a.html", "a.csv/b", ".", "~nobody-here", "-1", "1", "1e999", "nan", "9" * 5000, "1-3"),
    *("true", "null", "[]", "[a, a]", "[a, b, c]", "[null]", "[[a]]", "{a: b}", "*unknown", "&a [*a]", "!!int 1"),
    *('""', '" "', '"*"', '"["', '"a[b"', '"{"', '"é"', r'"a\0.csv"', r'"a\ud800.csv"', r'"\U99999999"', r'"a\nb"'),
    "a" * 300 + ".csv",
]


@st.composite
def steps(draw):
    command = COMMANDS[draw(st.sampled_from(list(STEPS)))]
    usual = {"output": f"b{command.suffixes[0]}", "store": "acts", "inputs": "a.csv"}
    options = {key: usual.get(key, "a") for key, option in command.options.items() if option.required}
    options |= draw(st.dictionaries(st.sampled_from([*command.options, "<<"]), st.sampled_from(VALUES), max_size=2))
    return f"- {command.name}: {{{', '.join(f'{key}: {value}' for key, value in options.items())}}}\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.csv").write_text("text\na\n")
    return tmp_path / "job.yaml"


@settings(max_examples=400)
@given(st.lists(steps(), min_size=1, max_size=2), st.none() | st.tuples(st.integers(0, 99), st.binary(max_size=1)))
def test_no_job_file_gives_a_traceback(file, steps, damage):
    content = bytearray(f"steps:\n{''.join(steps)}".encode())
    if damage is not None:
        content[damage[0] : damage[0] + 1] = damage[1].replace(b"/", b"")
    file.write_bytes(content)
    with contextlib.suppress(ActstoreError):
        assert len(ax.run_job(file, dry_run=True)) >= 1
    with contextlib.suppress(ActstoreError):
        pack(read_job(file, {}), "id", file.with_suffix(".zip"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (r'steps: [info: {store: "\U99999999"}]', "has an escape or a number that YAML cannot read"),
        (r'steps: [info: {store: "\U49999999"}]', "has an escape or a number that YAML cannot read"),
        (r'steps: [info: {store: "a\0"}]', "'store': it has a character that a path cannot hold"),
        (r'steps: [info: {store: "a\ud800"}]', r"half of a surrogate pair"),
    ],
    ids=["overflow", "no such character", "nul", "surrogate"],
)
def test_what_no_path_or_text_can_hold_is_refused(file, content, message):
    file.write_text(content)
    with pytest.raises(UsageError, match=message):
        ax.run_job(file, dry_run=True)


def test_an_input_whose_name_is_not_utf_8_is_not_sent(file):
    (file.parent / "\udce9.csv").write_text("text\nb\n")
    file.write_text("steps: [extract: {store: acts, inputs: '*.csv', name: a}]")
    with pytest.raises(UsageError, match=r"its name is not in UTF-8\. Rename it"):
        pack(read_job(file, {}), "id", file.with_suffix(".zip"))


def test_a_character_that_json_wrote_as_a_surrogate_pair_is_read_whole(file):
    file.write_text(
        r'{"steps": [{"extract": {"store": "s", "inputs": "a.csv", "name": "a", "template": "\ud83d\ude00"}}]}'
    )
    assert read_job(file, {}).steps[0].values["template"] == "😀"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("k: 1-99999", "step 21 .* over 2,000,000 numbers in ranges"),
        (f"k: 1, where: {'1' * 500_000}", "step 20 .* over 10,000,000 characters"),
        (f"k: [{'1, ' * 2000}]", "over 100,000 values"),
    ],
    ids=["ranges", "characters", "values"],
)
def test_aliases_cannot_make_a_job_grow_without_end(file, option, message):
    first = f"- &a {{analyze reconstruction: {{datasets: a, fit: a, {option}}}}}\n"
    file.write_text(f"store: acts\nsteps:\n{first}" + "- *a\n" * 1000)
    with pytest.raises(UsageError, match=message):
        read_job(file, {})


@pytest.mark.parametrize(
    ("path", "named"),
    [("/a/b/c.csv", True), ("/a/b", True), ("/a/*/*.csv", True), ("/a/*.csv", False), ("/a/b/c", False)],
)
def test_an_output_is_known_by_its_path_its_folder_or_a_glob(path, named):
    assert Written(["/a/b/c.csv"]).is_named_by(path) == named
