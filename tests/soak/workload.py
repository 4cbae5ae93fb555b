"""The job that the soak kills ranks of. Its hash depends on its sizes and its step count alone."""

import faulthandler
import hashlib
import json
import os
import signal
import sys

import numpy as np

import paradev

SHARDS = 8


def _constants(plan):
    ramp = np.linspace(-1, 1, plan["sum_bytes"] // 4, dtype=np.float32)
    return ramp, np.arange(1, plan["all_reduce_bytes"] // 4 + 1, dtype=np.uint32)


def make_state(plan):
    ramp, pattern = _constants(plan)
    return paradev.State(
        {"weights": ramp, "tally": pattern, "rng": np.random.default_rng(1)},
        per_rank={"steps": []},
        checkpoint=plan["checkpoint"],
        save_every=plan["save_every"],
    )


def _pass_arrays(device, base):
    """Round the ring and from the last rank, so that kills hit letters and direct reads too."""
    own, after, before = (np.uint32((device.rank + step) % device.size) for step in (0, 1, -1))
    passed = device.send_recv(base + own, dest=after, source=before, name="arrays")
    spread = device.broadcast(base + own, device.size - 1)
    return int((passed != base + before).any() or (spread != base + (device.size - 1)).any())


def train(device, plan, state, count=None, *, in_step=lambda step: 0, after_commit=lambda *_: None):
    """Runs `count` steps, or until the plan's stop file exists. Gives the count and the hash.

    `in_step` gives the number of mistakes that it has seen, which change the hash.
    """
    ramp, pattern = _constants(plan)
    for step in device.steps(state, count):
        with step:
            state.steps.append(step.number)
            mistakes = in_step(step) + _pass_arrays(device, pattern + np.uint32(step.number))
            gradient = step.sum(
                lambda _, step=step: (state.weights + ramp) * step.rng.uniform(-1, 1), range(SHARDS)
            )
            state.weights = (state.weights + gradient / SHARDS) * 0.75
            # Integers add up to the same in any order, so to the same on any number of ranks.
            factors = state.rng.integers(1 << 16, size=SHARDS)[device.rank :: device.size]
            factor = np.uint32(factors.sum() + mistakes)
            state.tally = pattern + device.all_reduce(state.tally * factor)
            members = device.all_gather(device.member).tolist()
            if count is None and os.path.exists(plan["stop_file"]):
                step.stop()
        if step.committed:
            after_commit(step, members)
    assert state.steps == list(range(state.committed_steps))[-len(state.steps) :], state.steps
    content = state.weights.tobytes() + state.tally.tobytes()
    return state.committed_steps, hashlib.sha256(content).hexdigest()[:16]


def main():
    faulthandler.register(signal.SIGUSR1)
    plan, known = json.loads(sys.argv[1]), []

    def announce_changes(_step, members):
        if members != known:
            known[:] = members
            print("stepping", json.dumps([device.member, os.getpid(), members]))

    with paradev.ParallelDevice(transport=plan["transport"]) as device:
        outcome = train(device, plan, make_state(plan), after_commit=announce_changes)
        print("finished", json.dumps([device.member, *outcome]))


if __name__ == "__main__":
    main()
