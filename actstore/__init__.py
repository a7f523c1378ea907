"""Run a language model once, keep its activations in Zarr, and ask about them many times."""

import importlib
from typing import TYPE_CHECKING, Any

from actstore.version import __version__ as __version__

if TYPE_CHECKING:
    from actstore import analyze
    from actstore.classifiers.classification import classify
    from actstore.classifiers.probes import probe
    from actstore.commands.annotation import annotate
    from actstore.commands.exploring import explore
    from actstore.commands.upkeep import remove, verify
    from actstore.errors import ActstoreError
    from actstore.extract.copying import copy
    from actstore.extract.extraction import extract_activations
    from actstore.extract.importing import import_activations
    from actstore.interventions.steered_text import steer
    from actstore.interventions.steering import steering
    from actstore.interventions.sweeps import sweep
    from actstore.jobs.files import run_job
    from actstore.pages.reports import report
    from actstore.plots.figures import plot
    from actstore.results import Result
    from actstore.store.selection import Selection
    from actstore.store.store import Store, open_store
    from actstore.vectors.vector import Vector

__all__ = [
    "ActstoreError",
    "Result",
    "Selection",
    "Store",
    "Vector",
    "analyze",
    "annotate",
    "classify",
    "copy",
    "explore",
    "extract_activations",
    "import_activations",
    "open_store",
    "plot",
    "probe",
    "remove",
    "report",
    "run_job",
    "steer",
    "steering",
    "sweep",
    "verify",
]

# Each name is imported when it is first used, so that reading a store never waits for torch or Ray.
_HOMES = {
    "ActstoreError": "errors",
    "Result": "results",
    "Selection": "store.selection",
    "Store": "store.store",
    "Vector": "vectors.vector",
    "annotate": "commands.annotation",
    "classify": "classifiers.classification",
    "copy": "extract.copying",
    "explore": "commands.exploring",
    "extract_activations": "extract.extraction",
    "import_activations": "extract.importing",
    "open_store": "store.store",
    "plot": "plots.figures",
    "probe": "classifiers.probes",
    "remove": "commands.upkeep",
    "report": "pages.reports",
    "run_job": "jobs.files",
    "steer": "interventions.steered_text",
    "steering": "interventions.steering",
    "sweep": "interventions.sweeps",
    "verify": "commands.upkeep",
}

if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists

    def __getattr__(name: str) -> Any:
        if name == "analyze":
            return importlib.import_module("actstore.analyze")
        if name in _HOMES:
            return getattr(importlib.import_module(f"actstore.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'actstore' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
