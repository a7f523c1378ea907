from .applying import Relative as Relative, prepared as prepared, steering as steering
from .steered_text import steer as steer
from .sweeps import sweep as sweep
