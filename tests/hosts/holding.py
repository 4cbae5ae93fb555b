"""Adds to blocks until a file named `finish` appears, and checks them against plain numpy."""

import os
import socket
import time

import numpy as np

import paradev


def start(key):
    return np.random.default_rng(key).random(300_000 * (key + 1))


def main():
    state = paradev.State({"parts": paradev.Blocks(4, start)}, safe_every=3)
    with paradev.ParallelDevice() as device:
        hosts = ",".join(device.all_gather(socket.gethostname(), parts=True))
        for count, step in enumerate(device.steps(state)):
            with step:
                for key in state.parts:
                    state.parts[key] = state.parts[key] + step.number
                if os.path.exists("finish"):
                    step.stop()
            if device.rank == 0 and step.committed:
                print("replay" if step.is_replay else "step", step.number)
                if count == 4:
                    print("under way on", hosts)
            time.sleep(0.1)
        parts = state.parts.gather()
    for key, part in (parts or {}).items():
        print("right", np.array_equal(part, sum(range(state.committed_steps), start(key))))


if __name__ == "__main__":
    main()
