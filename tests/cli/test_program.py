"""The installed program, as a process of its own."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from actstore.commands.table import COMMANDS
from tests.typed import printed

PROGRAM = Path(sys.executable).with_name("actstore")


def actstore(*arguments, **environment):
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, check=True, encoding="utf-8", env=os.environ | environment
    )


def test_the_version_is_the_installed_one():
    assert actstore("--version").stdout == f"actstore {version('actstore')}\n"


@pytest.mark.parametrize("arguments", ["--help", "extract --help", "info {}", "query {} stories --where position=2"])
def test_reading_loads_neither_torch_nor_ray(arguments, store):
    log = actstore(*arguments.format(store.location).split(), PYTHONPROFILEIMPORTTIME="1").stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "actstore" in loaded
    assert not loaded & {"torch", "ray"}
    assert ("pandas" in loaded) == arguments.startswith("query")  # it takes a third of the time of `info`


@pytest.mark.parametrize(("words", "offered"), [("analyze sp", "spectrum"), ("extract --dry", "--dry-run")])
def test_the_shell_completes_commands_and_flags(words, offered):
    asked = {"_ACTSTORE_COMPLETE": "bash_complete", "COMP_WORDS": f"actstore {words}", "COMP_CWORD": "2"}
    assert actstore(**asked).stdout == f"plain,{offered}\n"


def test_a_terminal_without_unicode_gets_its_table(store):
    shown = actstore("analyze", "spectrum", store.location, "stories", PYTHONIOENCODING="ascii").stdout
    assert "blocks.1.hook_resid_post" in shown


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_explained(name):
    assert f"actstore {name}" in printed(*name.split(), "--help")
    assert [option.name for option in COMMANDS[name].options.values() if not option.help] == []
