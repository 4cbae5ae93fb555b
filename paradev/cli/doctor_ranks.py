"""What the ranks of `paradev doctor` run: two take steps, and one is killed.

The other tries to go on, and prints how far it got.
"""

import signal
import time

from paradev.parallel_device import ParallelDevice
from paradev.recovery.state import State


def main() -> None:
    with ParallelDevice(timeout=60) as device:
        print("RESULT total", device.all_reduce(device.rank + 1))
        print("RESULT transport", device._group.transport)
        for step in device.steps(State({}), count=2):
            with step:
                if step.number == 0:
                    start = time.monotonic()
                elif device.member == 1:
                    signal.raise_signal(signal.SIGKILL)
                survivors = device.all_reduce(1)
        print("RESULT recovery", time.monotonic() - start)
        print("RESULT survivors", survivors)


if __name__ == "__main__":
    main()
