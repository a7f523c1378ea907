"""What programs may rely on. surface.txt only grows, though a required argument may become optional."""

import inspect
import re
from pathlib import Path

import click

from actstore.commands.table import COMMANDS
from docs.make_reference import click_command, pages, public_objects, signature
from tests.cli.test_commands import COLUMNS

ROOT = Path(__file__).parents[1]


def surface():
    for name, item in public_objects().items():
        yield name
        for place, parameter in enumerate((signature(item) or inspect.Signature()).parameters.values()):
            yield f"{name}({'*' if parameter.kind is parameter.KEYWORD_ONLY else place}, {parameter})"
    for line, columns in COLUMNS.items():  # which the tests of the commands find in their JSON
        (name,) = (name for name in COMMANDS if line.startswith(f"{name} "))
        yield from (f"actstore {name} --json: {column}" for column in columns.split())
    for name in COMMANDS:
        for place, parameter in enumerate(click_command(name).params):
            needed = " (required)" * parameter.required
            if isinstance(parameter, click.Argument):
                yield f"actstore {name} {place}:{parameter.name}{'..' * (parameter.nargs < 0)}{needed}"
                continue
            for flag in parameter.opts:
                yield f"actstore {name} {flag}{needed}"
                yield from (f"actstore {name} {flag}={choice}" for choice in getattr(parameter.type, "choices", ()))


def served_by(lines):
    """The lines themselves and, for each optional argument, the line that it had if it was once required."""
    for line in lines:
        yield line
        yield f"{line} (required)" if line.startswith("actstore ") else re.sub(r"=.*\)$", ")", line)


def test_the_public_surface_is_the_pinned_one():
    pinned, present = set((ROOT / "tests/surface.txt").read_text().splitlines()), set(surface())
    assert not sorted(pinned - set(served_by(present))), "programs that use these would break"
    assert not sorted(present - pinned), "add these to tests/surface.txt, if they are meant to be public"


def test_no_line_of_a_release_has_left_the_pinned_surface():
    pinned = set((ROOT / "tests/surface.txt").read_text().splitlines())
    released = (ROOT / "tests/release/1.0.0/surface.txt").read_text().splitlines()
    assert not [line for line in released if line not in pinned]


def test_the_reference_pages_are_current():
    for file, text in pages().items():
        assert (ROOT / "docs" / file).read_text(encoding="utf-8") == text, "run `make reference`"
