"""Exact, fast, resumable token batches for language-model training in JAX.

`__init__.pyi` lists the public names. Each is imported when it is first used, so commands that
need no grain or JAX start quickly.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
