"""Calls that ranks make together: how they are matched, carried out, and made to fail."""

from paradev.collectives import moves, reductions  # noqa: F401 (they fill the catalog)
