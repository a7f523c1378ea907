"""What a job's steps need of each other and of the machine, checked before the first of them runs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from actstore.commands import NamedPath, check_outputs
from actstore.errors import UsageError, listing, suggestion
from actstore.inputs import find_files
from actstore.jobs.steps import Job, JobStep, members, read_job
from actstore.jobs.written import Written
from actstore.options import split_names
from actstore.storage import open_storage
from actstore.store import Selection, Store, stored_model
from actstore.vectors import Vector

_REMOVES = {"remove": "dataset", "vector remove": "vector"}


class Name(NamedTuple):
    """Of a dataset or a vector."""

    store: str
    kind: str
    name: str


def outside_inputs(job: Job) -> Iterator[tuple[JobStep, str, str]]:
    """The step, key and path of each input that no earlier step may have written, where it is first read."""
    written, seen = Written(), set()
    for step in job.steps:
        for key, path in step.paths("input"):
            if path not in seen and not written.is_named_by(path) and not written.holds(path):
                seen.add(path)
                yield step, key, path
        for _, path in step.paths("output"):
            written.add(path)
        if step.name == "demo":
            for _, path in step.paths("store"):
                written.add(path)


def paths_of_job(values: Mapping[str, Any]) -> list[NamedPath]:
    """The paths in the job file of a `job run` or `job submit`, none of which its own output may replace."""
    job = read_job(values["file"], {"store": values.get("store")}, values.get("set"))
    paths = [one for step in job.steps for one in step.named_paths]
    return [one._replace(role="input") if one.role == "output" else one for one in paths]


def check_writers(job: Job) -> None:
    writers: dict[str, JobStep] = {}
    for step in job.steps:
        for key, path in step.paths("output"):
            with step.blamed(key):
                if "://" in path:
                    raise UsageError(f"results and figures go to files, not to {path}. Name a local file.")
                if writers.setdefault(path, step) is not step:
                    raise UsageError(f"step {writers[path].number} writes {path} too. Name another file.")


def check_needs(job: Job) -> None:
    """Refuse a file, a dataset or a vector that is neither there nor made by an earlier step."""
    check_writers(job)
    kept = {NamedPath("file", "input", str(Path(job.folder, job.name)))}
    kept |= {one for step in job.steps for one in step.named_paths if one.role in ("store", "model")}
    for step, key, path in outside_inputs(job):
        kept.add(NamedPath(key, "input", path))
        with step.blamed(key):
            find_files([path])
    for step in job.steps:
        with step.blamed():
            check_outputs([*kept, *step.named_paths])
    stores: set[str] = set()
    present: set[Name] = set()
    for step in job.steps:
        if step.name == "demo":
            return  # which datasets and vectors it makes is not known here
        for key, store in step.paths("store"):
            with step.blamed(key):
                present |= set() if store in stores else _contents(store)
            stores.add(store)
        _check_names(step, present)
        present.update(names_made(step))
        present.difference_update(names_removed(step))


def _contents(location: str) -> set[Name]:
    storage = open_storage(location)
    if (model := stored_model(storage)) is None:
        return set()
    store = Store(storage, model)
    return {Name(location, "dataset", name) for name in store} | {
        Name(location, "vector", name) for name in store.vectors
    }


def _check_names(step: JobStep, present: set[Name]) -> None:
    for key, (store, kind, name) in names_used(step):
        if (store, kind, name) not in present:
            others = sorted(one.name for one in present if (one.store, one.kind) == (store, kind))
            advice = suggestion(name, others) or f" At this step it has {listing(others)}."
            with step.blamed(key):
                raise UsageError(f"{store} has no {kind} {name!r:.100}, and no earlier step makes one.{advice}")


def names_made(step: JobStep) -> list[Name]:
    """What a step makes or changes."""
    values = step.values
    if step.name in ("extract", "import", "annotate"):
        return [Name(values["store"], "dataset", name) for name in members(values["name"])]
    if step.name == "copy":
        return [Name(values["destination"], "dataset", step.copy_name)]
    return [] if step.saved_vector is None else [Name(values["store"], "vector", step.saved_vector)]


def names_removed(step: JobStep) -> list[Name]:
    return [Name(step.values["store"], _REMOVES[step.name], step.values["name"])] if step.name in _REMOVES else []


def names_used(step: JobStep) -> Iterator[tuple[str, Name]]:
    """Each dataset or vector that a step reads, with the key that names it."""
    store = step.values.get("store", "")
    resumes = step.name == "extract" and "inputs" not in step.values
    if step.name in _REMOVES or step.name == "annotate" or resumes:
        kind = _REMOVES.get(step.name, "dataset")
        yield from (("name", Name(store, kind, name)) for name in members(step.values["name"]))
    for key, parameter in step.command.objects.items():
        if (value := step.values.get(key)) is None:
            continue
        if Vector in parameter.types and not parameter.is_path:
            yield from ((key, Name(store, "vector", name)) for name in split_names(value))
        elif Selection in parameter.types or parameter.is_of_any_store:
            is_pair = step.command.options[key].is_pair
            its_store, *named = value if is_pair else [store, value] if isinstance(value, str) else [store, *value]
            yield from ((key, Name(its_store, "dataset", name)) for dataset in named for name in members(dataset))
