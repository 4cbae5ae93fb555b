"""A short, seeded part of each soak, and proof that its checks can fail."""

import contextlib
import importlib
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hosts.network import needs_hosts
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


@pytest.mark.job
@pytest.mark.slow
def test_blocks_outlast_kills_in_place_and_with_restarts():
    assert re.search(r"^auto +1 +[1-9]", soak("--block-kills=8", "--seed=1"), re.MULTILINE)


@pytest.mark.job
@pytest.mark.hosts
@pytest.mark.slow
@needs_hosts
def test_blocks_outlast_changes_of_hosts():
    table = soak("--host-changes=2", "--seed=1")
    assert re.search(r"^hosts, openmpi +1 +\d+ +(1 +1|0 +2|1 +2) ", table, re.MULTILINE)


@pytest.mark.parametrize(
    ("numbers", "replays", "change", "finding"),
    [
        ([0, 1, 2, 3, 2, 3, 4], [4, 5], 0, None),
        ([0, 1, 2, 3, 2, 3, 4], [4, 5], 1, "step 4 gave"),
        ([0, 1, 2, 3, 2, 3, 4], [4], 0, "step 3 has is_replay=False"),
        ([0, 1, 2, 3, 0, 1], [4, 5], 0, "went back to step 0, from 3"),
    ],
)
def test_a_wrong_total_a_false_replay_and_a_fresh_start_are_found(
    monkeypatch, numbers, replays, change, finding
):
    monkeypatch.syspath_prepend(SOAK.parent)
    judging, tiled = map(importlib.import_module, ["judging", "tiled"])
    plan = {"heights": [2, 1], "widths": [3], "safe_every": 2}
    totals = [total for total, *_ in itertools.islice(tiled.in_plain_numpy(plan), 5)]
    totals[4] += change
    commits = [(n, at in replays, totals[n], []) for at, n in enumerate(numbers)]
    with pytest.raises(judging.JobFailure, match=finding) if finding else contextlib.nullcontext():
        judging.check_commits(plan, commits, [])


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
