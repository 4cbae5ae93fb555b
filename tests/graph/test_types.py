"""The signatures of traced and differentiated functions reach a user's type checker."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_checker_knows_what_grad_and_function_take_and_give():
    uses = Path(__file__).with_name("typed_uses.py")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", uses]
    result = subprocess.run(command, cwd=uses.parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
