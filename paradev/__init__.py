"""Mirror a computation across MPI ranks.

Importing this package starts nothing and loads almost nothing. `__init__.pyi` lists its names.

The guard imports it before pytest could, which would warn but for the word PYTEST_DONT_REWRITE.
"""

import importlib
import os

import lazy_loader

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name in __all__:
        # Threads that entered the runtime by different modules could deadlock on their imports.
        importlib.import_module("paradev.parallel_device")
    return _load(name)


# Exit handlers run last to first, so this one must be registered before any of the script's.
importlib.import_module("paradev.transport.exit_hook")
if "PARADEV_FAULTS" in os.environ:  # `paradev run --fault` sets it for its ranks.
    importlib.import_module("paradev.testing.injector")
