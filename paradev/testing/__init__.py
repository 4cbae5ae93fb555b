"""Tools to test how a program stands up to failing ranks."""

from paradev.cli.faults import Fault

__all__ = ["Fault"]
