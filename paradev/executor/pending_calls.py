"""What a rank's calls give with `wait=False`."""

from __future__ import annotations

from typing import Any

from paradev.collectives.line import Ticket
from paradev.core.pending import PendingOp, checked_patience, still_pending
from paradev.process import threads


class PendingCall(Ticket, PendingOp):
    """A collective in its device's line. Its `join` is native, and goes on in `_join`."""

    @property
    def done(self) -> bool:
        return self.is_over or self.line.watch(self, 0)

    def cancel(self) -> None:
        self.is_cancelled = True

    def _join(self, timeout: float | None = None) -> Any:
        threads.note_user()
        if (timeout := checked_patience(timeout)) is None:
            self.line.finish(self)
        elif not self.line.watch(self, timeout):
            raise still_pending(f"{self.kind} has not ended on this rank", timeout)
        if self.error is not None:
            self.line.unseen.pop(self, None)
            raise self.error.with_traceback(self.trace)
        return self.result
