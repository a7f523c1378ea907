"""Run a language model once, keep its activations in Zarr, and ask about them many times."""

import lazy_loader

from actstore.version import __version__ as __version__

# __init__.pyi lists the names. Each is imported when it is first used, so reading a store never waits for torch or Ray.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("__version__")
