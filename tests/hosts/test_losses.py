"""Ranks, hosts and links fail under real jobs on three hosts."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hosts import training
from hosts.launching import assert_tidy, start, write

import paradev

pytestmark = [pytest.mark.job, pytest.mark.hosts, pytest.mark.slow]

EXAMPLE = Path(__file__).parents[2] / "mpirun_examples" / "survive_failures.py"
IMPATIENT = ["--host-timeout", 6, "--grace", 0.5]
NEVER = 1800


@pytest.fixture(scope="module")
def clean_hash():
    with paradev.ParallelDevice() as device:
        return training.train(device)


def commits(folder):
    """(attempt, member, step), in the order in which they happened."""
    return [tuple(map(int, line.split())) for line in (folder / "commits").read_text().splitlines()]


def test_the_example_survives_remote_kills_in_place_with_the_bits_of_one_rank(network, tmp_path):
    program = [EXAMPLE, "--steps", "40"]
    faults = ["--fault", "kill:rank=2,step=10", "--fault", "kill:rank=0,step=25"]
    with start(network, tmp_path, "--hosts", network.slots([2, 1, 1]), *faults, *program) as job:
        alone = subprocess.check_output([sys.executable, *program], text=True).splitlines()
        result = job.finish()
    assert result.code == 0, result
    assert alone[-1].startswith("weights: ")
    assert result.lines(1)[-1] == alone[-1], result
    assert len(re.findall(r"died of SIGKILL", result.stderr)) in (1, 2), result
    assert_tidy(network, *network.hosts)


def test_a_remote_spare_joins_and_sigterm_saves(network, tmp_path):
    options = ["--hosts", network.slots([1, 1, 1]), "--spares", 1, "--grace", 120]
    script = write(
        tmp_path,
        """
        import paradev
        state = paradev.State({"x": 0}, checkpoint="checkpoints", save_every=10**9)
        with paradev.ParallelDevice() as device:
            seen = None
            try:
                for step in device.steps(state):
                    with step:
                        members = device.all_gather(device.member).tolist()
                    if step.committed and members != seen:
                        print("members", seen := members)
            finally:
                print("stopped at", state.committed_steps)
        """,
    )
    with start(network, tmp_path, *options, "--fault", "kill:rank=1,step=3", script) as job:
        job.wait_for("members [0, 2]", 2)
        job.signal(signal.SIGTERM)
        result = job.finish()
    assert result.code == 128 + signal.SIGTERM, result
    assert "spare rank 2 joined the job" in result.stderr
    [saved] = (tmp_path / "checkpoints").iterdir()
    last = f"stopped at {int(saved.name.split('-')[1])}"
    assert result.lines(2) == ["members [0, 2]", last], result


@pytest.mark.parametrize(
    ("fault", "why"), [("kill", "its connection ended"), ("cut", "it has been silent for 6 s")]
)
def test_a_lost_host_is_named_and_the_job_resumes_on_the_others(
    network, tmp_path, clean_hash, fault, why
):
    options = ["--hosts", network.slots([1, 2, 1]), "--restarts", 1, *IMPATIENT]
    with start(network, tmp_path, *options, training.__file__, NEVER) as job:
        job.wait_for("pausing", 4)
        getattr(network, fault)("host1")
        if fault == "cut":  # Survivors of a kill could finish before the launcher ends them.
            (tmp_path / "go").touch()
        result = job.finish()
    assert result.code == 0, result
    assert f"paradev: lost the host host1: {why}\n" in result.stderr, result
    assert "restarting with -n 2 --hosts host0:1,host2:1\n" in result.stderr
    assert result.lines(0)[-1] == result.lines(1)[-1] == f"hash {clean_hash} 2"
    assert min(step for attempt, _, step in commits(tmp_path) if attempt) > 0
    assert_tidy(network, "host0", "host2")


def test_an_attempt_that_is_cut_off_has_stopped_before_the_next_begins(network, tmp_path):
    script = write(
        tmp_path,
        """
        import os, time
        print("running")
        while True:
            with open("writes", "a") as file:
                file.write(os.environ["PARADEV_ATTEMPT"])
            if open("writes").read().count("1") == 20:
                break
            time.sleep(0.02)
        """,
    )
    options = ["-n", 1, "--hosts", "host0,host1,host2", "--restarts", 1, *IMPATIENT]
    with start(network, tmp_path, *options, script) as job:
        job.wait_for("running")
        network.cut("host0")
        network.cut("host1")
        result = job.finish()
    assert result.code == 0, result
    assert "cannot start on host1" in result.stderr
    assert "restarting with -n 1 --hosts host2:1" in result.stderr
    assert re.fullmatch("0+1{20}", (tmp_path / "writes").read_text())


def test_only_the_larger_side_of_a_partition_commits(network, tmp_path, clean_hash):
    options = ["--hosts", network.slots([1, 2, 2]), "--grace", 120]
    with start(network, tmp_path, *options, training.__file__, 8) as job:
        job.wait_for("pausing", 5)
        network.partition(["host1"], ["host0", "host2"])
        (tmp_path / "go").touch()
        result = job.finish()
    late = {member for _, member, step in commits(tmp_path) if step >= training.PAUSE}
    assert late == {0, 3, 4}, result
    assert result.code == 0, result
    assert all(result.lines(member)[-1] == f"hash {clean_hash} 3" for member in late)
    assert re.search(r"UnavailableError: .*host[02].*no majority", result.stderr), result


def test_a_map_outlasts_the_rank_that_deals_its_items(network, tmp_path):
    script = write(
        tmp_path,
        """
        import signal, time
        import numpy as np
        import paradev

        def function(item):
            if device.member == 0 and item > 10:
                signal.raise_signal(signal.SIGKILL)
            time.sleep(0.01 if device.member and device.size == 4 else 0)
            return np.arange(300 * item)

        with paradev.ParallelDevice() as device:
            results = device.map(function, range(100) if device.rank == 0 else None)
            print(device.size, all(map(np.array_equal, results, map(function, range(100)))))
        """,
    )
    with start(network, tmp_path, "--hosts", network.slots([2, 1, 1]), script) as job:
        result = job.finish()
    assert result.code == 0, result
    assert [result.lines(member) for member in (1, 2, 3)] == [["3 True"]] * 3, result
