"""Launches the tests in ranks/, which run on every rank."""

from pathlib import Path

import pytest
from ranks.launching import assert_all_pass, every_count_and_transport, over

pytestmark = pytest.mark.job

FOLDER = Path(__file__).with_name("ranks")


@pytest.mark.slow
@every_count_and_transport
def test_on_every_rank(tmp_path, ranks, transport):
    assert_all_pass(tmp_path, ranks, FOLDER, *over(transport))
