"""The labels that a job's steps see. On a rerun, the store already has those of every `annotate` step."""

import contextlib
from collections.abc import Callable

from actstore.errors import ActstoreError, flag, listing
from actstore.jobs.ledger import Entry, Labels, Ledger
from actstore.jobs.steps import Job, JobStep, members
from actstore.results import Result
from actstore.storage import open_storage
from actstore.store import Dataset, open_store, restore_annotations, token_column, token_field


class JobLabels:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._ahead = [step for step in job.steps if step.name == "annotate"]
        self._given: dict[tuple[str, str], Labels] = {}  # by store and dataset: by the steps that have been passed

    def visible(self, dataset: Dataset) -> Dataset:
        """The dataset without what the steps that are still ahead wrote in an earlier run."""
        earlier = self._changed_by(self._ahead, dataset)
        if not earlier:
            return dataset
        given = self._given.get((dataset.storage.location, dataset.name), {})
        labels = {**dataset.labels, **{field: given.get(field, digest) for field, digest in earlier.items()}}
        return dataset.with_labels(_present(labels))

    def _changed_by(self, steps: list[JobStep], dataset: Dataset) -> Labels:
        """The fields that these steps changed when they last ran, as the first of them found each."""
        labels: Labels = {}
        for entry in reversed(self._entries(steps, dataset)):
            labels |= entry.before.get(dataset.name, {})
        return labels

    def _entries(self, steps: list[JobStep], dataset: Dataset) -> list[Entry]:
        here = [step for step in steps if _location(step) == dataset.storage.location]
        entries = [Ledger(self._job, step).entry() for step in here if dataset.name in members(step.values["name"])]
        return [entry for entry in entries if entry is not None]

    def _leftovers(self, dataset: Dataset) -> tuple[Labels, list[str]]:
        """Of the fields that differ from `visible`'s: its digests for those that only the job wrote, and the rest."""
        visible = self.visible(dataset).labels
        entries = self._entries(self._ahead, dataset)
        own = {pair for entry in entries for pair in entry.after.get(dataset.name, {}).items()}
        shared = {field for entry in entries for field in entry.shared.get(dataset.name, ())}
        differing = [field for field in visible | dataset.labels if visible.get(field) != dataset.labels.get(field)]
        others = [field for field in differing if field in shared or (field, dataset.labels.get(field)) not in own]
        return {field: visible.get(field) for field in differing if field not in others}, others

    def takes_back(self, step: JobStep) -> bool:
        """Whether `annotate` would first take back labels of an earlier run."""
        return step.name == "annotate" and any(self._leftovers(dataset)[0] for dataset in _datasets(step))

    def annotate(self, step: JobStep, run: Callable[[], Result]) -> Result:
        """Run an `annotate` step on the labels that a first run would meet, unless that would undo others' changes."""
        datasets = _datasets(step)
        before = {dataset.name: self.visible(dataset).labels for dataset in datasets}
        leftovers = {dataset.name: self._leftovers(dataset) for dataset in datasets}
        try:
            for dataset in datasets:
                restore_annotations(dataset, leftovers[dataset.name][0])
            result = run()
        except BaseException:
            with contextlib.suppress(ActstoreError):
                for dataset in datasets:
                    restore_annotations(dataset, {one: dataset.labels.get(one) for one in leftovers[dataset.name][0]})
            raise
        self._record(step, before, {name: others for name, (_, others) in leftovers.items()}, result)
        return result

    def earlier_result(self, step: JobStep) -> Result | None:
        """What an `annotate` step gave, if running it again would only repeat that."""
        if step.name != "annotate":
            return None
        ledger = Ledger(self._job, step)
        entry = ledger.entry()
        if entry is None or entry.recipe != ledger.recipe():
            return None
        for dataset in _datasets(step):
            before, after = entry.before[dataset.name], entry.after[dataset.name]
            changed_later = self._changed_by([other for other in self._ahead if other is not step], dataset)
            lasting = {field: digest for field, digest in after.items() if field not in changed_later}
            is_stored = dataset.with_labels(_present(after)).labels == _present(after)
            if not (is_stored and _has(self.visible(dataset), before) and _has(dataset, lasting)):
                return None
        return Result(entry.table, notes=[f"{step.values['name']} has these labels already, so nothing was written."])

    def _record(
        self, step: JobStep, before: dict[str, dict[str, str]], others: dict[str, list[str]], result: Result
    ) -> None:
        ledger = Ledger(self._job, step)
        fields = [field for row in result.records() for field in (row["column"], token_field(row["column"]))]
        if (earlier := ledger.entry()) is not None:  # the entries of later steps still speak of its former fields
            fields += [field for labels in earlier.after.values() for field in labels]
        shared = {name: [field for field in some if field in fields] for name, some in others.items()}
        if columns := {token_column(field): None for some in shared.values() for field in some}:
            result.notes.append(
                f"{listing(columns)} was also changed outside this job, so the rows that the table does not name keep "
                f"their values. To start from the table alone, first run annotate with {flag('drop')}."
            )
        after = {dataset.name: dataset.labels for dataset in _datasets(step)}
        ledger.record(
            shared=shared,
            before={name: {field: labels.get(field) for field in fields} for name, labels in before.items()},
            after={name: {field: labels.get(field) for field in fields} for name, labels in after.items()},
            table=result.records(),
        )

    def pass_by(self, step: JobStep) -> None:
        self._ahead.remove(step)
        if (entry := Ledger(self._job, step).entry()) is not None:
            for name, labels in entry.after.items():
                self._given.setdefault((_location(step), name), {}).update(labels)

    def forget(self, location: str, name: str) -> None:
        self._given.pop((location, name), None)


def _location(step: JobStep) -> str:
    return open_storage(step.values["store"]).location


def _datasets(step: JobStep) -> list[Dataset]:
    store = open_store(step.values["store"])
    return [store._dataset(name) for name in members(step.values["name"])]


def _present(labels: Labels) -> dict[str, str]:
    return {field: digest for field, digest in labels.items() if digest is not None}


def _has(dataset: Dataset, labels: Labels) -> bool:
    return all(dataset.labels.get(field) == digest for field, digest in labels.items())
