"""A member is killed in step 50. Prints when, and when that step commits.

With a checkpoint folder, the survivors give up, so that `paradev run --restarts` takes over.
"""

import os
import signal
import sys
import time

import numpy as np

import paradev

victim, checkpoint = int(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None
is_first_attempt = os.environ["PARADEV_ATTEMPT"] == "0"
state = paradev.State({"w": np.zeros(1000)}, checkpoint=checkpoint, save_every=10)
with paradev.ParallelDevice() as device:
    for step in device.steps(state, count=60, min_ranks=device.size if checkpoint else 1):
        with step:
            if step.number == 50 and device.member == victim and is_first_attempt:
                time.sleep(0.05)
                print("FAILED", time.monotonic(), flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            state.w = state.w + step.sum(lambda n: np.full(1000, n), range(8))
        if step.committed and step.number == 50:
            print("NOTICED", time.monotonic(), flush=True)
