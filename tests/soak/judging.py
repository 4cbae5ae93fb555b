"""The ways in which a job can fail the soak, and the clean runs that its results must match."""

import itertools
import math
from pathlib import Path

import tiled
import workload

import paradev

HANG = "hangs"
WRONG_HASH = "differing hashes"
CRASH = "crashed survivors"
FALSE_CODE = "false codes"
FALSE_ALARM = "false alarms"
LOST_SAVE = "lost saves"
LEFTOVER = "leftovers"
LOST_STEPS = "lost steps"
HELD = "memory held"

# Ranks may be killed between a commit and their note of it, one after the other.
_UNNOTED_STEPS = 3


class JobFailure(Exception):
    """Its arguments are one of the kinds above and what was seen."""


def check_hashes(plan, outcomes):
    """`outcomes` holds a count of steps and a hash for each run or member."""
    count, _ = max(outcomes.values())
    clean = _run_here(plan | {"checkpoint": None}, count)
    if set(outcomes.values()) != {clean}:
        raise JobFailure(WRONG_HASH, f"a clean run gives {clean}, but the job {outcomes}")


def check_second_run(plan, committed, *, must_be_saved):
    """Runs on from whatever a job has saved, which has committed so many steps."""
    saved = [int(file.name.split("-")[1]) for file in Path(plan["checkpoint"]).glob("step-*")]
    if must_be_saved and max(saved, default=0) < committed:
        raise JobFailure(LOST_SAVE, f"{committed} steps were committed, and {sorted(saved)} saved")
    if not saved:
        return
    steps = []
    try:
        outcome = _run_here(plan, max(saved) + 2, after_commit=lambda s, _: steps.append(s.number))
    except paradev.StatusError as error:
        raise JobFailure(LOST_SAVE, f"a second run raises {error!r}") from None
    if steps[0] != max(saved):
        raise JobFailure(LOST_SAVE, f"a second run begins at step {steps[0]}, not {max(saved)}")
    check_hashes(plan, {"second run": outcome})


def check_commits(plan, commits, finished):
    """Compares every step that a job with blocks has noted, and its end, with plain numpy."""
    ends = {count for count, _ in finished}
    last = max([*ends, *(number + 1 for number, *_ in commits)])
    totals, hashes = [], {}
    for total, grid, bags in itertools.islice(tiled.in_plain_numpy(plan), last):
        totals.append(total)
        if len(totals) in ends:
            hashes[len(totals)] = tiled.fingerprint(grid, bags)
    for number, _, total, _ in commits:
        if total != totals[number]:
            raise JobFailure(WRONG_HASH, f"step {number} gave {total}, and not {totals[number]}")
    if any(hashes.get(count) != found for count, found in finished):
        raise JobFailure(WRONG_HASH, f"plain numpy gives {hashes}, but the job {finished}")
    _check_replays(plan["safe_every"], [commit[:2] for commit in commits])


def _check_replays(safe_every, commits):
    """A job that began again from step 0 would have the right hash too."""
    interval = math.inf if safe_every == "auto" else safe_every
    previous = furthest = -1
    safe = 0
    for number, is_replay in commits:
        if number <= previous:
            if number < max(safe, furthest + 1 - interval):
                raise JobFailure(LOST_STEPS, f"it went back to step {number}, from {furthest}")
            safe = number - _UNNOTED_STEPS
        if number > furthest + _UNNOTED_STEPS if is_replay else number <= furthest:
            raise JobFailure(LOST_STEPS, f"step {number} has {is_replay=}, after step {furthest}")
        previous, furthest = number, furthest if is_replay else number


def _run_here(plan, count, **hooks):
    with paradev.ParallelDevice() as device:
        return workload.train(device, plan, workload.make_state(plan), count, **hooks)
