"""The supervisor's hold on a launcher parent. `helpers/launcher_parent.py` is what that runs."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Sequence

from paradev.launcher.helpers import signals
from paradev.launcher.helpers.event_loop import TICK_SECONDS
from paradev.process.clock import Clock, Deadline

_EXIT_SECONDS = 30.0


class LauncherParent:
    """Starts the process, and keeps it awake until it is closed."""

    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        notice: Callable[[str], None],
        outputs: tuple[int, int],
        descriptors: Sequence[int] = (),
    ) -> None:
        """`outputs` are its stdout and stderr, which are closed here."""
        self._notice = notice
        try:
            with signals.blocked_for_children():
                self.process = subprocess.Popen(
                    command,
                    bufsize=0,
                    env=env,
                    stdin=subprocess.PIPE,
                    stdout=outputs[0],
                    stderr=outputs[1],
                    pass_fds=descriptors,
                    # Out of the terminal's reach, since mpirun kills every rank at Ctrl-C.
                    start_new_session=True,
                )
        finally:
            for descriptor in set(outputs):
                os.close(descriptor)
        assert self.process.stdin
        self._stdin = self.process.stdin
        os.set_blocking(self._stdin.fileno(), False)
        self._waking = contextlib.ExitStack()
        self._waking.enter_context(signals.keeping_awake([self.process.pid]))

    def withhold_beats(self) -> bool:
        """Has it send its agent no heartbeat for a moment. Says whether it could be told."""
        with contextlib.suppress(BrokenPipeError):
            return bool(self._stdin.write(b"."))
        return False

    def dismiss(self) -> None:
        """Has it end its launcher, and all that this has started here."""
        self._stdin.close()

    def close(self) -> None:
        """Waits while it ends what remains, unless that is stuck in the kernel."""
        self.dismiss()
        deadline = Deadline(_EXIT_SECONDS, Clock().awake)
        with self._waking:
            while self.process.returncode is None and not deadline.has_passed:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(TICK_SECONDS / 8)
        if self.process.returncode is None:
            self.process.kill()
            self._notice("some of the job's processes do not end, even when killed")
