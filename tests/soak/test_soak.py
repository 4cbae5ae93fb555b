"""A short, seeded part of the soak."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import MPI

SOAK = Path(__file__).with_name("soak.py")


@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")
def test_random_kills_change_nothing():
    command = [sys.executable, SOAK, "--kills=10", "--seed=1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^auto +1 +\d+ .*^tcp +1 +\d+ ", result.stdout, re.MULTILINE | re.DOTALL)
