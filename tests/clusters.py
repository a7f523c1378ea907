"""Real Ray clusters on loopback, started with the settings that keep them on this machine."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from actstore.runtime.head import kill_descendants
from actstore.runtime.private import ray_home
from tests.runtime.tap import Tap

ROOT = Path(__file__).parents[1]
NODE_SETTINGS = {"HF_HUB_OFFLINE": "1", "RAY_enable_worker_prestart": "0", "RAY_memory_monitor_refresh_ms": "0"}
HEAD_OPTIONS = [
    *("--head", "--block", "--num-cpus=0", "--num-gpus=0", "--object-store-memory=100000000"),
    *("--no-monitor", "--disable-usage-stats", "--include-log-monitor=false"),
    *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
]


@pytest.hookimpl(tryfirst=True)  # before `-m` picks by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker("ray")


def eventually(condition, what, seconds=300):
    """The condition's value, once it is true. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def hosts_in_use(processes):
    """Every address that these processes listen on or are connected to."""
    hosts = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            hosts |= {end.ip for c in process.net_connections("inet") for end in (c.laddr, c.raddr) if end}
    return {host.removeprefix("::ffff:").replace("::1", "127.0.0.1") for host in hosts}


def contents(location):
    """Every object of a store but for its cache, by key."""
    from actstore.storage.opening import open_storage

    storage = open_storage(location)
    return {key: storage.read(key) for key in storage.keys("") if not key.startswith(("cache/", "jobs/"))}


class Node:
    def __init__(self, program, environment, log):
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *program],
                env=environment,
                cwd=log.parent,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._log = log

    def wait(self):
        def started():
            assert self._process.poll() is None, self._log.read_text()
            return "will now block" in self._log.read_text()

        eventually(started, "a node to start")
        return self

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True) if self._process.poll() is None else []

    def runs(self, pid):
        return pid in [process.pid for process in self.processes()]

    def kill(self):
        if self._process.poll() is None:
            process = psutil.Process(self._process.pid)
            process.suspend()  # or it would see its children die, and leave the rest of them orphans
            kill_descendants(process)
            self._process.kill()
            self._process.wait()


class Cluster:
    """A head that runs no tasks. `add` starts the nodes that do."""

    def __init__(self, settings, environment):
        self._home = Path(settings["HOME"])
        self.tap = Tap(self._home / "tap")
        self.credentials = {name: value for name, value in settings.items() if name.startswith("RAY_AUTH")}
        self.nodes = []
        self._environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_"))},
            **settings,
            **self.tap.environment,
            **environment,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "RAY_TMPDIR": str(self._home),
            **NODE_SETTINGS,
            # A dead node refuses a check at once, so it is found soon; a busy one is given long.
            "RAY_health_check_period_ms": "300",
            "RAY_health_check_timeout_ms": "60000",
        }

    def start(self, dashboard):
        port, web = free_port(), free_port()
        self.address, self.dashboard = f"127.0.0.1:{port}", f"http://127.0.0.1:{web}"
        here = ["--node-ip-address=127.0.0.1", f"--port={port}", f"--ray-client-server-port={free_port()}"]
        served = [f"--include-dashboard={dashboard}", "--dashboard-host=127.0.0.1", f"--dashboard-port={web}"]
        self._node(["ray.scripts.scripts", "start", *HEAD_OPTIONS, *here, *served]).wait()

    def add(self, count=1, cpus=1, gpus=0, labels=None):
        options = json.dumps({"gcs_address": self.address, "num_cpus": cpus, "num_gpus": gpus, "labels": labels})
        started = [self._node(["tests.runtime.node", options]) for _ in range(count)]
        return [node.wait() for node in started]

    def _node(self, program):
        self.nodes.append(Node(program, self._environment, self._home / f"node-{len(self.nodes)}.log"))
        return self.nodes[-1]


@contextlib.contextmanager
def running_cluster(*, dashboard=False, environment=None):
    """A cluster, with this process's environment set to be let in."""
    with ray_home() as settings, pytest.MonkeyPatch.context() as patch:
        cluster = Cluster(settings, environment or {})
        for name, value in {**cluster.credentials, "no_proxy": "127.0.0.1"}.items():
            patch.setenv(name, value)
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            patch.delenv(name, raising=False)
        try:
            cluster.start(dashboard)
            yield cluster
        finally:
            for node in reversed(cluster.nodes):
                node.kill()
