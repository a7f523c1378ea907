"""Writes commands.md and api.md from the code's own signatures and docstrings: `make reference`."""

import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import actstore
from actstore import analyze
from actstore.cli.parsing import program
from actstore.commands.table import COMMANDS
from actstore.options import examples_of, options_of
from actstore.store.saved_vectors import Vectors
from actstore.store.selection import Selection

_SHARED = [*(name for name in options_of(Selection.select) if name != "name"), "workers", "address", "device"]
_SHARED += ["output", "plot", "json"]


def click_command(name: str) -> click.Command:
    found: Any = program()
    for word in name.split():
        found = found.get_command(None, word)
    return found


def _plain(text: str) -> str:
    """As Markdown shows it: a star or an angle bracket outside code is no markup."""
    parts = re.split("(`[^`]*`)", text)
    return "".join(part if part.startswith("`") else re.sub(r"([*<|])", r"\\\1", part) for part in parts)


def _line(option: click.Option) -> str:
    flag = ", ".join(sorted(option.opts, key=len))
    choices = "\\|".join(option.type.choices) if isinstance(option.type, click.Choice) else option.metavar
    return f"| `{flag}{'' if option.is_flag else f' {choices}'}` | {_plain(option.help or '')} |"


def commands_page() -> Iterator[str]:
    options = {name: [p for p in click_command(name).params if isinstance(p, click.Option)] for name in COMMANDS}
    models = {option.name: option for name in ("steer", "analyze cosine") for option in options[name]}
    shared = [_line(models[name]) for name in _SHARED]
    yield "# Commands"
    yield (
        "`actstore COMMAND --help` shows the same. A DATASET is a name, or a name with a [filter](reading.md#filters). "
        "Tables go to stdout\nand progress to stderr. The exit status is 0, or 1 for a failure, 2 for a mistyped "
        "command and 130 after Ctrl-C."
    )
    yield "For completion, put the line for your shell in its start-up file:"
    yield (
        '```text\neval "$(_ACTSTORE_COMPLETE=bash_source actstore)"\n'
        'eval "$(_ACTSTORE_COMPLETE=zsh_source actstore)"\n_ACTSTORE_COMPLETE=fish_source actstore | source\n```'
    )
    yield "## Shared options"
    yield "\n".join(["| option | |", "|---|---|", *shared])
    for name, command in COMMANDS.items():
        positional = [o for o in command.options.values() if o.positional]
        arguments = [("{}" if o.required else "[{}]").format(o.flag + ".." * o.repeats) for o in positional]
        needed = [f"{o.flag} {o.name.upper()}" for o in command.options.values() if o.required and not o.positional]
        yield f"## {name}"
        yield f"`{' '.join(['actstore', name, *arguments, *needed])}`"
        yield _plain(click_command(name).help or "")
        if own := [_line(option) for option in options[name] if _line(option) not in shared]:
            yield "\n".join(["| option | |", "|---|---|", *own])
        if flags := [f"`{option.opts[0]}`" for option in options[name] if _line(option) in shared]:
            yield f"Shared: {', '.join(flags)}."
        if examples := examples_of(command.function):
            yield "\n".join(["```text", *examples, "```"])


def public_objects() -> dict[str, Any]:
    """Every public function and class, each class followed by its public fields, methods and properties."""
    found = {}
    for module in (actstore, analyze):
        for name in module.__all__:
            if not inspect.ismodule(item := getattr(module, name)):
                found[f"{module.__name__}.{name}"] = item
    found["store.vectors"] = Vectors
    listed = {}
    for name, item in found.items():
        listed[name] = item
        if inspect.isclass(item):
            members = [*inspect.get_annotations(item), *vars(item)]
            listed |= {f"{name}.{member}": getattr(item, member, None) for member in members if member[0] != "_"}
    return listed


def signature(item: Any) -> inspect.Signature | None:
    """Without annotations. None for a property, and for a class that users are given and do not make."""
    if not (inspect.isroutine(item) and callable(item)) and item not in (actstore.Result, actstore.Vector):
        return None
    parameters = inspect.signature(item).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])


def api_page() -> Iterator[str]:
    yield "# Python"
    yield (
        "These names are public, and later releases keep them working; everything else may change. A function that is "
        "also a\ncommand has its arguments explained under [Commands](commands.md). Where a command takes `--layers`, "
        "`--where` and\nsimilar options, the function takes a selection that `select` has narrowed."
    )
    commands = {command.function: name for name, command in COMMANDS.items()}
    for name, item in public_objects().items():
        is_property = isinstance(item, property | functools.cached_property)
        about = inspect.getdoc(item) if callable(item) or is_property else None
        if not about:  # a field, which its class describes
            continue
        is_member = name.rpartition(".")[0] not in ("actstore", "actstore.analyze", "store")
        yield f"{'###' if is_member else '##'} {'.'.join(name.split('.')[-2:]).removeprefix('actstore.')}"
        if (found := signature(item)) is not None:
            yield f"`{name.rpartition('.')[2]}{found}`"
        if inspect.isfunction(item) and item in commands:
            link = f"[{commands[item]}](commands.md#{commands[item].replace(' ', '-')})"
            yield f"{_plain(about.partition(chr(10))[0])} See {link}."
        else:
            yield re.sub(r"(?m)^    (\w+):", r"- `\1`:", _plain(about))


def pages() -> dict[str, str]:
    return {"commands.md": "\n\n".join(commands_page()) + "\n", "api.md": "\n\n".join(api_page()) + "\n"}


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8")
