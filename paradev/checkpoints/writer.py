"""Saving while training goes on."""

import functools
import threading
from collections import deque
from collections.abc import Callable

from paradev.checkpoints.file_format import Snapshot, encode_snapshot
from paradev.checkpoints.store import CheckpointStore
from paradev.status import (
    DeadlineExceededError,
    FailedPreconditionError,
    StatusError,
    error_for,
    status_of,
)


class BackgroundWriter:
    """Runs one save at a time, each on a thread of its own. Call it from one thread.

    `timeout` is in seconds. When it passes, DeadlineExceededError is raised and the save goes on.
    """

    def __init__(self, store: CheckpointStore) -> None:
        self._store = store
        self._idle = threading.Event()
        self._idle.set()
        self._failures: deque[StatusError] = deque()
        self._submitted_step: int | None = None
        self._saved_step: int | None = None
        self._closed = False

    @property
    def saved_step(self) -> int | None:
        """The last step that this writer made durable, or None."""
        return self._saved_step

    def submit(
        self, snapshot: Snapshot, timeout: float | None = None, into: CheckpointStore | None = None
    ) -> None:
        """Starts a save once the earlier one has ended. It may go `into` another store.

        Arrays are not copied, and must not change. All else in `snapshot` may, on return.
        """
        save = functools.partial((into or self._store).save_encoded, encode_snapshot(snapshot))
        self.start(snapshot.step, save, timeout)

    def start(self, step: int, save: Callable[[], None], timeout: float | None = None) -> None:
        """As `submit`, for any function that saves this step, or a share of it."""
        if self._closed:
            raise FailedPreconditionError("cannot save a checkpoint: the writer is closed")
        self._wait_until_idle(timeout)
        done = threading.Event()
        # Not a daemon, so that a script that ends lets its last save finish.
        threading.Thread(
            target=self._save, args=(step, save, done), name="paradev-checkpoint", daemon=False
        ).start()
        self._idle, self._submitted_step = done, step

    def take_error(self) -> StatusError | None:
        """Gives the oldest failure that has not been collected, without waiting."""
        return self._failures.popleft() if self._failures else None

    def wait(self, timeout: float | None = None) -> None:
        """Waits until no save is running, then raises the oldest uncollected failure."""
        self._wait_until_idle(timeout)
        if error := self.take_error():
            raise error

    def close(self, timeout: float | None = None) -> None:
        """Refuses further saves, and waits as `wait` does."""
        self._closed = True
        self.wait(timeout)

    def _wait_until_idle(self, timeout: float | None) -> None:
        if not self._idle.wait(None if timeout is None else min(timeout, threading.TIMEOUT_MAX)):
            raise DeadlineExceededError(
                f"the checkpoint of step {self._submitted_step} is still being saved "
                f"after a wait of {timeout:g} s"
            )

    def _save(self, step: int, save: Callable[[], None], done: threading.Event) -> None:
        try:
            save()
            self._saved_step = step
        except BaseException as error:
            # A new error, since the old one's traceback would keep the step's arrays alive.
            status = status_of(error)
            self._failures.append(error_for(status.code, status.message))
        finally:
            done.set()
