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
from actstore.options import description_of, options_of
from actstore.store.saved_vectors import Vectors
from actstore.store.selection import Selection

# Options that several commands share: the group's name, a command that has them, and their flags.
_GROUPS = {
    "output": ("info", "--output --json"),
    "selection": (
        "analyze cosine",
        " ".join(o.flag for o in options_of(Selection.select).values() if o.name != "name"),
    ),
    "Ray": ("analyze cosine", "--workers --address"),
    "map": ("analyze pca", "--color --tokens --max-points --seed"),
    "steering": (
        "steer",
        "--hooks --at --mode --relative --temperature --top-p --frequency-penalty --seed --no-bos --chat --system",
    ),
    "job file": ("job run", "--store --set"),
    "dashboard": ("job list", "--address"),
}
# Shared options that belong to no group, each with a command that has it.
_SINGLES = {
    "--plot": "sweep",
    "--device": "sweep",
    "--precision": "sweep",
    "--model": "sweep",
    "--overwrite": "probe",
    "--seed": "probe",
}
# Arguments that the page's introduction explains, and those whose line only repeats their name.
_SAID_ALREADY = re.compile(
    r"STORE: .* gs://BUCKET/PREFIX\.|ID: The job's id, .*|DATASETS: One or more datasets\."
    r"|(DATASETS?|VECTOR|TEXT): The (datasets? (to|whose)|vector to|text to|name of the) [\w ]+\."
)
# Of these classes, users call only these members. The others serve actstore's own analyses.
_FOR_USERS = {
    "actstore.Selection": "select columns rows to_numpy to_torch to_dask to_xarray save batches",
    "actstore.Store": "info",
}


def click_command(name: str) -> click.Command:
    found: Any = program()
    for word in name.split():
        found = found.get_command(None, word)
    return found


def _plain(text: str) -> str:
    """As Markdown shows it: a star or an angle bracket outside code is no markup."""
    parts = re.split("(`[^`]*`)", text)
    return "".join(part if part.startswith("`") else re.sub(r"([*<|])", r"\\\1", part) for part in parts)


@functools.cache
def _lines(command: str) -> dict[str, str]:
    """Return a list item for each option of a command, by its long flag."""
    lines = {}
    for option in click_command(command).params:
        if isinstance(option, click.Option):
            flags = sorted(option.opts, key=len)
            value = "|".join(option.type.choices) if isinstance(option.type, click.Choice) else option.metavar
            usage = ", ".join(flags) if option.is_flag else f"{', '.join(flags)} {value}"
            lines[flags[-1]] = f"- `{usage}`: {_plain((option.help or '').partition(' Range: ')[0])}"
    return lines


def _group_lines(group: str) -> dict[str, str]:
    command, flags = _GROUPS[group]
    return {flag: _lines(command)[flag] for flag in flags.split()}


def _takes(command: str, group: str) -> bool:
    """Whether a command has all the flags of a group, and explains at least a third of them in the same words."""
    own, shared = _lines(command), _group_lines(group)
    alike = own.items() & shared.items()
    return shared.keys() <= own.keys() and 3 * len(alike) >= len(shared)


@functools.cache
def _shared_lines() -> dict[str, str]:
    """Return the anchor of the section that holds each shared option's line."""
    anchors = {line: f"{_anchor(group)}-options" for group in _GROUPS for line in _group_lines(group).values()}
    return anchors | {_lines(command)[flag]: "other-shared-options" for flag, command in _SINGLES.items()}


def _options(command: str) -> Iterator[str]:
    """Yield the list of a command's own options, and a sentence that names the shared ones."""
    groups = [group for group in _GROUPS if _takes(command, group)]
    in_groups = {line for group in groups for line in _group_lines(group).values()}
    lines = {flag: line for flag, line in _lines(command).items() if line not in in_groups}
    anchors = _shared_lines()
    if own := [line for line in lines.values() if line not in anchors]:
        yield "\n".join(own)
    names = [f"[{group}](#{_anchor(group)}-options)" for group in groups if group != "output"]
    names += [f"[`{flag}`](#{anchors[line]})" for flag, line in lines.items() if line in anchors]
    if names:
        yield f"Shared options: {', '.join(names)}."


def _anchor(heading: str) -> str:
    return heading.lower().replace(" ", "-")


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`actstore COMMAND --help` shows the same, with examples and the range of each number. A STORE is a folder,\n"
        "s3://BUCKET/PREFIX or gs://BUCKET/PREFIX. A DATASET is a name, or a name with a\n"
        "[filter](reading.md#filters). A VECTOR is a saved vector's name, and an ID is what `job submit` prints.\n"
        "Tables go to stdout and progress to stderr. The exit status is 0, or 1 for a failure, 2 for a mistyped\n"
        "command and 130 after Ctrl-C."
    )
    yield "For completion, put the line for your shell in its start-up file:"
    yield (
        '```text\neval "$(_ACTSTORE_COMPLETE=bash_source actstore)"\n'
        'eval "$(_ACTSTORE_COMPLETE=zsh_source actstore)"\n_ACTSTORE_COMPLETE=fish_source actstore | source\n```'
    )
    yield "## Shared options"
    without_output = ", ".join(f"`{name}`" for name in COMMANDS if not _takes(name, "output"))
    yield (
        f"Every command but {without_output} takes the output options. Each command names the other groups that it\n"
        "takes. If it also lists one of their options, its own line applies."
    )
    for group in _GROUPS:
        yield f"### {group[0].upper()}{group[1:]} options"
        yield "\n".join(_group_lines(group).values())
    yield "### Other shared options"
    yield "\n".join(_lines(command)[flag] for flag, command in _SINGLES.items())
    for name, command in COMMANDS.items():
        positional = [o for o in command.options.values() if o.positional]
        arguments = [("{}" if o.required else "[{}]").format(o.flag + ".." * o.repeats) for o in positional]
        needed = [f"{o.flag} {o.name.upper()}" for o in command.options.values() if o.required and not o.positional]
        yield f"## {name}"
        yield f"`{' '.join(['actstore', name, *arguments, *needed])}`"
        for paragraph in (click_command(name).help or "").split("\n\n"):
            if not _SAID_ALREADY.fullmatch(paragraph):
                yield _plain(paragraph)
        yield from _options(name)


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


def _described(item: Any) -> str:
    """Return a docstring as Markdown. The arguments of `select` that commands share are left to their page."""
    about = inspect.getdoc(item) or ""
    if item is Selection.select:
        shared = "Its arguments are the [selection options](commands.md#selection-options) of the commands, and:"
        return f"{_plain(description_of(item))}\n\n{shared}\n- `name`: {_plain(options_of(item)['name'].help)}"
    return re.sub(r"(?m)^    (\w+):", r"- `\1`:", _plain(about))


def _is_for_users(name: str) -> bool:
    owner, _, member = name.rpartition(".")
    return owner not in _FOR_USERS or member in _FOR_USERS[owner].split()


def api_page() -> Iterator[str]:
    commands = {command.function: name for name, command in COMMANDS.items()}
    calls, sections = [], []
    for name, item in public_objects().items():
        is_property = isinstance(item, property | functools.cached_property)
        if not (callable(item) or is_property) or not inspect.getdoc(item):  # a field, which its class describes
            continue
        title = ".".join(name.split(".")[-2:]).removeprefix("actstore.")
        if inspect.isfunction(item) and item in commands:
            calls.append(f"- [{commands[item]}](commands.md#{_anchor(commands[item])}): `{title}{signature(item)}`")
        elif _is_for_users(name):
            is_member = name.rpartition(".")[0] not in ("actstore", "actstore.analyze", "store")
            sections.append(f"{'###' if is_member else '##'} {title}")
            if (found := signature(item)) is not None:
                sections.append(f"`{name.rpartition('.')[2]}{found}`")
            sections.append(_described(item))
    yield "# Python"
    yield "These names are public, and later releases keep them working. Everything else may change."
    yield "## Functions that are also commands"
    yield (
        "Each link explains the function and its arguments. Where a command takes `--layers`, `--where` and similar\n"
        "options, the function takes a selection that `select` has narrowed."
    )
    yield "\n".join(calls)
    yield from sections


def pages() -> dict[str, str]:
    return {"commands.md": "\n\n".join(commands_page()) + "\n", "api.md": "\n\n".join(api_page()) + "\n"}


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8")
