"""The helper process that owns a private Ray. It lives until its stdin speaks or closes, so it ends with its parent.

Started by `actstore.runtime.private`, which sets the environment that keeps Ray on this machine.
"""

import contextlib
import os
import shutil
import sys
import threading
import traceback
from pathlib import Path

import psutil

from actstore.errors import flag
from actstore.runtime import ray_internals


def main(workers: str, folder: str) -> None:
    if not os.environ.items() >= ray_internals.LOOPBACK_ONLY.items() or Path.home() != Path(folder):
        sys.exit(f"This helper is started by actstore itself. Pass {flag('workers', 'N')} to a command instead.")
    watcher = threading.Thread(target=_end_with_parent, args=[folder], daemon=True)
    watcher.start()
    try:
        Path(folder, "address.draft").write_text(ray_internals.start_head(int(workers), folder))
    except Exception:
        traceback.print_exc()
        kill_descendants(psutil.Process())
        os._exit(1)
    Path(folder, "address.draft").rename(Path(folder, "address"))
    watcher.join()


def _end_with_parent(folder: str) -> None:
    """Ray holds nothing worth saving, and a store is safe from a kill, so there is no gentle shutdown to wait for."""
    os.read(0, 1)
    kill_descendants(psutil.Process())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def kill_descendants(ancestor: psutil.Process) -> None:
    """Returns once they have stopped running."""
    left = ancestor.children(recursive=True)
    while left:
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        left = [process for process in psutil.wait_procs(left, timeout=0.02)[1] if is_running(process)]


def is_running(process: psutil.Process) -> bool:
    try:
        # A container may have nothing that reaps orphans.
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    main(*sys.argv[1:])
