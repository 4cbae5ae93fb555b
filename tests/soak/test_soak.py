"""A short, seeded part of each soak, and proof that its checks can fail."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import MPI

import paradev

SOAK = Path(__file__).with_name("soak.py")

pytestmark = pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")


def soak(*flags):
    command = [sys.executable, SOAK, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.job
@pytest.mark.slow
def test_random_kills_change_nothing():
    table = soak("--kills=10", "--seed=1")
    assert re.search(r"^auto +1 +\d+ .*^tcp +1 +\d+ ", table, re.MULTILINE | re.DOTALL)


@pytest.mark.job
def test_jobs_end_as_the_manual_says():
    # None of these jobs waits for a deadline, so it can be one that no load reaches.
    only = "(TERM to every process|KILL to rank parent|exception to rank) at loop"
    table = soak("--faults=3", "--seed=21", "--transport=auto", "--deadline=60", "--only", only)
    assert re.findall(r"^(\w+) +1 +1 ", table, re.MULTILINE) == ["KILL", "TERM", "exception"]


def test_a_stale_or_wrong_checkpoint_is_found(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SOAK.parent)
    judging, workload = map(importlib.import_module, ["judging", "workload"])
    plan = {"sum_bytes": 40, "all_reduce_bytes": 40, "save_every": 9, "checkpoint": str(tmp_path)}
    with paradev.ParallelDevice() as device:
        state = workload.make_state(plan)
        workload.train(device, plan, state, 4, in_step=lambda step: step.number == 2)
    with pytest.raises(judging.JobFailure, match=r"5 steps were committed, and \[4\] saved"):
        judging.check_second_run(plan, 5, must_be_saved=True)
    with pytest.raises(judging.JobFailure, match=judging.WRONG_HASH):
        judging.check_second_run(plan, 4, must_be_saved=True)
