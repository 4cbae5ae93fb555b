"""The ways in which a job can fail the soak, and the clean runs that its results must match."""

from pathlib import Path

import workload

import paradev

HANG = "hangs"
WRONG_HASH = "differing hashes"
CRASH = "crashed survivors"
FALSE_CODE = "false codes"
FALSE_ALARM = "false alarms"
LOST_SAVE = "lost saves"
LEFTOVER = "leftovers"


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


def _run_here(plan, count, **hooks):
    with paradev.ParallelDevice() as device:
        return workload.train(device, plan, workload.make_state(plan), count, **hooks)
