"""The README's code runs as it says."""

import re
from pathlib import Path

import numpy as np
import pytest
from jobs import MPI, run_script

README = (Path(__file__).parents[2] / "README.md").read_text()
RECOVERY, MIRRORING = re.findall(r"```python\n(.*?)```", README, re.DOTALL)


@pytest.mark.job
@pytest.mark.parametrize(("launcher", "ranks"), [("paradev", 2), ("mpirun", 2), ("python", 1)])
def test_the_mirroring_example(tmp_path, launcher, ranks):
    check = "    np.save(f'{device.rank}.npy', np.concatenate(device.unpack(y)))\n"
    result = run_script(tmp_path, MIRRORING + check, ranks, launcher)
    assert result.code == 0, result
    assert f"'loss': {0.3 * (ranks - 1) / ranks}" in result.stdout
    for rank in range(ranks):
        expected = np.tanh(np.arange(8.0).reshape(4, 2))
        np.testing.assert_array_equal(np.load(tmp_path / f"{rank}.npy"), expected)


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI 5 survives a kill")
def test_the_recovery_example_ends_with_the_same_bits(tmp_path):
    alone = run_script(tmp_path, RECOVERY, 1, "python")
    assert alone.stdout.startswith("[ 1.  -2.   0.5] "), alone
    result = run_script(tmp_path, RECOVERY, 3, options=["--fault", "kill:rank=0,step=40"])
    assert result.code == 0, result
    assert result.lines(0) == []
    assert result.lines(1) == result.lines(2) == alone.stdout.splitlines()


@pytest.mark.job
def test_the_page_for_newcomers_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    result = run_script(tmp_path, "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), 2)
    assert result.code == 0, result
