from .applying import Relative as Relative, scaled as scaled, steering as steering
from .steered_text import steer as steer
from .sweeps import sweep as sweep
