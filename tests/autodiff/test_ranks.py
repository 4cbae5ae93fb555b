"""Starts the tests in ranks/, in both ways of driving a device."""

from pathlib import Path

import pytest
from jobs import start_program
from ranks.launching import assert_all_pass

pytestmark = [pytest.mark.job, pytest.mark.slow]

FOLDER = Path(__file__).parent / "ranks"


def test_when_every_rank_runs_the_script(tmp_path):
    assert_all_pass(tmp_path, 3, FOLDER)


def test_from_a_controller(tmp_path):
    program = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", FOLDER]
    program += ["-p", "no:hypothesispytest", "-p", "no:anyio", "-p", "no:xdist"]
    with start_program(tmp_path, program, 1, "python", {"PYTEST_DEBUG_TEMPROOT": tmp_path}) as job:
        result = job.finish(timeout=900)
    assert result.code == 0, result
