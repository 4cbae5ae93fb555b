"""A loop that waits inside step 5 until a file named `go` appears, and saves only when told to."""

import os
import time

import paradev


def main():
    state = paradev.State({"n": 0}, checkpoint="checkpoints", save_every=10**9)
    with paradev.ParallelDevice() as device:
        for step in device.steps(state):
            with step:
                if step.number == 5:
                    print("waiting")
                    while not os.path.exists("go"):
                        time.sleep(0.01)
                state.n += device.all_reduce(1)


if __name__ == "__main__":
    main()
