"""The labels that a job's steps see. On a rerun, the store already has those of every `annotate` step."""

from actstore.jobs.ledger import Labels, Ledger
from actstore.jobs.steps import Job, JobStep, members
from actstore.results import Result
from actstore.storage import open_storage
from actstore.store import Dataset, open_store, token_field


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
        for step in reversed(steps):
            is_about_it = _location(step) == dataset.storage.location and dataset.name in members(step.values["name"])
            if is_about_it and (entry := Ledger(self._job, step).entry()) is not None:
                labels |= entry.before.get(dataset.name, {})
        return labels

    def seen_by(self, step: JobStep) -> dict[str, Labels]:
        return {dataset.name: dict(self.visible(dataset).labels) for dataset in _datasets(step)}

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

    def record(self, step: JobStep, before: dict[str, Labels], result: Result) -> None:
        fields = [field for row in result.records() for field in (row["column"], token_field(row["column"]))]
        after = {dataset.name: dataset.labels for dataset in _datasets(step)}
        Ledger(self._job, step).record(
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
