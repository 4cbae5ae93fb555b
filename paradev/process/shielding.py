"""Keeps signal handlers, and so Ctrl-C, out of work that must not be left half done.

Inside `with shield:`, or the block of a `Lock`, Python's signal handlers wait. They run when the
outermost block ends, which raises what they raise. So a block must be brief, or call
`shield.admit()` where it can stand an exception. It runs none of the user's code, for which
`signal.signal` would fail there. `native/shield.c` says how it works.
"""

from typing import TypeAlias

from paradev.native import _native

Lock: TypeAlias = _native.Lock
shield = _native.Shield()
