"""Launches the tests in ranks/, which run on every rank."""

from pathlib import Path

import pytest
from ranks.launching import assert_all_pass, over

pytestmark = pytest.mark.job

FOLDER = Path(__file__).with_name("ranks")
SLOW = [pytest.param(*job, marks=pytest.mark.slow) for job in [(2, "mpi"), (3, "auto"), (3, "mpi")]]


@pytest.mark.parametrize(("ranks", "transport"), [(2, "auto"), *SLOW])
def test_on_every_rank(tmp_path, ranks, transport):
    assert_all_pass(tmp_path, ranks, FOLDER, *over(transport))
