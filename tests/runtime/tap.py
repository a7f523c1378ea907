"""A tap on Ray workers, at the moment when a part's shards are written and its receipt is not.

It records who wrote each part, and can hold workers there or fail them, so that no test has to race a job.
"""

import json
import os
import shutil
import socket
import time
from pathlib import Path


class Tap:
    def __init__(self, folder):
        self._folder = folder
        self.environment = {
            "ACTSTORE_TAP": str(folder),
            "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": "tests.runtime.tap.install",
        }
        self.reset()

    def reset(self):
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(exist_ok=True)

    def hold(self, from_part):
        (self._folder / "draft").write_text(str(from_part))
        (self._folder / "draft").replace(self._folder / "hold")

    def release(self):
        (self._folder / "hold").unlink()

    def fail(self, part, times):
        for number in range(times):
            (self._folder / f"fail-{part}-{number}").touch()

    def events(self, kind):
        """Of the kind 'held', 'failed' or 'written': each with its part, pid, node, host and GPUs."""
        log = self._folder / "events"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [event for event in map(json.loads, lines) if event["kind"] == kind]

    def holders(self):
        """The first 'held' event of each process. A worker writes several parts at once."""
        first = {}
        for event in self.events("held"):
            first.setdefault((event["node"], event["pid"]), event)
        return list(first.values())


def install():
    """Ray calls this in each worker that starts."""
    import ray

    import actstore.models
    from actstore.errors import StorageError
    from actstore.storage.opening import Storage

    folder, write = Path(os.environ["ACTSTORE_TAP"]), Storage.write

    def record(kind, part):
        node, gpus = ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES")
        event = {"kind": kind, "part": part, "pid": os.getpid(), "node": node, "host": socket.gethostname()}
        with (folder / "events").open("a") as log:
            log.write(json.dumps({**event, "gpus": gpus}) + "\n")

    def is_held(part):
        try:
            return part >= int((folder / "hold").read_text())
        except FileNotFoundError:
            return False

    def tapped(storage, key, value):
        if not key.startswith("receipts/"):
            return write(storage, key, value)
        part = int(Path(key).stem)
        if failure := next(folder.glob(f"fail-{part}-*"), None):
            failure.unlink()
            record("failed", part)
            raise StorageError(f"Cannot write part {part}: the bucket is busy.")
        if is_held(part):
            record("held", part)
        while is_held(part):
            time.sleep(0.05)
        write(storage, key, value)
        return record("written", part)

    Storage.write = tapped

    def gpu_fault():
        """On a node that claims a GPU, the CPU stands in for it."""
        is_broken = "no-kernels" in ray.get_runtime_context().get_node_labels()
        return "This torch has no kernels for the card." if is_broken else None

    actstore.models.gpu_fault = gpu_fault
