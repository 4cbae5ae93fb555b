"""The example, the notebook and the manual's code."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from jobs import run_script, start_program

pytestmark = [pytest.mark.job, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "mpirun_examples" / "controller.py"


def test_the_example_finds_numpys_eigenvalue_under_plain_mpirun(tmp_path):
    with start_program(tmp_path, [EXAMPLE], 2, "mpirun") as job:
        result = job.finish(120)
    assert (result.code, result.stdout.splitlines()[0]) == (0, "workers: 2"), result
    expected = np.linalg.eigvalsh(runpy.run_path(EXAMPLE)["make_matrix"]())[-1]
    assert float(result.stdout.split()[-1]) == pytest.approx(expected, rel=1e-12)


def test_the_manual_runs(tmp_path):
    page = (ROOT / "docs" / "controller.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    result = run_script(tmp_path, "\n".join(examples), 1, "python", timeout=120)
    assert (result.code, result.stderr) == (0, ""), result


def test_the_notebook_runs_in_a_real_kernel(tmp_path):
    source = f"""
        import nbclient, nbformat

        notebook = nbformat.read({str(ROOT / "mpirun_examples" / "notebook.ipynb")!r}, 4)
        nbclient.execute(notebook, timeout=120, startup_timeout=120)
        for cell in notebook.cells:
            for output in cell.get("outputs", ()):
                print(output.get("text") or output.data["text/plain"])
    """
    env = dict.fromkeys(("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"), tmp_path)
    result = run_script(tmp_path, source, 1, "python", env, timeout=180)
    assert result.code == 0, result
    for text in (
        "[1] loaded 200 rows",
        "[2.0, -1.0, 0.5]",
        'raise ValueError("this shard is stale")',
    ):
        assert text in result.stdout, result
