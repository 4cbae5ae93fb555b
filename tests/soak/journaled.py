"""The workload as a whole program, which notes in a journal how far each member has got.

The journal is a file, since output stops when the supervisor does.
"""

import atexit
import contextlib
import faulthandler
import json
import os
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

PLAN = json.loads(sys.argv[1])
MEMBER = int(os.environ["PARADEV_MEMBER"])
FOLDER = Path(PLAN["stop_file"]).parent
JOURNAL = os.open(FOLDER / "journal", os.O_WRONLY | os.O_APPEND)
MESSAGE_HANDLING = ("/transport/", "/pairs.py", "/letters.py", "/messenger.py")
# More than any of malloc's arenas holds, so that it needs new address space.
FLOOD_BYTES = 72 << 20
STEP_SECONDS = 0.05

begun_steps = set()


def note(event, *details):
    os.write(JOURNAL, f"{json.dumps([event, MEMBER, *details])}\n".encode())


def raise_inside_message_handling(_number, frame):
    files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    if any(part in file for file in files for part in MESSAGE_HANDLING):
        note("raised")
        raise TimeoutError("the alarm has gone off")
    signal.setitimer(signal.ITIMER_REAL, 0.0003)


def pass_a_message(device, step):
    """Round the ring, while one rank works. Says whether the wrong one came."""
    if step.number in begun_steps:
        note("repeated", step.number)
    begun_steps.add(step.number)
    members = device.all_gather(MEMBER).tolist()
    if device.rank == step.number % device.size:
        time.sleep(STEP_SECONDS)
    if device.size == 1:
        return False
    after, before = (device.rank + 1) % device.size, (device.rank - 1) % device.size
    size = PLAN["message_bytes"]
    with contextlib.suppress(FileNotFoundError):
        (FOLDER / f"flood-{members[after]}").unlink()
        size = FLOOD_BYTES
        note("raised")
    device.send((step.number, MEMBER, bytes(size)), after)
    return device.recv(before)[:2] != (step.number, members[before])


def train(device, workload):
    state = workload.make_state(PLAN)
    hooks = {
        "in_step": lambda step: pass_a_message(device, step),
        "after_commit": lambda step, members: note("committed", step.number + 1, members),
    }
    if PLAN["reaction"] == "goes on":
        try:
            return workload.train(device, PLAN, state, **hooks)
        except Exception:
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            traceback.print_exc()
    return workload.train(device, PLAN, state, **hooks)


def main():
    faulthandler.register(signal.SIGUSR1, os.open(FOLDER / "stacks", os.O_WRONLY | os.O_APPEND))
    import workload

    import paradev

    note("opening")
    with paradev.ParallelDevice(transport=PLAN["transport"], timeout=PLAN["deadline"]) as device:
        note("opened")
        device.barrier()
        outcome, size = train(device, workload), device.size
        note("trained")
    time.sleep(0.03 * MEMBER)
    note("finished", size, *outcome)


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, raise_inside_message_handling)
    # This runs after paradev's exit handler. Python would then let an alarm kill the process.
    atexit.register(signal.signal, signal.SIGALRM, signal.SIG_IGN)
    try:
        main()
    except TimeoutError:
        if PLAN["reaction"] != "leaves":
            raise
        note("left")
