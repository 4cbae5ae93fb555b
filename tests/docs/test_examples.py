"""The examples run as their docstrings say, and give numpy's answers."""

import ast
import runpy
from pathlib import Path

import numpy as np
import pytest
from jobs import run_script, start_program

pytestmark = pytest.mark.job

EXAMPLES = Path(__file__).parents[2] / "mpirun_examples"


def run_example(tmp_path, name, ranks, launcher="paradev", args=()):
    with start_program(tmp_path, [EXAMPLES / name, *args], ranks, launcher) as job:
        result = job.finish()
    assert result.code == 0, result
    return result


def printed(result, rank=0):
    pairs = (line.split(": ") for line in result.lines(rank))
    return {label: ast.literal_eval(value) for label, value in pairs}


def gradients_by_hand(weights, images, labels):
    hidden = np.tanh(images @ weights["w1"] + weights["b1"])
    chances = np.exp(hidden @ weights["w2"] + weights["b2"])
    d_scores = chances / chances.sum(axis=1, keepdims=True) - labels
    d_hidden = (d_scores @ weights["w2"].T) * (1 - hidden * hidden)
    by_matrices = {"w1": images.T @ d_hidden, "w2": hidden.T @ d_scores}
    return by_matrices | {"b1": d_hidden.sum(axis=0), "b2": d_scores.sum(axis=0)}


@pytest.fixture(scope="module")
def numpy_training():
    """The weights and accuracy of the example's model, trained on whole batches of plain arrays."""
    example = runpy.run_path(EXAMPLES / "train_digits.py")
    rng = np.random.default_rng(0)
    (images, labels), (test_images, test_labels) = example["load_data"](rng)
    weights = example["initial_weights"](rng)
    for _ in range(example["EPOCHS"]):
        for rows in rng.permutation(len(images)).reshape(-1, example["BATCH_SIZE"]):
            gradients = gradients_by_hand(weights, images[rows], labels[rows])
            for name, gradient in gradients.items():
                weights[name] -= example["LEARNING_RATE"] * gradient / len(rows)
    guesses = example["forward"](weights, test_images).argmax(axis=1)
    return weights, np.mean(guesses == test_labels.argmax(axis=1))


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "ranks"), [("python", 1), ("mpirun", 2), ("paradev", 3)])
def test_training_gives_the_same_weights_however_it_is_launched(
    tmp_path, numpy_training, launcher, ranks
):
    weights, accuracy = numpy_training
    result = run_example(tmp_path, "train_digits.py", ranks, launcher, ["--save", "weights.npz"])
    assert f"rank 0 of {ranks}{', over shared memory' if ranks > 1 else ''}>" in result.stdout
    assert result.stdout.count("epoch") == 20
    assert f"held-out accuracy: {accuracy:.1%}" in result.stdout
    assert accuracy >= 0.95
    with np.load(tmp_path / "weights.npz") as saved:
        for name, expected in weights.items():
            np.testing.assert_allclose(saved[name], expected, rtol=0, atol=1e-10)


def test_mirror(tmp_path):
    rows = np.array_split(np.arange(12.0).reshape(6, 2), 2)
    components = [(x @ [0.5, -1.0] + 10 * rank).tolist() for rank, x in enumerate(rows)]
    expected = {"components": components, "total": np.sum(components)}
    assert printed(run_example(tmp_path, "mirror.py", 2)) == expected


def test_overlap(tmp_path):
    rng = np.random.default_rng(0)
    norm = np.linalg.norm(rng.normal(size=(600, 400)) @ rng.normal(size=(400, 400)))
    expected = {"norm of the product": norm, "last mean gradient": 999_999 * 1.5}
    assert printed(run_example(tmp_path, "overlap.py", 2)) == pytest.approx(expected, rel=1e-12)


def test_abort_and_reset(tmp_path):
    result = run_example(tmp_path, "abort_and_reset.py", 3)
    total = sum(np.arange(3.0) * (batch + rank) for batch in (0, 2) for rank in range(3))
    expected = ["skipped: batch 1 is damaged on rank 2", f"total: {total.tolist()}"]
    assert [result.lines(rank) for rank in range(3)] == [expected] * 3


def test_stencil(tmp_path):
    plate, sweeps, change = np.zeros((26, 18)), 0, np.inf
    plate[0] = 100
    while change >= 1e-2:
        inner = (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4
        sweeps, change = sweeps + 1, np.abs(inner - plate[1:-1, 1:-1]).max()
        plate[1:-1, 1:-1] = inner
    expected = {"sweeps": sweeps, "mean temperature": inner.mean()}
    result = run_example(tmp_path, "stencil.py", 3)
    assert (printed(result), result.stderr) == (expected, "")


def test_a_device_opens_on_a_cartesian_communicator(tmp_path):
    source = """
        import paradev
        from mpi4py import MPI
        grid = MPI.COMM_WORLD.Create_cart([2], periods=[False])
        above, below = grid.Shift(0, 1)
        with paradev.ParallelDevice(grid) as device:
            print(device.send_recv(grid.rank + 5, dest=above, source=below))
    """
    result = run_script(tmp_path, source, 2)
    assert (result.code, result.lines(0), result.lines(1)) == (0, ["6"], ["None"]), result
