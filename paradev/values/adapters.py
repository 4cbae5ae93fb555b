"""How the core reaches the code that knows another library, such as torch.

The core imports no such library, and a script that uses one need not import `paradev.torch`. So
each part of the core declares what it needs as a type, with a `Slot` for an instance. This
is the one place that loads a higher layer, and it does so by name.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Generic, TypeVar

A = TypeVar("A")


class Slot(Generic[A]):
    """The place of an adapter, which is the `ADAPTER` of the module `paradev.LIBRARY.PART`."""

    def __init__(self, library: str, part: str) -> None:
        self.library, self._module = library, f"paradev.{library}.{part}"

    @functools.cached_property
    def adapter(self) -> A:
        """The adapter. Its first use imports the library."""
        found: A = importlib.import_module(self._module).ADAPTER
        return found

    def if_in_use(self) -> A | None:
        """Gives the adapter if the library is imported, as it must be for its values to exist."""
        return self.adapter if sys.modules.get(self.library) else None
