"""A loop whose result depends on its number of steps alone. In the first attempt it pauses at one
step, until a file named `go` appears. Each commit is also noted in the file `commits`."""

import hashlib
import os
import sys
import time

import numpy as np

import paradev

STEPS, PAUSE = 12, 7


def train(device, count=STEPS, checkpoint=None, before=None, after=None):
    state = paradev.State({"x": np.linspace(-1, 1, 30_000)}, checkpoint=checkpoint, save_every=2)
    for step in device.steps(state, count):
        with step:
            if before:
                before(step.number)
            total = step.sum(lambda _, s=step: state.x * s.rng.uniform(-1, 1), range(8))
            state.x = np.sin(state.x + total)
        if step.committed and after:
            after(step.number)
    return hashlib.sha256(state.x.tobytes()).hexdigest()


def main(timeout):
    from mpi4py import MPI

    attempt, member = os.environ["PARADEV_ATTEMPT"], os.environ["PARADEV_MEMBER"]

    def before(number):
        if number == PAUSE and attempt == "0":
            print("pausing")
            while not os.path.exists("go"):
                time.sleep(0.01)

    def after(number):
        with open("commits", "a") as file:
            file.write(f"{attempt} {member} {number}\n")

    paradev.State({}, checkpoint="checkpoints")  # Loads what it needs before any deadline runs.
    MPI.COMM_WORLD.Barrier()
    with paradev.ParallelDevice(timeout=float(timeout)) as device:
        print("hash", train(device, STEPS, "checkpoints", before, after), device.size)


if __name__ == "__main__":
    main(*sys.argv[1:])
