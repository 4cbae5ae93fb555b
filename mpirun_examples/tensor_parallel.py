"""A two-layer block whose hidden units are split among the ranks, and its gradients.

    paradev run -n 3 mpirun_examples/tensor_parallel.py

Each rank holds a slice of both matrices, and one all-reduce joins their outputs. The backward pass
and its all-reduce are derived, and give the gradients that one process would.
"""

import numpy as np

import paradev

SAMPLES, WIDTH, HIDDEN = 32, 16, 50


def problem():
    """Both matrices have a row for each hidden unit, so that `shard` splits them alike."""
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, WIDTH**-0.5, (HIDDEN, WIDTH)) for name in ("up", "down")}
    return weights, *rng.normal(size=(2, SAMPLES, WIDTH))


def block(weights, x):
    return np.tanh(x @ weights["up"].T) @ weights["down"]


def whole_loss(weights, x, target):
    return np.mean((block(weights, x) - target) ** 2)


def split_loss(weights, x, target, device):
    """Gradients are of the sum over the ranks, so each counts its share of their common loss."""
    y = device.all_reduce(block(weights, x))
    return np.mean((y - target) ** 2) / device.size


def main():
    weights, x, target = problem()
    with paradev.ParallelDevice() as device:
        own_loss, (by_own_weights, by_own_x) = paradev.value_and_grad(split_loss, (0, 1))(
            device.shard(weights), *device.mirror((x, target)), device
        )
        loss, by_x = device.all_reduce((own_loss, by_own_x))
        found = device.all_gather(by_own_weights) | {"x": by_x}

        by_weights, by_x = paradev.grad(whole_loss, (0, 1))(weights, x, target)
        for name, expected in (by_weights | {"x": by_x}).items():
            np.testing.assert_allclose(found[name].numpy(), expected, rtol=0, atol=1e-12)
        if device.rank == 0:
            print(f"loss: {loss.item()}")
            for name, gradient in found.items():
                print(f"norm of the gradient by {name}: {np.linalg.norm(gradient.numpy())}")


if __name__ == "__main__":
    main()
