"""A member is killed in step 20. Prints when, and when that step commits.

With a checkpoint folder, the survivors give up, so that `paradev run --restarts` takes over.
"""

import argparse
import os
import signal
import time

import numpy as np

import paradev

parser = argparse.ArgumentParser()
parser.add_argument("victim", type=int)
parser.add_argument("--checkpoint")
parser.add_argument("--arrays", type=int, default=0, help="of 80 kB, that no step changes")
options = parser.parse_args()
victim, checkpoint = options.victim, options.checkpoint
is_first_attempt = os.environ["PARADEV_ATTEMPT"] == "0"
fields = {"w": np.zeros(1000), "rest": [np.full(10_000, 1.0) for _ in range(options.arrays)]}
state = paradev.State(fields, checkpoint=checkpoint, save_every=10)
with paradev.ParallelDevice() as device:
    for step in device.steps(state, count=25, min_ranks=device.size if checkpoint else 1):
        with step:
            if step.number == 20 and device.member == victim and is_first_attempt:
                time.sleep(0.05)
                print("FAILED", time.monotonic(), flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            state.w = state.w + step.sum(lambda n: np.full(1000, n), range(8))
        if step.committed and step.number == 20:
            print("NOTICED", time.monotonic(), flush=True)
