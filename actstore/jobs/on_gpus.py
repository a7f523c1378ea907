"""Steps that run a model in one piece, such as `steer`. On a cluster with GPUs, one of its workers runs them."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from actstore.about import about_path
from actstore.commands import COMMANDS, Opener, Role, paths_of, with_paths
from actstore.errors import speaking_to
from actstore.inputs import local_files
from actstore.jobs.shipping import mirrored
from actstore.jobs.steps import JobStep
from actstore.results import Result
from actstore.runtime import Executor

_OF_THE_DRIVER = ("output", "plot", "figure", "workers", "address")


def runs_model_whole(step: JobStep) -> bool:
    """`extract`, `verify` and `sweep` hand their own work out to the workers."""
    if step.name == "classify":
        return "text" in step.values or "inputs" in step.values
    return step.name in ("steer", "analyze heads", "analyze attention")


def run_beside_model(step: JobStep, opener: Opener, executor: Executor) -> Result:
    """Run the step on a GPU of the cluster or, if there can be none, here. Its outputs are written here."""
    command = step.command
    values = command.check(step.values)
    own = {name: value for name, value in step.values.items() if name not in _OF_THE_DRIVER}
    device = values.get("device", "auto")
    if not executor.uses_gpus(device):
        return command.deliver(command.run(own, opener), values)
    sources = [one.path for one in paths_of(command.options, own) if one.role == "input" and "://" not in one.path]
    files = [file for source in sources for found in local_files(source) for file in (found, about_path(found))]
    task = _Task(step.name, own, {str(file): file.read_bytes() for file in files if file.exists()}, opener)
    (result,) = executor.map(_Task.run, [task], check=lambda: None, device=device)
    return command.deliver(result, values)


@dataclass(frozen=True)
class _Task:
    command: str
    values: dict[str, Any]
    files: dict[str, bytes]  # its inputs, which the worker's machine may lack
    opener: Opener

    @speaking_to("terminal")
    def run(self) -> Result:
        command = COMMANDS[self.command]
        with tempfile.TemporaryDirectory() as scratch:
            for path, content in self.files.items():
                file = Path(mirrored(Path(scratch), path))
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)

            def moved(option: str, role: Role, path: str) -> str:
                return mirrored(Path(scratch), path) if role == "input" and "://" not in path else path

            result = command.run(with_paths(command.options, self.values, moved), self.opener)
        result.notes = [note.replace(scratch, "") for note in result.notes]
        return result
