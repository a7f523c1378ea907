from .copying import copy as copy
from .extraction import extract_activations as extract_activations
from .importing import import_activations as import_activations
from .run.repair import repair as repair
from .run.runner import Runner as Runner
