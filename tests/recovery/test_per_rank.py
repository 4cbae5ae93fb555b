"""`per_rank` values are never lost or made up in silence, and a restart does not mix steps."""

import json

import pytest
from jobs import MPI, run_script
from recovery.alone import take_steps, warnings_in

from paradev import State
from paradev.checkpoints import CheckpointStore, Snapshot

pytestmark = pytest.mark.job

needs_survival = pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")

SCRIPT = """
    import json, sys
    import paradev

    with paradev.ParallelDevice() as device:
        own = {"steps": [device.member]}
        state = paradev.State({}, per_rank=own, checkpoint="run", save_every=2, keep=1)
        for step in device.steps(state, int(sys.argv[1]), min_ranks=device.size):
            with step:
                state.steps.append(step.number)
        print(json.dumps(state.steps))
"""


@pytest.mark.slow
@needs_survival
def test_a_restart_goes_back_to_the_save_that_has_every_member(tmp_path):
    flags = "--restarts=1", "--fault=kill:rank=1,step=3"
    result = run_script(tmp_path, SCRIPT, 2, args=["5"], options=flags)
    assert result.code == 0, result
    assert [json.loads(*result.lines(m)) for m in (0, 1)] == [[m, *range(5)] for m in (0, 1)]
    for text in "state.steps were lost with member 1 after 3 steps", "going back to step 2, since":
        assert result.stderr.count(text) == 1, result


@pytest.mark.slow
@needs_survival
def test_a_spare_and_a_resume_on_other_ranks_each_warn_once(tmp_path):
    flags = "--spares=1", "--fault=kill:rank=0,step=1"
    result = run_script(tmp_path, SCRIPT, 2, args=["3"], options=flags)
    assert json.loads(*result.lines(2)) == [2, 1, 2], result
    assert result.stderr.count("per_rank values") == 1, result
    assert "state.steps were lost with member 0 after 1 steps, and any spare" in result.stderr

    resumed = run_script(tmp_path, SCRIPT, 2, args=["4"])
    assert [json.loads(*resumed.lines(m)) for m in (0, 1)] == [[0, 3], [1, 0, 1, 2, 3]], resumed
    assert resumed.stderr.count("per_rank values") == 1, resumed
    assert "none for member 0, so the initial values stay there, and those of member 2" in (
        resumed.stderr
    )


def save(store, step, *, is_short):
    """As a job of member 0 would, after a spare has taken its place if it `is_short`."""
    per_rank = {int(is_short): {"n": step}}
    store.save(Snapshot(step, 0, {}, per_rank, short_of=(0,) if is_short else ()))


def resume(folder):
    state = State({}, per_rank={"n": 0}, checkpoint=folder, save_every=10)
    return take_steps(state, 0).committed_steps, state.n


def test_the_last_save_with_every_member_outlasts_any_number_without(tmp_path):
    for step in range(10, 80, 10):
        save(CheckpointStore(tmp_path, keep=2), step, is_short=step > 20)
    assert sorted(int(path.name.split("-")[1]) for path in tmp_path.iterdir()) == [20, 60, 70]
    assert resume(tmp_path) == (20, 20)


@pytest.mark.parametrize(
    ("step", "expected", "text"), [(5, 0, "going back to step 0"), (30, 30, "none for member 0")]
)
def test_with_no_such_save_only_a_young_run_starts_afresh(tmp_path, caplog, step, expected, text):
    save(CheckpointStore(tmp_path), step, is_short=True)
    assert resume(tmp_path) == (expected, 0)
    [warning] = warnings_in(caplog)
    assert text in warning
