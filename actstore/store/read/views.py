"""A selection's steps as a record, and the steps that pick the same rows again."""

from collections.abc import Sequence
from typing import Any

from actstore.store.read.left_out import DropFirst, DropMassive, KeepFirst, KeepMassive
from actstore.store.read.pooling import Pooling
from actstore.store.read.steps import CenterRows, Filter, Sample
from actstore.store.read.stream import Step
from actstore.vectors import View


def view_of(steps: Sequence[Step]) -> View:
    fields: dict[str, Any] = {"filters": [], "later": []}
    for step in steps:
        if fields.get("sample"):
            fields["later"].append(step.options())
        elif isinstance(step, Filter):
            fields["filters"].append(step.where)
        else:
            fields |= step.options()
    return View(**fields)


def steps_of(view: View) -> list[Step]:
    steps: list[Step] = [Filter(where) for where in view.filters]
    if view.keep_first:
        steps.append(KeepFirst())
    if view.drop_first or view.pool:
        steps.append(DropFirst())
    if view.keep_massive:
        steps.append(KeepMassive())
    if view.drop_massive:
        steps.append(DropMassive(()))  # `Selection.alone` gives it its hooks
    if view.center_rows:
        steps.append(CenterRows())
    if view.pool:
        steps.append(Pooling(view.pool, view.per))
    if view.sample:
        steps.append(Sample(view.sample, view.seed))
    return steps + [Filter(**options) if "where" in options else Sample(**options) for options in view.later]
