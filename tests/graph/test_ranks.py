"""Starts the cases that need peers, and the page's examples."""

import os
import re
from pathlib import Path

import pytest
from jobs import run_script
from ranks.launching import assert_all_pass

pytestmark = pytest.mark.job

CASES = Path(__file__).with_name("ranks")


@pytest.mark.slow
def test_every_rank_runs_the_script(tmp_path):
    assert_all_pass(tmp_path, 3, CASES / "spmd_cases.py")


def test_one_controller(tmp_path):
    source = (CASES / "controller_cases.py").read_text()
    result = run_script(tmp_path, source, 2, timeout=120, env={"PYTHONPATH": _python_path()})
    assert result.code == 0, result
    assert result.stdout.count("passed") == source.count("\ndef test_"), result


def test_the_examples_of_the_page_run(tmp_path):
    page = Path(__file__).parents[2] / "docs" / "functions.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    result = run_script(tmp_path, "\n".join(blocks), 2, timeout=120)
    assert (result.code, result.stderr) == (0, ""), result


def _python_path():
    return os.pathsep.join(
        [str(CASES.parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    )
