"""The page on derivatives and its examples run, and give numpy's answers."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from jobs import run_script

pytestmark = pytest.mark.job

ROOT = Path(__file__).parents[2]
EXAMPLES = [ROOT / "mpirun_examples" / f"{n}.py" for n in ("tensor_parallel", "conjugate_gradient")]


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """One job runs the page and then both examples."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/autodiff.md").read_text(), re.DOTALL)
    assert blocks
    runs = [f"runpy.run_path({str(path)!r}, run_name='__main__')" for path in EXAMPLES]
    source = "\n".join([*blocks, "import runpy", *runs])
    result = run_script(tmp_path_factory.mktemp("manual"), source, 3)
    assert (result.code, result.stderr) == (0, ""), result
    return {label: float(value) for label, value in (line.split(": ") for line in result.lines(0))}


def test_a_split_layer_has_the_gradients_of_a_whole_one(printed):
    weights, x, target = runpy.run_path(EXAMPLES[0])["problem"]()
    hidden = np.tanh(x @ weights["up"].T)
    error = hidden @ weights["down"] - target
    d_y = 2 * error / error.size
    d_hidden = d_y @ weights["down"].T * (1 - hidden**2)
    by_hand = {"down": hidden.T @ d_y, "up": d_hidden.T @ x, "x": d_hidden @ weights["up"]}
    assert printed["loss"] == pytest.approx(np.mean(error**2))
    for name, gradient in by_hand.items():
        assert printed[f"norm of the gradient by {name}"] == pytest.approx(np.linalg.norm(gradient))


def test_conjugate_gradients_solve_the_system(printed):
    norm = np.linalg.norm(np.linalg.solve(*runpy.run_path(EXAMPLES[1])["problem"]()))
    assert printed["norm of the solution"] == pytest.approx(norm)
    assert printed["norm of the gradient"] == pytest.approx(2 * norm)
