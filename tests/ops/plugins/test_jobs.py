"""Starts the cases that need peers, torch, or the example package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import HANG_SECONDS, run_script

ROOT = Path(__file__).parents[3]
CASES = Path(__file__).with_name("ranks")

pytestmark = pytest.mark.job


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a job that has the example package."""
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(ROOT / "plugin_example", folder / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site"]
    subprocess.run([*command, source], check=True, timeout=HANG_SECONDS)
    shutil.rmtree(source)
    paths = [str(folder / "site"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def test_a_library_loads_on_all_ranks_or_on_none(tmp_path):
    result = run_script(tmp_path, (CASES / "libraries.py").read_text(), 3, args=[tmp_path])
    assert (result.code, result.stdout.count("all held")) == (0, 3), result


@pytest.mark.slow
def test_the_installed_example_serves_ranks_and_controllers(tmp_path, installed):
    for name, ranks, launcher in ("spmd", 3, "paradev"), ("spawning", 1, "python"):
        source = (CASES / f"{name}.py").read_text()
        result = run_script(tmp_path, source, ranks, launcher, installed, args=[tmp_path])
        assert (result.code, result.stdout.count("all held")) == (0, ranks), result


@pytest.mark.slow
@pytest.mark.torch
def test_torch_gives_numpys_answers(tmp_path):
    result = run_script(tmp_path, (CASES / "on_torch.py").read_text(), 2)
    assert (result.code, result.stderr, result.stdout.count("all held")) == (0, "", 2), result
