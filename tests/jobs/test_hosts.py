"""A job on a head, two workers and an S3 server that share no address, temporary folder or model cache."""

import hashlib
import json
import os
import shutil
import sys

import pandas as pd
import pytest

import actstore as ax
from actstore.runtime.private import ray_home
from tests import s3
from tests.clusters import HEAD_OPTIONS, NODE_SETTINGS, contents, eventually
from tests.hosts import network
from tests.jobs.test_submission import write_job
from tests.runtime.tap import Tap

pytestmark = [pytest.mark.ray, pytest.mark.s3]

MODEL, STORE = "tests/tiny", f"s3://{s3.BUCKET}/acts"


def cache_model(cache, folder):
    """Put a model into a Hugging Face cache, as a download would."""
    repository, commit = cache / f"models--{MODEL.replace('/', '--')}", "0" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def digests(location):
    return {key: hashlib.sha256(value).hexdigest() for key, value in contents(location).items()}


def wait_until_blocking(process, log):
    eventually(lambda: "will now block" in log.read_text() or process.poll() is not None, "a node to start")
    assert process.poll() is None, log.read_text()


@pytest.fixture
def hosts(tmp_path_factory, tiny):
    """The network, with Ray and the S3 server running on it, and the tap on its workers."""
    weed = s3.find_weed()
    with network(tmp_path_factory.mktemp("hosts")) as net, ray_home() as settings:
        laptop, head, *workers, server = map(net.add, ["laptop", "head", "worker1", "worker2", "s3"])
        tap = Tap(net.shared / "tap")
        shutil.copy(weed, server.tmp / "home/weed")
        command, credentials = s3.prepare_server("./weed", server.tmp / "home", server.address)
        server.start(*command)
        for host in (laptop, head, *workers):
            shutil.copytree(settings["HOME"], host.tmp / "home", dirs_exist_ok=True)
            host.environment = {**settings, **NODE_SETTINGS, **credentials, **tap.environment, **host.environment}
            host.environment |= {"HF_HUB_CACHE": f"/tmp/models-of-{host.name}"}
        for host in (head, *workers):
            cache_model(host.tmp / f"models-of-{host.name}", tiny)

        here = [f"--node-ip-address={head.address}", f"--dashboard-host={head.address}", "--port=6379"]
        wait_until_blocking(*head.start(sys.executable, "-m", "ray.scripts.scripts", "start", *HEAD_OPTIONS, *here))
        joining = {"gcs_address": f"{head.address}:6379", "num_cpus": 1, "num_gpus": 0}
        started = [
            host.start(
                sys.executable, "-m", "tests.runtime.node", json.dumps({**joining, "node_ip_address": host.address})
            )
            for host in workers
        ]
        laptop.run(sys.executable, "-c", "import os, tests.s3; assert tests.s3.becomes_writable(os.environ)")
        for node in started:
            wait_until_blocking(*node)
        yield net, tap


def test_a_job_that_loses_a_workers_link_gives_the_result_of_a_local_run(hosts, tmp_path, tiny, stories, monkeypatch):
    net, tap = hosts
    laptop, head = net.hosts["laptop"], net.hosts["head"]
    for host in net.hosts.values():
        assert [route["dst"] for route in json.loads(host.run("ip", "-json", "route"))] == ["192.0.2.0/24"]
    write_job(laptop.tmp / "home/job", MODEL, stories)
    tap.hold(from_part=3)
    submit = ["job", "submit", "job/job.yaml", "--store", STORE, "--address", f"http://{head.address}:8265", "--wait"]
    waiting, log = laptop.start(sys.executable, "-m", "actstore", *submit)
    eventually(lambda: len(tap.holders()) >= 2 or waiting.poll() is not None, "both workers to be in a part")
    assert waiting.poll() is None, log.read_text()

    (lost,) = [event["part"] for event in tap.holders() if event["host"] == "worker2"]
    net.cut(net.hosts["worker2"])
    tap.release()
    eventually(lambda: waiting.poll() is not None, "the job to end")

    assert waiting.returncode == 0, log.read_text()
    assert [event["host"] for event in tap.events("written") if event["part"] == lost] == ["worker1"]
    cache_model(tmp_path / "models", tiny)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", os.fspath(tmp_path / "models"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    ax.run_job(write_job(tmp_path / "local", MODEL, stories))
    program = f"import json; from tests.jobs.test_hosts import digests; print(json.dumps(digests({STORE!r})))"
    assert json.loads(laptop.run(sys.executable, "-c", program)) == digests(tmp_path / "local/acts")
    ours, theirs = (
        pd.read_json(folder / "results/cosine.json", precise_float=True)
        for folder in (laptop.tmp / "home/job", tmp_path / "local")
    )
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-12)
