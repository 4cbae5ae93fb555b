"""Which of a job's faults have fired. It outlasts restarts, so that each fires once."""

import json
from collections.abc import Callable

from paradev.launcher.faults import Fault


class FaultLog:
    def __init__(self, faults: list[Fault], on_fault: Callable[[Fault], None]) -> None:
        self._pending = dict(enumerate(faults))
        self._on_fault = on_fault

    @property
    def unfired(self) -> tuple[Fault, ...]:
        return tuple(self._pending.values())

    def for_ranks(self) -> str | None:
        """The value of PARADEV_FAULTS."""
        pending = [
            (index, {key: value for key, value in vars(fault).items() if value is not None})
            for index, fault in self._pending.items()
        ]
        return json.dumps(pending) if pending else None

    def fired(self, index: int) -> None:
        if fault := self._pending.pop(index, None):
            self._on_fault(fault)
