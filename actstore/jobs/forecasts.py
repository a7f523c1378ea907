"""`job run --dry-run`: what each step would do to the stores as they are now.

Each step is rehearsed: its command runs its own checks, and stops where its work would begin.
"""

import secrets
from typing import Any, Literal, NamedTuple

from rich.filesize import decimal

from actstore.errors import ActstoreError, UsageError, flag, message_of, worded
from actstore.hooks import HookMenu
from actstore.jobs.ledger import Ledger
from actstore.jobs.needs import Name, names_made, names_removed, names_used
from actstore.jobs.steps import Job, JobStep
from actstore.jobs.views import JobView
from actstore.jobs.written import Written
from actstore.notes import collected_notes
from actstore.records import ModelRecord
from actstore.rehearsal import Rehearsal, WorkBegins, rehearsing
from actstore.storage import open_storage
from actstore.store import check_model, open_store, stored_model

_NOT_REHEARSED = ("demo", "verify", "remove", "vector remove")
_READ_THE_STORE = ("info", "report", "vector list")
_CAN_BE_DONE = ("extract", "import", "annotate", "copy", "vector make", "vector import")
_LEFT_OUT = ("workers", "address", "device")  # the machine that will run the job may not be this one


class Forecast(NamedTuple):
    status: Literal["done", "run", "refused"]
    reason: str = ""


class Forecaster:
    """Ask it about a job's steps in their order."""

    def __init__(self, job: Job) -> None:
        self._job, self._view = job, JobView(job)
        self._changers: dict[Name, int] = {}  # the last step that would make, change or remove each
        self._removed: set[Name] = set()
        self._written = Written()
        self._models: dict[str, ModelRecord] = {}  # of the stores that steps would make
        self._hooks: dict[Name, list[str]] = {}  # that a dataset would have, where that is known
        self._demo = 0

    def forecast(self, step: JobStep) -> Forecast:
        try:
            with collected_notes(also_urgent=True):
                forecast = self._forecast(step)
                if forecast.status == "done":
                    self._view.pass_by(step)
        except ActstoreError as error:
            forecast = Forecast("refused", message_of(error))
        if forecast.status != "done":
            self._changers |= dict.fromkeys([*names_made(step), *names_removed(step)], step.number)
            self._removed |= set(names_removed(step))
        if step.name == "demo":
            self._demo = step.number
        for name in names_removed(step):
            self._hooks.pop(name, None)
        for _, path in step.paths("output"):
            self._written.add(path)
        return forecast._replace(reason=worded(forecast.reason))

    def _forecast(self, step: JobStep) -> Forecast:
        if step.name in _NOT_REHEARSED:
            return Forecast("run")
        if any(self._written.is_named_by(path) for _, path in step.paths("input")):
            return Forecast("run", "It reads a file that an earlier step writes, so it is checked when it runs.")
        if awaited := max([self._demo, *(self._changers.get(name, 0) for name in self._needed_by(step))]):
            return self._after(step, awaited)
        if step.name == "extract":
            return self._extraction(step)
        if self._removed.intersection(names_made(step)):
            return Forecast("run")
        if self._view.labels.earlier_result(step) is not None:
            return Forecast("done", "The dataset has these labels.")
        if step.name == "vector make" and not step.paths("model") and self._view.has_made_vector(step):
            return Forecast("done", "The store has this vector.")
        values = _local(self._view.values_for(step))
        if self._view.labels.takes_back(step):
            if "table" not in values:
                return Forecast("run")
            values["overwrite"] = True  # the columns that it meets now are its own
        if step.name in _CAN_BE_DONE:
            values.pop("output", None)
        try:
            # Only the new vector shows whether it is the one that has its name.
            with rehearsing(Rehearsal(may_read_activations=self._meets_a_vector(step))):
                step.command.run(values, self._view.open)
            is_done = step.name in _CAN_BE_DONE
        except WorkBegins:
            is_done = step.name == "copy" and self._is_copied(step)  # it would go on only to look for damage
        return Forecast("done", "The store has what it makes.") if is_done else Forecast("run")

    def _needed_by(self, step: JobStep) -> list[Name]:
        """What it names or, if it reads the store as a whole, all that earlier steps change there."""
        store = step.values.get("store", "")
        if step.name in _READ_THE_STORE or (step.name == "vector import" and not stored_model(open_storage(store))):
            return [name for name in self._changers if name.store == store]
        return [name for _, name in names_used(step)]

    def _is_copied(self, step: JobStep) -> bool:
        destination = step.values["destination"]
        if stored_model(open_storage(destination)) is None or step.copy_name not in (store := open_store(destination)):
            return False
        whole = {row["hook"] for row in store.info(step.copy_name).records() if row["complete"]}
        return set(self._view.copied_hooks(step)) <= whole

    def _after(self, step: JobStep, awaited: int) -> Forecast:
        """What can be told of a step whose dataset or vector is still to be made."""
        for _, name in names_used(step):
            if name in self._hooks and "layers" in step.values and step.name != "extract":
                HookMenu(f"As the job extracts it, {name.name!r}", self._hooks[name]).pick(None, step.values["layers"])
        if self._meets_a_vector(step):
            raise UsageError(
                f"The store has a vector named {step.saved_vector!r}, which this step did not make, and step {awaited} "
                f"changes what it is made from. Choose another name, or replace it with {flag('overwrite', True)}."
            )
        return Forecast("run", f"It needs step {awaited}, so it is checked in full when it runs.")

    def _meets_a_vector(self, step: JobStep) -> bool:
        """Whether it saves a vector under a name that is taken, and may not replace that."""
        if step.saved_vector is None or self._removed.intersection(names_made(step)):
            return False
        may_replace = step.command.check(self._view.values_for(step)).get("overwrite")
        return not may_replace and Ledger(self._job, step).stored_vector() is not None

    def _extraction(self, step: JobStep) -> Forecast:
        """`extract` has a dry run of its own, which reads the inputs and compares them with the dataset."""
        from actstore.models import DEFAULT_MODEL, choose_hooks, find_model

        (name,) = names_made(step)
        values: dict[str, Any] = {**_local(step.values), "dry_run": True}
        values.pop("output", None)
        storage = open_storage(name.store)
        known = stored_model(storage) or self._models.get(name.store)
        model = find_model(values.setdefault("model", known.name if known else DEFAULT_MODEL))
        identity = model.record
        check_model(storage, self._models.setdefault(name.store, known or identity), identity)
        if name in self._removed:
            values["name"] = f"unused-{secrets.token_hex(8)}"
        (summary,) = step.command.run(values).records()
        if "inputs" in values:
            hooks = choose_hooks(model, values.get("hooks", "resid"), values.get("layers"))
            self._hooks.setdefault(name, []).extend(hooks)
        else:
            self._hooks.pop(name, None)
        if not summary["bytes"]:
            return Forecast("done", "The store has these activations.")
        return Forecast("run", f"It writes about {decimal(summary['bytes'])}.")


def _local(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in _LEFT_OUT}
