"""What a job's steps need of each other and of the machine, checked before the first of them runs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from actstore.commands import NamedPath, check_outputs
from actstore.errors import UsageError, listing, suggestion
from actstore.inputs import find_files
from actstore.jobs.steps import Job, JobStep, read_job
from actstore.jobs.written import Written
from actstore.options import options_of, split_names
from actstore.storage import open_storage
from actstore.store import Selection, Store, stored_model
from actstore.vectors import Vector

# By command: what kind of thing, and the option that names it
_MAKES = {
    **dict.fromkeys(["extract", "import"], ("dataset", "name")),
    **dict.fromkeys(["vector make", "vector import"], ("vector", "name")),
    "probe": ("vector", "save"),
}
_REMOVES = {"remove": "dataset", "vector remove": "vector"}

_Contents = dict[str, set[str]]  # a store's names, by their kind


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
    job = read_job(values["file"], {"store": values.get("store")})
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
    contents: dict[str, _Contents] = {}
    for step in job.steps:
        if step.name == "demo":
            return  # which datasets and vectors it makes is not known here
        for key, store in step.paths("store"):
            with step.blamed(key):
                if store not in contents:
                    contents[store] = _contents(store)
        _check_names(step, contents)
        _apply(step, contents)


def _contents(location: str) -> _Contents:
    storage = open_storage(location)
    if (model := stored_model(storage)) is None:
        return {"dataset": set(), "vector": set()}
    store = Store(storage, model)
    return {"dataset": set(store), "vector": set(store.vectors)}


def _check_names(step: JobStep, contents: dict[str, _Contents]) -> None:
    for key, store, kind, name in _names_used(step):
        if name not in (present := contents[store][kind]):
            advice = suggestion(name, present) or f" At this step it has {listing(sorted(present))}."
            with step.blamed(key):
                raise UsageError(f"{store} has no {kind} {name!r:.100}, and no earlier step makes one.{advice}")


def _apply(step: JobStep, contents: dict[str, _Contents]) -> None:
    """Add the names that the step makes, and take away those that it removes."""
    values = step.values
    if step.name in _MAKES:
        kind, key = _MAKES[step.name]
        contents[values["store"]][kind] |= {values[key]} if values.get(key) else set()
    elif step.name in _REMOVES:
        contents[values["store"]][_REMOVES[step.name]].discard(values["name"])
    elif step.name == "copy":
        contents[values["destination"]]["dataset"].add(values.get("name") or "-".join(_members(values["dataset"])))


def _names_used(step: JobStep) -> Iterator[tuple[str, str, str, str]]:
    """The key, the store, the kind and the name of each dataset or vector that a step reads."""
    store = step.values.get("store", "")
    if step.name in _REMOVES or step.name == "annotate":
        yield "name", store, _REMOVES.get(step.name, "dataset"), step.values["name"]
    for key, parameter in options_of(step.command.function).items():
        if (value := step.values.get(key)) is None:
            continue
        if Vector in parameter.types:
            yield from ((key, store, "vector", name) for name in split_names(value))
        elif Selection in parameter.types:
            is_pair = tuple in step.command.options[key].origins
            its_store, *named = value if is_pair else [store, value] if isinstance(value, str) else [store, *value]
            yield from ((key, its_store, "dataset", name) for dataset in named for name in _members(dataset))


def _members(dataset: str) -> list[str]:
    return [name.strip() for name in dataset.partition("[")[0].split("+")]
