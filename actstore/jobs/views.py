"""The stores as a job's steps see them: as if the job were running for the first time.

A dataset that the job makes has only the hooks that it asked for, and no annotation of a later step. A vector that
a step made before is made anew from what the step now sees.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from actstore.hooks import canonical, in_order
from actstore.jobs.ledger import Ledger
from actstore.jobs.on_gpus import run_beside_model, runs_model_whole
from actstore.jobs.steps import Job, JobStep
from actstore.results import Result
from actstore.runtime import Executor
from actstore.storage import open_storage
from actstore.store import Dataset, Selection, Store, open_store

_Name = tuple[str, str]  # of a store, and of a dataset in it


class JobView:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._hooks: dict[_Name, list[str]] = {}
        self._annotated: dict[_Name, int] = {}  # the number of the last annotation of a step that has been passed
        self._ahead = [step for step in job.steps if step.name == "annotate"]

    def open(self, location: str | Path) -> Store:
        return _SeenStore(open_store(location), self)

    def run(self, step: JobStep, cluster: Executor) -> Result:
        """Run a step, unless it is an annotation that is done."""
        result = self.earlier_annotation(step)
        if result is not None:
            result = step.command.deliver(result, step.command.check(step.values))
        elif cluster.on_ray and runs_model_whole(step):
            result = run_beside_model(step, self.open, cluster)
        else:
            result = step.command.run(self.values_for(step), self.open)
            self._record(step, result)
        self.pass_by(step)
        return result

    def values_for(self, step: JobStep) -> dict[str, Any]:
        if step.saved_vector is not None and Ledger(self._job, step).owns_vector():
            return step.values | {"overwrite": True}
        return step.values

    def earlier_annotation(self, step: JobStep) -> Result | None:
        """What an `annotate` gave, if the dataset has the labels of this very table, after those of earlier steps."""
        if step.name != "annotate" or (entry := (ledger := Ledger(self._job, step)).entry()) is None:
            return None
        numbers = _numbers(_stored(step), entry.made[-1:])
        is_in_order = numbers and numbers[0] > self._annotated.get(_dataset_of(step), 0)
        if not is_in_order or entry.recipe != ledger.recipe():
            return None
        return Result(entry.table, notes=[f"{step.values['name']} has these labels already, so nothing was written."])

    def _record(self, step: JobStep, result: Result) -> None:
        if step.saved_vector is not None:
            ledger = Ledger(self._job, step)
            ledger.record([str(ledger.stored_vector())])
        elif step.name == "annotate":
            ledger, latest = Ledger(self._job, step), [one.fingerprint for one in _stored(step).annotations[-1:]]
            entry = ledger.entry()
            ledger.record([*(entry.made if entry else []), *latest], result.records())

    def pass_by(self, step: JobStep) -> None:
        """Let later steps see what this one, which is done, has made."""
        values = step.values
        if step.name == "annotate":
            self._ahead.remove(step)
            numbers = self._own_annotations(step, stored := _stored(step))
            self._annotated[_dataset_of(step)] = max(numbers, default=len(stored.annotations))
        elif step.name == "remove":
            self._hooks.pop(_dataset_of(step), None)
            self._annotated.pop(_dataset_of(step), None)
        elif step.name == "import":
            self._add_hooks(_dataset_of(step), [values["hook"]], is_maker=True)
        elif step.name == "copy":
            copied = self.open(values["store"])[values["dataset"]].select(**_picking(step))
            name = open_storage(values["destination"]).location, step.copy_name
            self._add_hooks(name, copied.hooks, is_maker=True)
        elif step.name == "extract" and not step.command.check(values).get("dry_run"):
            picking = {"hooks": "resid", **_picking(step)} if "inputs" in values else _picking(step)
            asked = open_store(values["store"])[values["name"]].select(**picking).hooks if picking else []
            self._add_hooks(_dataset_of(step), asked, is_maker="inputs" in values)

    def _add_hooks(self, dataset: _Name, hooks: Iterable[str], *, is_maker: bool) -> None:
        """A step that only adds hooks to a dataset from elsewhere hides none."""
        if is_maker or dataset in self._hooks:
            self._hooks.setdefault(dataset, []).extend(hooks)

    def _own_annotations(self, step: JobStep, dataset: Dataset) -> list[int]:
        entry = Ledger(self._job, step).entry()
        return _numbers(dataset, entry.made) if entry else []

    def visible(self, dataset: Dataset) -> Dataset:
        name = dataset.storage.location, dataset.name
        ahead = (step for step in self._ahead if _dataset_of(step) == name)
        early = [number for step in ahead for number in self._own_annotations(step, dataset)]
        return dataset.as_of(max(min(early) - 1, self._annotated.get(name, 0))) if early else dataset

    def narrowed(self, selection: Selection) -> Selection:
        names = [(dataset.storage.location, dataset.name) for dataset in selection.union.datasets]
        asked = [self._hooks[name] for name in names if name in self._hooks]
        if not asked:
            return selection
        shared = set(map(canonical, selection.hooks)).intersection(*(map(canonical, hooks) for hooks in asked))
        spelled = {canonical(hook): hook for hook in reversed(asked[0])}  # a hook may have two names
        return selection.at(in_order(spelled[hook] for hook in shared))


class _SeenStore(Store):
    def __init__(self, store: Store, view: JobView) -> None:
        super().__init__(store._storage, store.model)
        self._view = view

    def __getitem__(self, name: str) -> Selection:
        return self._view.narrowed(super().__getitem__(name))

    def _dataset(self, name: str) -> Dataset:
        return self._view.visible(super()._dataset(name))


def _dataset_of(step: JobStep) -> _Name:
    return open_storage(step.values["store"]).location, step.values["name"]


def _stored(step: JobStep) -> Dataset:
    return open_store(step.values["store"])._dataset(step.values["name"])


def _picking(step: JobStep) -> dict[str, Any]:
    return {name: step.values[name] for name in ("hooks", "layers") if name in step.values}


def _numbers(dataset: Dataset, fingerprints: list[str]) -> list[int]:
    return [one.number for one in dataset.annotations if one.fingerprint in fingerprints]
