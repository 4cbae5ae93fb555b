"""Launches the tests in ranks/, which run on every rank."""

from pathlib import Path

import pytest
from ranks.launching import assert_all_pass, over

pytestmark = [pytest.mark.job, pytest.mark.slow]

FOLDER = Path(__file__).with_name("ranks")


def test_dataclasses_on_three_ranks(tmp_path):
    assert_all_pass(tmp_path, 3, FOLDER / "test_dataclasses.py", *over("mpi"))


def test_jax_on_two_ranks(tmp_path):
    assert_all_pass(tmp_path, 2, FOLDER / "test_jax.py", *over("auto"))
