import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from actstore.commands.table import Command
from actstore.runtime.signals import sigterm_handler_kept, sigterm_interrupts
from tests.clusters import ROOT
from tests.typed import printed


def test_sigterm_unwinds_a_command_and_a_second_one_does_not_interrupt_that(monkeypatch, tmp_path, capsys):
    def run(command, values):
        with tempfile.TemporaryDirectory(dir=tmp_path):
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                signal.raise_signal(signal.SIGTERM)
                Path(tmp_path, "cleaned").touch()

    monkeypatch.setattr(Command, "run", run)
    before = signal.getsignal(signal.SIGTERM)
    printed("info acts", status=143)

    assert capsys.readouterr().err.strip().startswith("actstore: Stopped by SIGTERM. What was finished is kept")
    assert [path.name for path in tmp_path.iterdir()] == ["cleaned"]
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_sigterm_that_rays_handler_took_reaches_the_programs():
    def ray_init():
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(number))
        signal.raise_signal(signal.SIGTERM)

    with sigterm_interrupts() as received, pytest.raises(KeyboardInterrupt), sigterm_handler_kept():
        ray_init()
    assert len(received) == 1


BUSY_HELPER = """
import signal, threading
from actstore.cli.main import main
from actstore.commands.table import Command

def run(command, values):
    threading.Thread(target=threading.Event().wait).start()
    signal.raise_signal(signal.{})

signal.signal(signal.SIGINT, signal.default_int_handler)
Command.run = run
main()
"""


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_the_program_ends_without_waiting_for_a_busy_thread(name, status):
    command = [sys.executable, "-c", BUSY_HELPER.format(name), "info", "acts"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert ended.returncode == status
    assert ended.stderr.strip().endswith("run the same command again to resume.")
