"""Jobs submitted to a real Ray cluster: a head and two nodes of one CPU, with the store on a real S3 server."""

import json
import os
import re
import shutil
import signal
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from actstore.cli.main import main
from actstore.commands.table import COMMANDS
from actstore.errors import ClusterError
from actstore.jobs import shipping, submission
from actstore.jobs.steps import read_job
from tests import typed
from tests.clusters import contents, eventually, hosts_in_use, running_cluster

JOB = """
store: acts
steps:
  - extract: {{inputs: [stories.csv], name: stories, model: {model}, dtype: float32, shard_rows: 64}}
  - analyze cosine: {{datasets: [stories], output: results/cosine.json}}
  - vector make: {{name: fantasy, dataset: "stories[genre = 'fantasy']", baseline: [stories]}}
"""


def write_job(folder, model, stories):
    folder.mkdir(exist_ok=True)
    stories.to_csv(folder / "stories.csv", index=False)
    (folder / "job.yaml").write_text(JOB.format(model=model))
    return folder / "job.yaml"


@pytest.fixture
def file(tmp_path, tiny, stories):
    return write_job(tmp_path / "job", tiny, stories)


@pytest.fixture(scope="module")
def local(tmp_path_factory, tiny, stories):
    """The folder of the same job, run in this process."""
    import actstore as ax

    ax.run_job(file := write_job(tmp_path_factory.mktemp("local"), tiny, stories))
    return file.parent


@pytest.fixture(scope="module")
def started(s3_environment):
    with running_cluster(dashboard=True, environment=s3_environment) as cluster:
        cluster.add(2)
        yield cluster


@pytest.fixture
def cluster(started):
    started.tap.reset()
    yield started
    started.tap.reset()


@pytest.fixture
def job(cluster, capsys):
    """Runs `actstore job ... --json`, and gives its exit status, its records and its stderr."""

    def run(*arguments, address=cluster.dashboard):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["job", *map(str, arguments), "--address", address, "--json"])
        out, err = capsys.readouterr()
        return ended.value.code, json.loads(out or "null"), err

    return run


@pytest.fixture
def far_away(monkeypatch):
    """The job's folder is gone once it is packed, so the cluster has only what was sent."""

    def pack(job, id, archive):
        packed = shipping.pack(job, id, archive)
        shutil.rmtree(job.folder)
        return packed

    monkeypatch.setattr(submission, "pack", pack)


def status(job, id):
    return job("status", id)[1][0]


def ending(job, id):
    return eventually(lambda: (now := status(job, id)["status"]) not in ("pending", "running") and now, "the end")


def wait_for(condition, job, id):
    def happened():
        assert status(job, id)["status"] in ("pending", "running"), job("logs", id)[2]
        return condition()

    return eventually(happened, "the job to get there")


def assert_same_results(store, folder, local):
    assert contents(store) == contents(local / "acts")
    ours, theirs = (pd.read_json(where / "results/cosine.json", precise_float=True) for where in (folder, local))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-12)


def test_a_submitted_job_gives_the_result_of_a_local_run(cluster, job, file, bucket, local, far_away):
    code, (line,), said = job("submit", file, "--store", bucket, "--wait")

    assert (code, line["status"]) == (0, "succeeded"), said
    assert re.findall(r"^\[step (\d) of 3\] [a-z ]+$", said, re.MULTILINE) == ["1", "2", "3"]
    assert f"Relative outputs are in {bucket}/jobs/{line['id']}. Copied to {file.parent}: 1 of 1." in said
    assert_same_results(bucket, file.parent, local)
    assert hosts_in_use([process for node in cluster.nodes for process in node.processes()]) == {"127.0.0.1"}


def test_a_job_outlasts_a_killed_worker_and_a_killed_node(cluster, job, file, bucket, local):
    def held(count):
        return wait_for(lambda: (events := cluster.tap.holders())[count - 1 :] and events, job, id)

    cluster.tap.hold(from_part=3)
    id = job("submit", file, "--store", bucket)[1][0]["id"]
    first, second = held(2)
    os.kill(first["pid"], signal.SIGKILL)
    held(3)  # by the worker that took its place
    next(node for node in cluster.nodes if node.runs(second["pid"])).kill()
    cluster.tap.release()
    cluster.add()

    assert ending(job, id) == "succeeded", job("logs", id)[2]
    writers = {event["part"]: event for event in cluster.tap.events("written")}
    assert writers[first["part"]]["pid"] != first["pid"]
    assert writers[second["part"]]["node"] != second["node"]
    assert_same_results(bucket, file.parent, local)


def test_a_stopped_job_resumes_when_it_is_submitted_again(cluster, job, file, bucket, local):
    parts = len(list((local / "acts/receipts").rglob("*.json")))
    cluster.tap.hold(from_part=3)
    id = job("submit", file, "--store", bucket)[1][0]["id"]
    wait_for(lambda: len(cluster.tap.holders()) == 2, job, id)
    done = len(cluster.tap.events("written"))
    wait_for(lambda: status(job, id)["done"] == done, job, id)
    expected = {"status": "running", "step": 1, "steps": 3, "command": "extract", "total": parts, "unit": "parts"}
    assert status(job, id).items() >= expected.items()
    assert status(job, id)["seconds_left"] > 0

    assert job("stop", id)[1][0]["status"] == "stopped"
    held = [event["pid"] for event in cluster.tap.events("held")]
    eventually(lambda: not any(node.runs(pid) for node in cluster.nodes for pid in held), "its workers to end")
    assert "The job had already ended." in job("stop", id)[2]
    *_, last_progress, farewell = job("logs", id)[1][0]["log"].splitlines()
    assert last_progress.startswith("[step 1 of 3] extract: Extracting stories")
    assert farewell.endswith("submit it again to resume.")

    cluster.tap.release()
    code, (again,), said = job("submit", file, "--store", bucket, "--wait")
    assert code == 0, said
    assert f"Extracting stories: {done} of {parts} parts" in said
    assert sorted(event["part"] for event in cluster.tap.events("written")) == list(range(parts))
    assert_same_results(bucket, file.parent, local)
    listed = [(line["id"], line["status"]) for line in job("list", address=cluster.address)[1]]
    assert listed[-2:] == [(id, "stopped"), (again["id"], "succeeded")]


def test_a_store_that_the_cluster_does_not_see_fails_the_job_in_one_line(job, file, far_away):
    code, (line,), said = job("submit", file, "--wait")

    assert (code, line["status"]) == (1, "failed")
    assert re.search(r"step 1 \(extract\): the cluster does not see .* Pass --store s3://", said.splitlines()[-1])
    assert "Traceback" not in said
    assert said.splitlines()[-1] in job("status", line["id"])[2]


@pytest.mark.parametrize("way", ["dashboard", "address"])
def test_a_wrong_token_is_refused(cluster, job, file, monkeypatch, way):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    code, _, said = job("submit", file, address=getattr(cluster, way))
    assert code == 1
    assert re.fullmatch(r"actstore: The Ray at \S+ wants its token, .* Set RAY_AUTH_TOKEN to .*\n", said)


def test_the_examples_in_the_help_run(cluster, file, monkeypatch):
    monkeypatch.chdir(file.parent)
    ids = []
    for name in [name for name in COMMANDS if name.startswith("job ")]:
        examples = re.findall(r"^ +actstore (.*)$", COMMANDS[name].function.__doc__, re.MULTILINE)
        assert examples
        for example in examples:
            ours = re.sub(
                r"actstore-\w+", lambda _: ids[0], example.replace("http://127.0.0.1:8265", cluster.dashboard)
            )
            assert name == "job run" or cluster.dashboard in ours
            rows = typed.run(ours)
            assert rows
            if name == "job submit":
                ids.append(rows[0]["id"])
    assert contents(file.parent / "acts") == contents(file.parent / "other-acts")


def test_an_unknown_job_is_refused(job):
    assert job("logs", "none") == (1, None, "actstore: The cluster has no job 'none'. See `actstore job list`.\n")


def test_inputs_are_sent_along_unless_they_are_large_or_only_the_cluster_has_them(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "MOST_BYTES", 100)
    for name, size in {"small.txt": 60, "large.txt": 60, "unused.txt": 1}.items():
        (tmp_path / name).write_text("a" * size)
    inputs = "[small.txt, large.txt, /shared/web.txt, 's3://b/*.txt']"
    (file := tmp_path / "job.yaml").write_text(f"steps: [extract: {{store: /shared/acts, name: a, inputs: {inputs}}}]")
    shipment, left = shipping.pack(read_job(file, {}), "id", tmp_path / "job.zip")
    with zipfile.ZipFile(tmp_path / "job.zip") as archive:
        archive.extractall(there := tmp_path / "there")

    assert left == [str(tmp_path / "large.txt"), "/shared/web.txt"]
    assert {path.name for path in there.rglob("*") if path.is_file()} == {"job.json", "small.txt"}
    (step,) = shipment.unpacked(there, None).steps
    assert Path(step.values["inputs"][0]) == next(there.rglob("small.txt"))
    assert step.values["inputs"][1:] == [*left, "s3://b/*.txt"]


def test_a_step_on_the_cluster_reads_what_an_earlier_one_wrote_there(tmp_path):
    (file := tmp_path / "job.yaml").write_text(
        "steps:\n- vector export: {vector: a, output: a.parquet}\n- vector import: {name: b, file: a.parquet}"
    )
    shipment, _ = shipping.pack(read_job(file, {"store": "s3://b/p"}), "id", tmp_path / "job.zip")
    writer, reader = shipment.unpacked(Path("/in"), Path("/out")).steps
    assert writer.values["output"] == reader.values["file"] == f"/out{tmp_path}/a.parquet"
    assert shipment.outputs == {f"{tmp_path}/a.parquet": "jobs/id/a.parquet"}


def test_outputs_with_nowhere_to_stay_are_refused(tmp_path):
    (file := tmp_path / "job.yaml").write_text("steps: [analyze heads: {output: heads.csv}]")
    shipment, _ = shipping.pack(read_job(file, {}), "id", tmp_path / "job.zip")
    with pytest.raises(ClusterError, match="the job has no store to keep its outputs in"):
        shipment.unpacked(Path("/in"), Path("/out"))
