"""A job as a list of checked steps, with every path made absolute."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from actstore.commands import COMMANDS, STEPS, Change, Command, NamedPath, Role, paths_of, with_paths
from actstore.errors import ActstoreError, UsageError, flag, listing, message_of, speaking_to, suggestion
from actstore.jobs.syntax import Entry, JobText
from actstore.jobs.variables import NAME, Settings, Value, Variables, parse_settings
from actstore.store import check_name

SHARED = ("store", "workers", "address")  # at the top of a file, these go to every step that takes them
SAVES_VECTOR = {"vector make": "name", "vector import": "name", "probe": "save"}  # the option that names it
_SHAPE = "A job has `steps:`, a list of entries such as `- extract: {inputs: [a.csv], name: a}`."


class JobStep(BaseModel):
    number: int
    name: str
    place: str  # for messages: the file, the line and the step
    values: dict[str, Any]

    @property
    def command(self) -> Command:
        return COMMANDS[self.name]

    @property
    def saved_vector(self) -> str | None:
        """The name under which it saves a vector, if it does."""
        name: str | None = self.values.get(SAVES_VECTOR.get(self.name, ""))
        return name

    @property
    def copy_name(self) -> str:
        """Of the dataset that a `copy` makes."""
        return str(self.values.get("name") or "-".join(members(self.values["dataset"])))

    @contextmanager
    def blamed(self, key: str | None = None) -> Iterator[None]:
        """Have an error say which step it is about."""
        try:
            yield
        except ActstoreError as error:
            raise type(error)(f"{self.place}{f', {key!r}' if key else ''}: {message_of(error)}") from None

    @property
    def named_paths(self) -> list[NamedPath]:
        return paths_of(self.command.options, self.values)

    def paths(self, role: Role) -> list[tuple[str, str]]:
        """Each key, and a path that it holds."""
        return [(one.option, one.path) for one in self.named_paths if one.role == role]

    def with_paths(self, change: Change) -> "JobStep":
        """This step with `change(key, role, path)` in place of each path."""
        return self.model_copy(update={"values": with_paths(self.command.options, self.values, change)})


def members(dataset: str) -> list[str]:
    """The stored datasets in a name such as "a+b[genre = 'x']"."""
    return [name.strip() for name in dataset.partition("[")[0].split("+")]


class Job(BaseModel):
    name: str
    folder: str
    steps: list[JobStep]
    relative: dict[str, str]  # the paths that the file gave relative to itself: as it gave them, by what they became
    address: str | None = None  # of the cluster that is named for the whole job


@speaking_to("terminal")
def read_job(file: str | Path, given: Mapping[str, Any], settings: Settings | None = None) -> Job:
    """Check all of a job file that needs no other file.

    Args:
        given: Takes the place of `store`, `workers` and `address` at its top.
        settings: Take the place of its variables.
    """
    path = Path(os.path.expanduser(file))  # noqa: PTH111 (Path raises on ~unknown)
    text, folder = JobText(path, str(file)), path.absolute().parent.resolve()
    if not isinstance(text.root, yaml.MappingNode):
        raise UsageError(f"{file} is not a job. {_SHAPE}")
    top = text.entries(text.root)
    for key, entry in top.items():
        if key not in (known := (*SHARED, "vars", "steps")):
            advice = suggestion(key, known) or f" The settings are {listing(known)}."
            raise text.error(entry, f"a job has no setting {entry.key!r:.100}.{advice}")
    if "steps" not in top or not isinstance(top["steps"].node, yaml.SequenceNode) or not top["steps"].node.value:
        raise UsageError(f"{file} has no steps. {_SHAPE}")
    replaced = parse_settings(settings)
    variables = _read_variables(text, top.get("vars"), replaced, str(file))
    shared = {key: text.value(top[key]) for key in SHARED if key in top}
    for key, value in shared.items():
        _check(text, top[key], COMMANDS["verify"], key, value, "")  # a command that takes them all
    if given.get("workers") or given.get("address"):
        shared = {"store": shared.get("store")}
    shared |= {key: str(value) for key, value in given.items() if value is not None}

    paths = _Paths(folder)
    steps = [
        _read_step(text, node, number, str(file), shared).with_paths(paths.resolve)
        for number, node in enumerate(top["steps"].node.value, 1)
    ]
    address = None if shared.get("address") is None else str(shared["address"])
    if unused := [name for name in replaced if name not in variables.used]:
        raise UsageError(f"No value in {file} names ${{{unused[0]}}}, so {flag('set')} would change nothing.")
    return Job(name=path.name, folder=str(folder), steps=steps, relative=paths.relative, address=address)


def _read_variables(text: JobText, block: Entry | None, replaced: Mapping[str, Value], file: str) -> Variables:
    """Each may name those before it."""
    variables = Variables()
    if block is not None:
        text.variables = variables
        for entry in text.entries(block.node, "vars").values():
            if not re.fullmatch(NAME, entry.key):
                raise text.error(
                    entry, f"{entry.key!r:.100} cannot name a variable. Use letters, digits, _ and -.", "vars"
                )
            variables.values[entry.key] = replaced[entry.key] if entry.key in replaced else text.value(entry, "vars")
    for name in replaced:
        if name not in variables.values:
            step = suggestion(name, variables.values) or f" Its `vars` has {listing(variables.values)}."
            raise UsageError(f"{file} has no variable {name!r:.100}.{step}")
    return variables


def _read_step(text: JobText, node: yaml.Node, number: int, file: str, shared: Mapping[str, Value]) -> JobStep:
    within = f"step {number}"
    if isinstance(node, yaml.ScalarNode):
        name, options = node.value, None
    elif isinstance(node, yaml.MappingNode) and len(entries := text.entries(node, within)) == 1:
        ((name, options),) = ((entry.key, entry.node) for entry in entries.values())
    else:
        raise text.error(node, "a step is one command. Start each with `-`, and indent its options below it.", within)
    if name not in STEPS:
        advice = suggestion(name, STEPS) or f" The commands are {listing(STEPS, 40)}."
        raise text.error(node, f"{name!r:.100} is not a command that a job can run.{advice}", within)

    command, within = STEPS[name], f"step {number} ({name})"
    values = {key: value for key, value in shared.items() if key in command.options}
    if name == "demo":  # its folder has a default, which is relative to the file like any other
        values |= {key: str(o.default) for key, o in command.options.items() if o.positional and o.default}
    for key, entry in ({} if options is None else text.entries(options, within)).items():
        value = text.value(entry, within)
        if key not in command.options:
            advice = suggestion(key, command.options) or f" Its options are {listing(command.options, 40)}."
            raise text.error(entry, f"there is no option {entry.key!r:.100}.{advice}", within)
        option = command.options[key]
        values[key] = [value] if option.positional and option.repeats and isinstance(value, str) else value
        _check(text, entry, command, key, values[key], within)
    place = f"{file}, line {node.start_mark.line + 1}, {within}"
    step = JobStep(number=number, name=name, place=place, values={k: v for k, v in values.items() if v is not None})
    with step.blamed():
        command.check(step.values)
    return step


def _check(text: JobText, entry: Entry, command: Command, key: str, value: Value, within: str) -> None:
    if value is None:
        return
    option = command.options[key]
    if option.repeats and {int, float} & set(option.types):
        text.count_ranges(entry, value, within)
    try:
        command.check_value(key, value)
        if option.is_pair and "\0" in "".join(value):  # it may name a file, and is not checked as a path
            raise UsageError("it has a character that a path cannot hold. Put single quotes around a backslash.")
        if option.name == "name":
            takes_union = command.name in ("annotate", "info")
            for name in map(str.strip, str(value).split("+")) if takes_union else [str(value)]:
                check_name(name, "dataset or a vector")
    except UsageError as error:
        reason = re.sub(f"^{re.escape(option.mention)} ", "it ", message_of(error))
        raise text.error(entry, reason, ", ".join(filter(None, [within, repr(entry.key)]))) from None


@dataclasses.dataclass
class _Paths:
    folder: Path
    relative: dict[str, str] = dataclasses.field(default_factory=dict)

    def resolve(self, key: str, role: Role, written: str) -> str:
        if "://" in written:
            return written
        expanded = os.path.expanduser(written)  # noqa: PTH111
        path = os.path.normpath(self.folder / expanded)
        is_there = os.path.exists if key == "through" and written != "logits" else os.path.isdir  # a lens is a file
        if role == "model" and not is_there(path) and not written.startswith((".", "/", "~")):
            return written
        if Path(expanded).is_absolute():
            return path
        if key == "inputs" and glob.has_magic(written) and not os.path.exists(path):  # noqa: PTH110
            path = os.path.normpath(Path(glob.escape(str(self.folder)), written))
        self.relative[path] = written
        return path
