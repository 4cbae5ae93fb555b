"""Mirror a computation across MPI ranks.

Importing this package starts nothing and loads almost nothing. `__init__.pyi` lists its names.
"""

import importlib
import os

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Exit handlers run last to first, so this one must be registered before any of the script's.
importlib.import_module("paradev.transport.exit_hook")
if "PARADEV_FAULTS" in os.environ:  # `paradev run --fault` sets it for its ranks.
    importlib.import_module("paradev.testing.injector")
