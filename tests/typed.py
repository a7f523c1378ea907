"""Commands as a user types them, run in this process."""

import io
import json
import shlex
import sys
from contextlib import redirect_stdout

import pytest

from actstore.cli.main import main


def printed(*arguments, status=0):
    """What a command prints. One argument is split as a shell would split it."""
    words = shlex.split(arguments[0], comments=True) if len(arguments) == 1 else map(str, arguments)
    with redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as ended:
        main(list(words))
    assert (ended.value.code or 0) == status, arguments
    return output.getvalue()


def run(*arguments, status=0):
    """The records that a command gives with --json."""
    words = [f"{arguments[0]} --json"] if len(arguments) == 1 else [*arguments, "--json"]
    return json.loads(printed(*words, status=status))


def interruptible(first="pass"):
    """The start of a command line for actstore that heeds Ctrl-C, which a shell's background jobs ignore."""
    heeding = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    return [sys.executable, "-c", f"{heeding}; {first}; import actstore.__main__"]
