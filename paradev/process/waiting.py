# SHIM
from collections.abc import Callable

from paradev.process import clock
from paradev.process.clock import nap_after as nap_after


def wait_until(ready: Callable[[], object], check: Callable[[], object]) -> None:
    clock.wait_until(ready, check)
