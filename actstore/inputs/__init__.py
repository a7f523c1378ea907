"""Files and Python objects, read as batches of documents. The manual page is docs/inputs.md."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # __init__.pyi lists the names
