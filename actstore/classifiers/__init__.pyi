from .classification import classify as classify
from .probes import probe as probe
