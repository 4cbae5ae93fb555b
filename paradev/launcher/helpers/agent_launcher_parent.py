"""The launcher parent of a host agent's launcher, which also sends the host agent its heartbeats.

The supervisor cannot, since Ctrl-Z would then cost the job its ranks.
"""

import os
import threading
import time

from paradev.launcher.helpers import parent
from paradev.launcher.helpers.tunnel import BEAT, BEATS_PER_TIMEOUT


def main(folder: str, reader: str, writer: str, timeout: str, *command: str) -> None:
    def beat() -> None:
        while True:
            time.sleep(float(timeout) / BEATS_PER_TIMEOUT)
            os.write(int(writer), BEAT)

    threading.Thread(target=beat, daemon=True).start()
    parent.guard(command, int(reader), [folder])
