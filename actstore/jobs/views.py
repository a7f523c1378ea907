"""The stores as a job's steps see them: as if the job were running for the first time.

A dataset that the job makes has only the hooks that it asked for, and no annotation of a later step. A vector that
a step made before is made anew from what the step now sees.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from actstore.hooks import canonical, in_order
from actstore.jobs.labels import JobLabels
from actstore.jobs.ledger import Ledger
from actstore.jobs.needs import names_used
from actstore.jobs.on_gpus import run_beside_model, runs_model_whole
from actstore.jobs.steps import Job, JobStep
from actstore.records import fingerprint
from actstore.results import Result
from actstore.runtime import Executor
from actstore.storage import open_storage
from actstore.store import Dataset, Selection, Store, open_store

_Name = tuple[str, str]  # of a store, and of a dataset in it


class JobView:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._hooks: dict[_Name, list[str]] = {}
        self.labels = JobLabels(job)

    def open(self, location: str | Path) -> Store:
        return _SeenStore(open_store(location), self)

    def run(self, step: JobStep, cluster: Executor) -> Result:
        """Run a step, unless it is an annotation that is done."""
        result = self.labels.earlier_result(step)
        if result is not None:
            result = step.command.deliver(result, step.command.check(step.values))
        elif cluster.on_ray and runs_model_whole(step):
            result = run_beside_model(step, self.open, cluster)
        else:
            result = self._run_and_record(step)
        self.pass_by(step)
        return result

    def values_for(self, step: JobStep) -> dict[str, Any]:
        if step.saved_vector is not None and Ledger(self._job, step).owns_vector():
            return step.values | {"overwrite": True}
        return step.values

    def _run_and_record(self, step: JobStep) -> Result:
        if step.name == "annotate":
            return self.labels.annotate(step, lambda: step.command.run(step.values, self.open))
        result = step.command.run(self.values_for(step), self.open)
        if step.saved_vector is not None:
            ledger = Ledger(self._job, step)
            ledger.record(vector=ledger.stored_vector(), sources=self._sources(step))
        return result

    def has_made_vector(self, step: JobStep) -> bool:
        """Whether the store has the vector that this step made from the very rows that it would read now."""
        ledger = Ledger(self._job, step)
        entry = ledger.entry()
        return entry is not None and ledger.owns_vector() and entry.sources == self._sources(step)

    def _sources(self, step: JobStep) -> str:
        read = [self.open(one.store)[one.name] for _, one in names_used(step) if one.kind == "dataset"]
        facts = [(one.record.fingerprint, one.union.first.labels, one.hooks) for one in read]
        return fingerprint(facts, _picking(step))

    def pass_by(self, step: JobStep) -> None:
        """Let later steps see what this one, which is done, has made."""
        values = step.values
        if step.name == "annotate":
            self.labels.pass_by(step)
        elif step.name == "remove":
            self._hooks.pop(_dataset_of(step), None)
            self.labels.forget(*_dataset_of(step))
        elif step.name == "import":
            self._add_hooks(_dataset_of(step), [values["hook"]], is_maker=True)
        elif step.name == "copy":
            name = open_storage(values["destination"]).location, step.copy_name
            self._add_hooks(name, self.copied_hooks(step), is_maker=True)
        elif step.name == "extract" and not step.command.check(values).get("dry_run"):
            picking = {"hooks": "resid", **_picking(step)} if "inputs" in values else _picking(step)
            asked = open_store(values["store"])[values["name"]].select(**picking).hooks if picking else []
            self._add_hooks(_dataset_of(step), asked, is_maker="inputs" in values)

    def copied_hooks(self, step: JobStep) -> Iterable[str]:
        return self.open(step.values["store"])[step.values["dataset"]].select(**_picking(step)).hooks

    def _add_hooks(self, dataset: _Name, hooks: Iterable[str], *, is_maker: bool) -> None:
        """A step that only adds hooks to a dataset from elsewhere hides none."""
        if is_maker or dataset in self._hooks:
            self._hooks.setdefault(dataset, []).extend(hooks)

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
        return self._view.labels.visible(super()._dataset(name))


def _dataset_of(step: JobStep) -> _Name:
    return open_storage(step.values["store"]).location, step.values["name"]


def _picking(step: JobStep) -> dict[str, Any]:
    return {name: step.values[name] for name in ("hooks", "layers") if name in step.values}
