"""Rank 1 raises or is killed while rank 0 has long been waiting. Prints when each happened."""

import os
import signal
import sys
import time

import paradev

manner, transport = sys.argv[1:]
with paradev.ParallelDevice(transport=transport) as device:
    device.barrier()
    if device.rank == 1:
        time.sleep(0.2)
        print("FAILED", time.monotonic(), flush=True)
        if manner == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("on purpose")
    try:
        device.barrier()
    except paradev.StatusError:
        print("NOTICED", time.monotonic(), flush=True)
