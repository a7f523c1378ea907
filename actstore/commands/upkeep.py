"""Looking after a store: what it holds, whether it is whole, and removing from it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from actstore.errors import DamagedError, NotFoundError, UsageError, flag, message_of
from actstore.options import Address, Device, Location, Workers, checked
from actstore.results import Result
from actstore.store import VOCABULARY_KEY, Store, dataset_line, is_name, open_store

if TYPE_CHECKING:
    from actstore.extract import Runner
    from actstore.runtime import Executor
    from actstore.store import Problem


@checked
def info(store: Location, name: str | None = None) -> Result:
    """List a store's datasets, or one dataset's hooks.

    Args:
        store: The store: a folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.
        name: The dataset whose hooks to list.

    Examples:
        actstore info acts
        actstore info acts stories
    """
    return open_store(store).info(name)


@checked
def remove(store: Location, name: str) -> Result:
    """Delete a dataset, whether it is complete, unfinished or damaged.

    Its cached statistics go with it. Vectors that were made from it stay.

    Args:
        store: The store: a folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.
        name: The dataset to delete.

    Examples:
        actstore remove acts web
    """
    from actstore.store import has_files, remove_dataset

    opened = open_store(store)
    try:
        line = dataset_line(opened._dataset(name))
    except (DamagedError, NotFoundError):
        if not is_name(name) or not has_files(opened._storage, name):
            raise
        line = {"dataset": name, "sequences": None, "rows": None, "complete": False}
    remove_dataset(opened._storage, name)
    return Result([line], notes=[f"Removed {name}."])


@checked
def verify(
    store: Location,
    *,
    repair: bool = False,
    model: Location | None = None,
    device: Device = "auto",
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Read every file of a store, and list what is missing, damaged or unfinished.

    Args:
        store: The store: a folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.
        repair: Compute the damaged and unfinished parts again from the stored tokens. This needs the model, but
            not the input files.
        model: The folder or the name of the store's model, if the model has moved.

    Examples:
        actstore verify acts
        actstore verify acts --repair
    """
    import pandas as pd

    from actstore.runtime import Executor

    unused = ["model"] * (model is not None) + ["device"] * (device != "auto")
    if unused and not repair:
        raise UsageError(f"{flag(unused[0])} is only used by {flag('repair', True)}. Add that, or leave it out.")
    opened, executor = open_store(store), Executor(workers, address)
    with executor.session():
        problems = _problems(opened, executor)
        notes = []
        if repair and problems:
            _repair(opened, problems, functools.cache(lambda: _runner(opened, model, device, executor)))
            found, problems = len(problems), _problems(opened, executor)
            notes.append(f"Problems found: {found}. Left after the repair: {len(problems)}.")
        elif any(problem.key for problem in problems):
            notes.append(f"Run it again with {flag('repair', True)} to mend what the stored tokens can restore.")
    types = {"dataset": "str", "part": "Int64", "problem": "str"}
    table = pd.DataFrame({name: pd.array([getattr(p, name) for p in problems], kind) for name, kind in types.items()})
    return Result(table, notes=notes if problems else [*notes, "The store is whole."], failed=bool(problems))


def _problems(store: Store, executor: Executor) -> list[Problem]:
    from dask.delayed import delayed

    from actstore.runtime import stretches
    from actstore.store import Problem, check_parts, check_records, check_store

    problems: list[Problem] = []
    datasets = []
    for name in store:
        try:
            datasets.append(store._dataset(name))
        except DamagedError as error:
            problems.append(Problem(name, None, message_of(error)))
    for dataset in datasets:
        check = delayed(functools.partial(check_parts, dataset))
        tasks = [check(parts) for parts in stretches(range(dataset.record.parts), 256)]
        checked = executor.compute(tasks, tasks, label=f"Verifying {dataset.name}", check=dataset.require_visible)
        problems += [*check_records(dataset), *(problem for some in checked for problem in some)]
    return [*problems, *check_store(store, datasets)]


def _repair(store: Store, problems: list[Problem], runner: Callable[[], Runner]) -> None:
    from actstore.extract import repair
    from actstore.models import exact_vocabulary
    from actstore.store import write_vocabulary

    for name in dict.fromkeys(problem.dataset for problem in problems if problem.dataset and problem.key):
        repair(store._dataset(name), [problem for problem in problems if problem.dataset == name], runner)
    if any(problem.key == VOCABULARY_KEY for problem in problems):
        write_vocabulary(store._storage, exact_vocabulary(runner().model))


def _runner(store: Store, model: Location | None, device: Device, executor: Executor) -> Runner:
    from actstore.extract import Runner
    from actstore.models import recorded_model
    from actstore.store import check_model

    found = recorded_model(store.model, model)
    check_model(store._storage, store.model, found.record)
    return Runner(found, device, executor)
