"""Jobs that end early, and resume from their checkpoints."""

import os
import re
import signal
from pathlib import Path

import pytest
from jobs import needs_mpich, run_script
from recovery.training import expected_draws, reports, start, train

pytestmark = pytest.mark.job

STATE = {"checkpoint": "run", "save_every": 2}

# Runs in the thread that writes, when a file is whole and is about to get its name.
ON_RENAME = """
    def hook(event, arguments):
        if event == "os.rename" and "{name}" in str(arguments[1]):
            {action}
    sys.addaudithook(hook)
"""


def saved_steps(tmp_path):
    return sorted(int(file.name.split("-")[1]) for file in tmp_path.glob("run/step-*"))


@pytest.mark.slow
def test_sigterm_to_one_rank_stops_all_at_one_step_after_a_save(tmp_path):
    inside = "(device.rank, step.number) == (2, 4) and signal.raise_signal(signal.SIGTERM)"
    result = train(tmp_path, 3, state=STATE, inside=inside, after="print(step.number)")
    assert result.code == 128 + signal.SIGTERM, result
    assert [result.lines(rank) for rank in range(3)] == [list("01234")] * 3, result
    assert saved_steps(tmp_path) == [2, 4, 5]

    for member, report in reports(train(tmp_path, 2, state=STATE), [0, 1]).items():
        assert (report["numbers"], report["draws"]) == ([5, 6, 7], expected_draws(member, 8))


@pytest.mark.slow
def test_sigterm_to_the_supervisor_waits_for_a_slow_save(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    slow_save = "print('saving'); open('gate').close(); time.sleep(1.2)"
    with start(
        tmp_path,
        3,
        "--grace=600",
        count=None,
        state={"checkpoint": "run", "save_every": 10**9},
        before=ON_RENAME.format(name="step-", action=slow_save),
        after="print('step', step.number); time.sleep(0.01)",
    ) as job:
        job.wait_for("step 1", count=3)
        job.signal(signal.SIGTERM)
        job.wait_for("saving")
        job.signal(signal.SIGTERM)
        with gate.open("r+b", buffering=0):  # Unlike "w", this waits for no reader.
            result = job.finish()
    assert result.code == 128 + signal.SIGTERM, result
    [saved] = saved_steps(tmp_path)
    assert result.lines(0)[-2] == result.lines(1)[-1] == result.lines(2)[-1] == f"step {saved - 1}"


@pytest.mark.slow
@needs_mpich
def test_mpich_restarts_after_a_kill_during_a_save(tmp_path):
    action = "die_if(os.environ['PARADEV_ATTEMPT'] == '0')"
    result = train(
        tmp_path,
        3,
        "--restarts=1",
        state=STATE,
        steps={"min_ranks": 2},
        before=ON_RENAME.format(name="step-0000000004", action=action),
        job={"mpi": "mpich"},
    )
    for member, report in reports(result, [0, 1, 2]).items():
        assert (report["numbers"], report["draws"]) == ([*range(2, 8)], expected_draws(member, 8))
    assert "asks to survive" not in result.stderr
    assert saved_steps(tmp_path) == [4, 6, 8]
    assert len(list(tmp_path.glob("run/*"))) == 3


@pytest.mark.slow
def test_a_truncated_checkpoint_is_skipped_and_saved_again(tmp_path):
    reports(train(tmp_path, 2, count=4, state=STATE), [0, 1], count=4)
    [newest] = tmp_path.glob("run/step-0000000004-*")
    newest.write_bytes(newest.read_bytes()[:-9])
    result = train(tmp_path, 2, count=5, state=STATE)
    assert reports(result, [0, 1], count=5)[1]["numbers"] == [2, 3, 4]
    assert result.stderr.count(newest.name) == 1, result
    assert set(saved_steps(tmp_path)) == {2, 4, 5}


@pytest.mark.parametrize(
    "job",
    [{"launcher": "mpirun"}, pytest.param({"mpi": "mpich"}, marks=needs_mpich)],
    ids=["plain mpirun", "MPICH"],
)
@pytest.mark.slow
def test_asking_to_survive_where_that_cannot_work_gives_the_command_that_would(tmp_path, job):
    result = train(tmp_path, 2, steps={"min_ranks": 1}, job=job)
    assert result.code == 0, result
    assert result.stderr.count("`paradev run -n 2 --restarts 3 SCRIPT`") == 1, result


@pytest.mark.slow
def test_the_manual_runs_and_resumes(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "recovery.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    first, second = (run_script(tmp_path, source, 2) for _ in range(2))
    assert (first.code, len(first.lines(0))) == (0, 5), first
    assert (second.code, second.stdout) == (0, ""), second
