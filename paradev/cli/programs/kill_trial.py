"""Two ranks reduce, one is killed, and the other tries to go on. It prints how far it got."""

import signal
import time

from paradev.parallel_device import ParallelDevice
from paradev.status import UnavailableError


def main() -> None:
    with ParallelDevice(timeout=60) as device:
        print("RESULT total", device.all_reduce(device.rank + 1))
        print("RESULT transport", device._group.transport)
        if device.rank == 1:
            device.recv(0)
            signal.raise_signal(signal.SIGKILL)
        device.send(0, 1)
        start = time.monotonic()
        try:
            device.barrier()
        except UnavailableError:
            device.shrink()
            print("RESULT recovery", time.monotonic() - start)
            time.sleep(1.5)  # A launcher that cannot bear a kill needs a moment to end the job.
            print("RESULT survivors", device.all_reduce(1))


if __name__ == "__main__":
    main()
