"""Counts until it is stopped, or until a file named `finish` appears. It saves every `SAVE_EVERY`
steps, and by default only when it is told to stop."""

import os
import socket
import time

import paradev

state = paradev.State(
    {"total": 0}, checkpoint="saved", save_every=int(os.environ.get("SAVE_EVERY", 10**9))
)
with paradev.ParallelDevice() as device:
    try:
        for count, step in enumerate(device.steps(state)):
            if count == 0:
                print(
                    f"began at {step.number} on {socket.gethostname()} of {device.size}\n", end=""
                )
            with step:
                state.total += int(step.sum(lambda part, s=step: part * s.number, range(5)))
                if os.path.exists("finish"):
                    step.stop()
            if count == 3:
                print("under way\n", end="", flush=True)
            time.sleep(0.1)
    finally:
        print(f"ended at {state.committed_steps} with {state.total}\n", end="")
