from . import analyze as analyze
from .classifiers import classify as classify, probe as probe
from .commands import annotate as annotate, explore as explore, remove as remove, verify as verify
from .errors import ActstoreError as ActstoreError
from .extract import copy as copy, extract_activations as extract_activations, import_activations as import_activations
from .interventions import steer as steer, steering as steering, sweep as sweep
from .jobs import run_job as run_job
from .pages import report as report
from .plots import plot as plot
from .results import Result as Result
from .store import Selection as Selection, Store as Store, open_store as open_store
from .vectors import Vector as Vector
from .version import __version__ as __version__
