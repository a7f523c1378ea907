"""The `actstore` program: how it starts, and how it ends."""

import atexit
import contextlib
import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from actstore.cli.parsing import program
from actstore.errors import ActstoreError, flag, speaking_to, worded
from actstore.printing import harmless
from actstore.runtime import sigterm_interrupts

_INTERRUPTED, _TERMINATED = 130, 143  # as a shell reports SIGINT and SIGTERM


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # Searching all that torch and pandas import for garbage, at the start and at the end, would take half a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages, and has fewer page faults
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a token's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    with sigterm_interrupts() as terminated:
        status = _run(arguments, terminated)
    if status in (_INTERRUPTED, _TERMINATED) and arguments is None:
        _exit_at_once(status)
    sys.exit(status)


def _run(arguments: Sequence[str] | None, terminated: Sequence[float]) -> int | None:
    """The exit status."""
    try:
        try:
            status: int | None = program().main(arguments, "actstore", standalone_mode=False)
            return status
        except Exception:
            if terminated:  # Slurm ends Ray's processes too, and their errors would hide the cause
                raise KeyboardInterrupt from None
            raise
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        return _fail(f"{error.format_message()} See `{error.ctx.command_path if error.ctx else 'actstore'} --help`.", 2)
    except ActstoreError as error:
        return _fail(str(error), 1)
    except MemoryError:
        return _fail(
            f"Memory ran out. Use fewer hooks or rows, with {flag('layers')}, {flag('where')} or {flag('sample')}.", 1
        )
    except (click.Abort, KeyboardInterrupt):
        cause, status = ("Stopped by SIGTERM", _TERMINATED) if terminated else ("Interrupted", _INTERRUPTED)
        return _fail(f"{cause}. What was finished is kept: run the same command again to resume.", status)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


@speaking_to("terminal")
def _fail(message: str, status: int) -> int:
    click.echo(f"actstore: {harmless(worded(message))}", err=True)
    return status


def _exit_at_once(status: int) -> NoReturn:
    """Python would wait for every thread, and one may be inside a long call that nothing can interrupt."""
    gc.collect()  # closes suspended generators and forgotten temporary folders
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
