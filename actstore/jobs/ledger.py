"""What a job's steps made when they last ran, so that a rerun can tell its own work from other people's.

The entries lie under jobs/steps/ in the store. Without them, a step behaves as its command does.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from actstore.about import sha256_of
from actstore.errors import StorageError
from actstore.jobs.steps import Job, JobStep
from actstore.records import fingerprint
from actstore.storage import open_storage
from actstore.store import vector_key

# A step that differs only in these makes the same thing, or more or less of it.
_INCIDENTAL = {"store", "table", "output", "plot", "predictions", "overwrite", "workers", "address", "hooks", "layers"}


Labels = dict[str, str | None]  # the digest of each annotated field. None stands for no annotation


class Entry(BaseModel):
    recipe: str
    vector: str | None = None  # its digest
    sources: str | None = None  # a digest of what the vector was made from
    before: dict[str, Labels] = {}  # by dataset: the fields that an `annotate` changed
    after: dict[str, Labels] = {}
    shared: dict[str, list[str]] = {}  # those of its fields whose `after` has changes that the job did not make
    table: list[dict[str, Any]] = []  # that an `annotate` gave


class Ledger:
    """The entry of one step: an `annotate`, or one that saves a vector."""

    def __init__(self, job: Job, step: JobStep) -> None:
        self._step, self._storage = step, open_storage(step.values["store"])
        subject = _subject(job, step)
        earlier = [other for other in job.steps[: step.number - 1] if other.name == step.name]
        repeats = sum(_subject(job, other) == subject for other in earlier)
        self._key = f"jobs/steps/{fingerprint(subject, repeats)}.json"

    def entry(self) -> Entry | None:
        try:
            return Entry.model_validate_json(self._storage.read(self._key) or b"")
        except ValidationError:
            return None

    def recipe(self) -> str | None:
        """A digest of the step's options and of its table. None if the table is not a file on this machine."""
        values = self._step.values
        options = sorted((name, value) for name, value in values.items() if name not in _INCIDENTAL)
        if values.get("table") is None:
            return fingerprint(options)
        table = Path(values["table"])
        return fingerprint(options, sha256_of(table)) if table.is_file() else None

    def record(self, **made: Any) -> None:
        recipe = self.recipe()
        if recipe is not None and (entry := Entry(recipe=recipe, **made)) != self.entry():
            with suppress(StorageError):  # a store that has all that the job makes may be read-only
                self._storage.write(self._key, entry.model_dump_json().encode())

    def stored_vector(self) -> str | None:
        """A digest of the vector that now has the name which this step saves under."""
        content = self._storage.read(vector_key(str(self._step.saved_vector)))
        return None if content is None else hashlib.sha256(content).hexdigest()

    def owns_vector(self) -> bool:
        """Whether the stored vector is the one that this same step made."""
        entry = self.entry()
        return entry is not None and entry.recipe == self.recipe() and entry.vector == self.stored_vector()


def _subject(job: Job, step: JobStep) -> list[object]:
    if step.saved_vector is not None:
        return ["vector", step.saved_vector]
    # A step takes back the labels of its entry, so no other job or table may share that.
    table = step.values.get("table", "")
    as_given = job.relative.get(table, table)
    return [step.name, step.values.get("name"), job.name, as_given]
