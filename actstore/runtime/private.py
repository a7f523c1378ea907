"""A private Ray on this machine, which neither listens nor connects beyond loopback.

Ray's defaults listen on the outside interface and ask cloud metadata addresses which cloud they are in, even with
usage statistics off. It asks only if its HOME has no cluster file, so a helper process starts it under another HOME.
"""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from actstore.errors import ClusterError, flag
from actstore.notes import note
from actstore.runtime.ray_internals import LOOPBACK_ONLY, require_known_ray

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}

_START_SECONDS = 300
_TRIES = 3  # Ray has fixed time limits of its own, which a busy machine or a cold disk can miss


@dataclass(frozen=True)
class PrivateRay:
    address: str
    credentials: dict[str, str]  # the environment in which a process may join


@contextmanager
def ray_home() -> Iterator[dict[str, str]]:
    """The environment for the processes of a Ray that stays on this machine, with a HOME and a token of its own."""
    # Ray puts sockets in here, and a socket's path has room for about 100 characters.
    short = None if len(tempfile.gettempdir()) < 20 else "/tmp"
    home = Path(tempfile.mkdtemp(prefix="ax", dir=short))
    try:
        (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        yield {**NO_REPORTS, **LOOPBACK_ONLY, **token, "HOME": str(home)}
    finally:
        shutil.rmtree(home, ignore_errors=True)


@contextmanager
def private_ray(workers: int) -> Iterator[PrivateRay]:
    with ExitStack() as stack:
        for tries_left in reversed(range(_TRIES)):
            try:
                started = stack.enter_context(_started(workers))
                break
            except _StartError as error:
                if not tries_left or not re.search("timed out|timeout", str(error), re.IGNORECASE):
                    raise ClusterError(
                        f"The local Ray did not start: {error}. Run without {flag('workers')}."
                    ) from None
                note("Ray took too long to start, perhaps because this machine is busy. Trying again.", at_once=True)
        yield started


class _StartError(Exception):
    """Its message is the last thing that the helper said."""


@contextmanager
def _started(workers: int) -> Iterator[PrivateRay]:
    with ray_home() as settings, Path(settings["HOME"], "head.log").open("w+") as log:
        environment = {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        command = [sys.executable, "-P", "-m", "actstore.runtime.head", str(workers), settings["HOME"]]
        # In a session of its own, Ctrl-C reaches the driver alone, which then ends things in order.
        head = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        )
        try:
            require_known_ray()  # imports Ray, while the helper does the same
            address, deadline = Path(settings["HOME"], "address"), time.monotonic() + _START_SECONDS
            while not address.exists():
                if head.poll() is not None:
                    log.seek(0)
                    raise _StartError(log.read().strip().rpartition("\n")[2].rstrip(".")[:300] or "it was killed")
                if time.monotonic() > deadline:
                    raise _StartError(f"it was not ready after {_START_SECONDS} seconds")
                time.sleep(0.05)
            yield PrivateRay(address.read_text(), {k: v for k, v in settings.items() if k.startswith("RAY_AUTH")})
        finally:
            head.communicate(b"\n")  # closing the pipe is not enough if a forked child holds it too
            if head.returncode:  # it was killed, and has not ended the processes that it started
                with suppress(ProcessLookupError):
                    os.killpg(head.pid, signal.SIGKILL)
