"""Tools to test how a program stands up to failing ranks."""

# Every pytest run imports this file with the plugin, so the names are loaded on first use.
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paradev.launcher.faults import Fault
    from paradev.testing.sweeps import sweep

__all__ = ["Fault", "sweep"]


def __getattr__(name: str) -> object:
    if name == "Fault":
        from paradev.launcher.faults import Fault

        return Fault
    if name == "sweep":
        from paradev.testing.sweeps import sweep

        return sweep
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
