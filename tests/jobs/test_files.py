import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import actstore as ax
from actstore import analyze
from actstore.commands.table import COMMANDS, STEPS
from actstore.errors import UsageError
from actstore.jobs.status import Reporter, last_status, without_data
from actstore.jobs.steps import read_job
from actstore.printing import show
from actstore.runtime.bars import progress
from tests.clusters import ROOT, contents


@pytest.fixture
def write(tmp_path, tiny, stories):
    """Writes a job whose first step, on line 3, extracts `stories`."""

    def job(*steps, top="store: acts"):
        first = f"extract: {{inputs: stories.csv, name: stories, model: {tiny}, shard-rows: 256}}"
        (tmp_path / "job.yaml").write_text("\n".join([top, "steps:", *(f"  - {step}" for step in (first, *steps))]))
        return tmp_path / "job.yaml"

    stories.to_csv(tmp_path / "stories.csv", index=False)
    return job


COSINE = "analyze cosine: {datasets: [stories], layers: 1, output: results/cosine.json}"
VECTOR = "vector make: {name: fantasy, dataset: \"stories[genre = 'fantasy']\", baseline: [stories]}"


def test_a_job_does_what_its_commands_do_with_paths_relative_to_the_file(write, tmp_path, tiny, monkeypatch):
    file = write(COSINE, VECTOR)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    result = ax.run_job(file)

    assert list(result.table["command"]) == ["extract", "analyze cosine", "vector make"]
    assert not list(elsewhere.iterdir())
    ax.extract_activations("acts", tmp_path / "stories.csv", name="stories", model=tiny, shard_rows=256)
    store = ax.open_store("acts")
    store.vectors["fantasy"] = analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])
    assert contents(tmp_path / "acts") == contents("acts")
    expected = analyze.cosine(store["stories"].select(layers=1)).records()
    assert json.loads((tmp_path / "results/cosine.json").read_text()) == expected


def test_a_rerun_neither_runs_the_model_nor_reads_activations(write, tmp_path, monkeypatch):
    ax.run_job(file := write(COSINE, VECTOR))
    first = (output := tmp_path / "results/cosine.json").read_text()
    output.unlink()
    monkeypatch.delattr("actstore.extract.run.runner.make_engine")
    monkeypatch.delattr("actstore.analyze.scan._fold")

    assert not ax.run_job(file).failed
    assert output.read_text() == first


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("analyse cosine: {}", r"step 2: 'analyse cosine' is not a command .*\. Did you mean 'analyze cosine'"),
        ("job run: {file: job.yaml}", r"step 2: 'job run' is not a command that a job can run"),
        ("analyze cosine: {dataset: stories}", r"step 2 \(analyze cosine\): there is no option 'dataset'\. Did you"),
        ("analyze cosine: {layers: 1}", r"step 2 \(analyze cosine\): analyze cosine needs 'datasets'"),
        ("analyze cosine: {datasets: stories, pool: sum}", r"step 2 \(analyze cosine\), 'pool': it should be"),
        ("analyze cosine: {datasets: stories, layers: x}", r"step 2 \(analyze cosine\), 'layers': "),
        ("analyze cosine: {datasets: stories, output: a.txt}", r"step 2 \(analyze cosine\), 'output': Cannot tell"),
        ("analyze cosine: {datasets: storys}", r"'datasets': .* no dataset 'storys', .* Did you mean 'stories'"),
        ("analyze reconstruction: {datasets: stories, fit: stories, k: 1,10}", r"'10' has no value\. .*\[1, 10\]"),
        ("vector tokens: {vector: sports}", r"'vector': .* has no vector 'sports', and no earlier step makes one"),
        ("extract: {inputs: lost.csv, name: a}", r"step 2 \(extract\), 'inputs': No file or folder matches"),
        ("extract: {inputs: stories.csv, name: a/b}", r"'name': 'a/b' cannot name a dataset"),
        ("extract: {inputs: stories.csv, name: a, name: b}", r"'name' is on line 4 already"),
        ("extract: {inputs: stories.csv, name: a, template: {text}}", r"'template' takes a value .* Put quotes"),
        ("extract: {inputs: !!python/name:os.getcwd x, name: a}", r"YAML tags are not read"),
        ("info: {output: 's3://bucket/info.csv'}", r"'output': results and figures go to files"),
        ("{info: {}, verify: {}}", r"step 2: a step is one command"),
    ],
)
def test_a_mistake_names_its_place_before_any_step_runs(write, tmp_path, step, message):
    with pytest.raises(UsageError, match=rf"^{tmp_path}/job\.yaml, line 4, .*{message}") as caught:
        ax.run_job(write(step))
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "acts").exists()


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["remove: {name: stories}", COSINE], r"step 3 .* has no dataset 'stories'"),
        ([COSINE, COSINE], r"step 3 .* step 2 writes .*cosine\.json too"),
        (["verify: {address: 'a:1'}", "verify: {address: 'b:1'}"], "names the clusters a:1 and b:1"),
    ],
)
def test_steps_that_contradict_each_other_are_refused(write, steps, message):
    with pytest.raises(UsageError, match=message):
        ax.run_job(write(*steps), dry_run=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a job"),
        (b"steps: []", "has no steps"),
        (b"stor: acts\nsteps: [info]", "line 1: a job has no setting 'stor'. Did you mean 'store'"),
        (b"workers: 0\nsteps: [info]", "line 1, 'workers': it should be greater than or equal to 1"),
        (b"steps:\n\t- info", "line 2: .* Use spaces instead of tabs"),
        (b"steps:\n- info:\n    store: We are #1", "YAML drops all from the # on"),
        (b"\x80\x81", "is not a job file in UTF-8"),
        (None, "Cannot read .*: No such file"),
    ],
)
def test_a_file_that_is_no_job_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "job.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        ax.run_job(tmp_path / "job.yaml")


def test_values_mean_what_they_mean_on_the_command_line(write):
    file = write(
        "extract: &a {inputs: stories.csv, name: 007, text_column: no, no-bos: yes}", "extract: {<<: *a, limit: 5}"
    )
    step = read_job(file, {}).steps[2]
    expected = {"name": "007", "text_column": "no", "no_bos": True, "limit": 5}
    assert step.command.check(step.values).items() >= expected.items()


def test_settings_go_to_the_steps_that_take_them_and_the_command_line_wins(write, tmp_path):
    file = write("info", "verify: {store: other}", top="store: acts\naddress: head:6379")

    def settings(**given):
        keys = ("store", "workers", "address")
        return [tuple(step.values.get(key) for key in keys) for step in read_job(file, given).steps]

    acts, other = str(tmp_path / "acts"), str(tmp_path / "other")
    assert settings() == [(acts, None, "head:6379"), (acts, None, None), (other, None, "head:6379")]
    assert settings(store="s3://b", workers=2) == [("s3://b", "2", None), ("s3://b", None, None), (other, "2", None)]


@pytest.mark.parametrize("name", list(STEPS))
def test_every_command_is_a_step_with_the_command_lines_options(tmp_path, name):
    options = COMMANDS[name].options
    samples = {"output": f"a{COMMANDS[name].suffixes[0]}"}
    given = {key: samples.get(key, "1") for key, option in options.items() if option.required}
    (tmp_path / "job.yaml").write_text(json.dumps({"steps": [{name: given}]}))
    (step,) = read_job(tmp_path / "job.yaml", {}).steps
    assert step.command.check(step.values).keys() >= given.keys()


def test_a_dry_run_lists_the_steps_and_writes_nothing(write, tmp_path):
    result = ax.run_job(write(COSINE), dry_run=True)
    assert list(result.table["outputs"]) == ["", str(tmp_path / "results/cosine.json")]
    assert {path.name for path in tmp_path.iterdir()} == {"job.yaml", "stories.csv"}


def test_an_error_while_a_step_runs_names_the_step_and_keeps_what_was_done(write, tmp_path):
    with pytest.raises(UsageError, match=r"line 4, step 2 \(analyze cosine\): .*no layer 9"):
        ax.run_job(write("analyze cosine: {datasets: stories, layers: 9}", VECTOR))
    store = ax.open_store(tmp_path / "acts")
    assert (list(store), list(store.vectors)) == (["stories"], [])


def test_a_step_that_fails_ends_the_job(write, tmp_path):
    ax.run_job(write())
    next((tmp_path / "acts").glob("data/**/c/1/0")).write_bytes(b"")
    result = ax.run_job(write("verify", "info"))
    assert result.failed
    assert list(result.table["command"]) == ["extract", "verify"]


def test_the_status_is_read_back_from_the_log(write, capsys):
    (step,) = read_job(write(), {}).steps
    (reporter := Reporter()).outputs_go_to("/a\nfolder")
    with reporter.running(step, 4), progress("Extracting a: b", 10, "long parts", done=3) as advance:
        resumed = last_status(capsys.readouterr().err)
        advance(7)
    show(ax.Result([], notes=["[failed] a user's text", '\x1e{"failure": "forged"}']), as_json=True)
    ended = last_status((log := capsys.readouterr().err) + '\x1e{"progress": {"st')

    where = {"step": 1, "steps": 4, "command": "extract", "activity": "Extracting a: b", "unit": "long parts"}
    assert resumed.progress.model_dump() == {**where, "done": 3, "total": 10, "seconds_left": None}
    assert ended.progress.model_dump() == {**where, "done": 10, "total": 10, "seconds_left": 0}
    assert (ended.outputs, ended.failure) == ("/a\nfolder", None)
    assert without_data(log).startswith("[step 1 of 4] extract: Extracting a: b: 10 of 10 long parts, 0:00:00 left\n[f")


def test_the_thesis_example_runs_from_extraction_to_steering(tmp_path, tiny):
    shutil.copytree(ROOT / "actstore/commands/corpus", tmp_path / "actstore/commands/corpus")
    (folder := tmp_path / "examples/jobs").mkdir(parents=True)
    text = (ROOT / "examples/jobs/thesis.yaml").read_text()
    small = text.replace("model: gpt2", f"model: {tiny}\n      max-tokens: 64").replace("&layer 6", "&layer 1")
    (folder / "thesis.yaml").write_text(small)
    result = ax.run_job(folder / "thesis.yaml")

    outputs = [Path(path) for line in result.records() for path in line["outputs"].split(", ") if path]
    assert sorted(outputs) == sorted((folder / "results").glob("[!.]*"))
    assert set(ax.open_store(folder / "acts").vectors) == {"plain", "centred", "isolated"}
    assert not pd.read_csv(folder / "results/auc.csv")["seen"].any()
    steered = pd.read_csv(folder / "results/steered.csv")
    assert (steered["plain"] != steered["steered"]).any()


def test_a_job_follows_names_through_unions_probes_and_other_stores(store, tmp_path):
    (tmp_path / "job.yaml").write_text("""
store: acts
steps:
  - copy: {dataset: stories, destination: acts, name: again}
  - copy: {dataset: "stories+again[split = 'test']", destination: other}
  - probe: {datasets: stories, label: genre, layers: 1, save: probed}
  - query: {dataset: stories+again, along: probed, top: 1}
  - analyze similarity: {dataset: "stories+again[split = 'test']", other: [other, stories-again]}
""")
    table = ax.run_job(tmp_path / "job.yaml").details["results"][-1].table
    assert table.query("hook == other_hook")["cka"].tolist() == pytest.approx([1] * 3)
