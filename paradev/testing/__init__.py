"""Tools to test how a program stands up to failing ranks."""

from paradev.launcher.faults import Fault
from paradev.testing.sweeps import sweep

__all__ = ["Fault", "sweep"]
