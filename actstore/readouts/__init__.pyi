from .autoencoders import Autoencoder as Autoencoder, feature_vector_of as feature_vector_of
from .finding import readout_of as readout_of
from .lenses import Lens as Lens
from .readout import Readout as Readout
