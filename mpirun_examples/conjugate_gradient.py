"""Solves a kernel regression by conjugate gradients, with the matrix's rows split among the ranks.

    paradev run -n 3 mpirun_examples/conjugate_gradient.py

The solver is made of ops and collectives, so it can be differentiated too. SciPy checks both the
solution and the derivative.
"""

import numpy as np
import scipy.linalg

import paradev

UNKNOWNS, TOLERANCE = 200, 1e-11


def problem():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 20, UNKNOWNS)
    kernel = np.exp(-np.abs(points[:, None] - points))
    return kernel + np.eye(UNKNOWNS), np.sin(points) + rng.normal(0, 0.1, UNKNOWNS)


def solve(device, rows, b):
    """This rank's part of the solution, from its rows of the matrix and of the right-hand side."""
    x, residual, direction = np.zeros_like(b), b, b
    error = device.all_reduce(residual @ residual)
    enough = TOLERANCE**2 * error
    while error > enough:  # All ranks have the same bits, so they stop together.
        product = rows @ device.all_gather(direction)
        step = error / device.all_reduce(direction @ product)
        x, residual = x + step * direction, residual - step * product
        previous, error = error, device.all_reduce(residual @ residual)
        direction = residual + error / previous * direction
    return x


def main():
    matrix, b = problem()
    with paradev.ParallelDevice() as device:
        rows, own_b = device.shard((matrix, b))
        x = device.all_gather(solve(device, rows, own_b)).numpy()
        # How b . x moves with b is the solution twice over, since the matrix is symmetric.
        own_slope = paradev.grad(lambda b: b @ solve(device, rows, b))(own_b)
        slope = device.all_gather(own_slope).numpy()

        expected = scipy.linalg.solve(matrix, b, assume_a="pos")
        np.testing.assert_allclose(x, expected, rtol=0, atol=1e-8)
        np.testing.assert_allclose(slope, 2 * expected, rtol=0, atol=1e-6)
        if device.rank == 0:
            print(f"norm of the solution: {np.linalg.norm(x)}")
            print(f"norm of the gradient: {np.linalg.norm(slope)}")


if __name__ == "__main__":
    main()
