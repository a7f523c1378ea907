"""The paths among a command's values, and the check that it writes over none that it reads."""

import glob
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from actstore.drafts import check_output, local_path
from actstore.errors import ActstoreError, UsageError, flag
from actstore.options import Option

Role = Literal["store", "model", "input", "output"]
Change = Callable[[str, Role, str], str]  # from an option's name, the role and the path, to another path


class NamedPath(NamedTuple):
    option: str
    role: Role
    path: str


def with_paths(options: Mapping[str, Option], values: Mapping[str, Any], change: Change) -> dict[str, Any]:
    """The values, with each path replaced by what `change` makes of it."""
    changed = dict(values)
    for name, value in values.items():
        option = options[name]
        if value is None:
            continue
        if option.is_pair:
            changed[name] = [change(name, "store", str(value[0])), value[1]]
        elif option.is_path and isinstance(value, list | tuple):
            changed[name] = [change(name, _role(option, values), str(item)) for item in value]
        elif option.is_path and not (float in option.types and _is_number(value)):
            changed[name] = change(name, _role(option, values), str(value))
    return changed


def paths_of(options: Mapping[str, Option], values: Mapping[str, Any]) -> list[NamedPath]:
    found = []

    def collect(option: str, role: Role, path: str) -> str:
        found.append(NamedPath(option, role, path))
        return path

    with_paths(options, values, collect)
    return found


def _role(option: Option, values: Mapping[str, Any]) -> Role:
    if option.name in ("store", "destination", "folder"):
        return "store"
    is_release_and_id = option.name == "file" and values.get("neuron") is not None and ":" in str(values["file"])
    if (
        option.name in ("model", "through") or is_release_and_id
    ):  # a folder or a file if there is one, and otherwise a name
        return "model"
    return "output" if option.is_output else "input"


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def check_outputs(paths: Iterable[NamedPath]) -> None:
    """Refuse an output that is also read, that is written twice, or that belongs to a store."""
    paths = list(paths)
    stores = {_real(one.path) for one in paths if one.role == "store"}
    read = [one.path for one in paths if one.role in ("input", "model")]
    writers: dict[Path, str] = {}
    for option, _, path in (one for one in paths if one.role == "output"):
        check_output(path, stores)
        if (other := writers.setdefault(_real(path), option)) != option:
            raise UsageError(f"{flag(other)} and {flag(option)} both name {path}. Name two files.")
        if os.path.exists(_real(path)) and any(_is_among(_real(path), source) for source in read):  # noqa: PTH110
            raise UsageError(f"{path} is an input, and {flag(option)} would replace it. Name another file.")


def _real(path: str) -> Path:
    return Path(os.path.realpath(local_path(path)))


def _is_among(file: Path, source: str) -> bool:
    """Whether an existing file is one of those that a path, a folder or a glob names, under any of its names."""
    from actstore.inputs import local_files

    if "://" in source:
        return False
    if _real(source) in file.parents:
        return True
    named = [_real(source)]
    if glob.has_magic(source) or os.path.isdir(named[0]):  # noqa: PTH112
        with suppress(ActstoreError):
            named += local_files(source)
    return any(os.path.exists(one) and one.samefile(file) for one in named)  # noqa: PTH110
