"""Runs the tests in `ranks/` on real ranks."""

from pathlib import Path

import pytest
from jobs import mpi_environment, needs_mpich
from ranks.launching import assert_all_pass

pytestmark = pytest.mark.job

RANKS = Path(__file__).with_name("ranks")


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_collectives(tmp_path, ranks):
    assert_all_pass(tmp_path, ranks, RANKS)


@needs_mpich
@pytest.mark.slow
def test_collectives_on_mpich(tmp_path):
    assert_all_pass(tmp_path, 2, RANKS, env=mpi_environment(tmp_path, "mpich"))
