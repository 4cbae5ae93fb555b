"""Real ranks are killed inside saves with blocks."""

import pytest
from checkpoints.killing import run_until, survive
from checkpoints.sharing import assert_tidy
from checkpoints.support import steps_in
from jobs import MPI

pytestmark = pytest.mark.job


def test_a_rank_that_is_killed_inside_its_part_leaves_the_last_checkpoint(tmp_path):
    folder = tmp_path / "run"
    run_until(tmp_path, folder, 2, 9, victim=1, point="part", fatal_step=4)
    assert list(folder.glob(".paradev-*.partial"))
    assert run_until(tmp_path, folder, 1, 5) == 2
    assert_tidy(folder)


@pytest.mark.slow
def test_jobs_of_any_size_go_on_after_a_kill_at_each_stage_of_a_save(tmp_path):
    folder = tmp_path / "run"
    assert run_until(tmp_path, folder, 3, 99, victim=0, point="claim", fatal_step=4) == 0
    assert run_until(tmp_path, folder, 2, 99, victim=0, point="part", fatal_step=6) == 2
    assert run_until(tmp_path, folder, 3, 99, point="manifest", fatal_step=8) == 4
    assert run_until(tmp_path, folder, 2, 10, point="pruning", fatal_step=10) == 6
    assert run_until(tmp_path, folder, 3, 11) == 10
    assert steps_in(folder) == [11]
    assert_tidy(folder)


@pytest.mark.slow
@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI 5 survives a death in place")
@pytest.mark.parametrize(("victim", "fatal_step"), [(0, 4), (2, 8)], ids=["background", "last"])
def test_survivors_save_again_after_a_kill_inside_a_part(victim, fatal_step, tmp_path):
    folder = tmp_path / "run"
    survive(tmp_path, folder, 3, 8, victim, "part", fatal_step)
    assert steps_in(folder) == [8]
    assert_tidy(folder)
    assert run_until(tmp_path, folder, 1, 9) == 8
