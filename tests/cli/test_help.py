"""Every command's help ends with examples that work, and gives the range of every number."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from actstore.commands.table import COMMANDS
from actstore.options import examples_of
from docs.make_reference import click_command
from tests.test_docs import readers_folder  # noqa: F401
from tests.typed import printed


def needs_a_server(example):
    """The tests of jobs and of the explorer start their own servers."""
    words = ("actstore job ", "actstore explore ", "--address", "--workers", "://")
    return any(word in example for word in words)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_ends_with_examples_of_its_command(name):
    examples = examples_of(COMMANDS[name].function)
    assert any(f"{example} ".startswith(f"actstore {name} ") for example in examples)
    assert printed(f"{name} --help").endswith("Examples:\n" + "".join(f"  {example}\n" for example in examples))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in COMMANDS if not name.startswith("job ")])
def test_a_commands_examples_run(name, readers_folder, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(readers_folder, tmp_path / "here", symlinks=True))
    np.save("rows.npy", np.random.default_rng(0).normal(size=(24, 48)))  # one for each row of stories.csv
    Path("ratings.csv").write_text("input_row,rating\n0,5\n1,3\n")
    for example in examples_of(COMMANDS[name].function):
        program, *words = shlex.split(example, comments=True)
        assert program == "actstore"
        if needs_a_server(example):  # only parsed
            assert words[: len(name.split())] == name.split()
            click_command(name).make_context(name, words[len(name.split()) :])
        else:
            assert printed(shlex.join(words))


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_gives_the_range_of_every_number(name):
    numbers = [option for option in click_command(name).params if option.metavar in ("N", "NUMBER")]
    assert not [option.name for option in numbers if "Range: " not in option.help]
