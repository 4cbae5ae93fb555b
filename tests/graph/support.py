import numpy as np

import paradev
from paradev.values.nests import Nest

OPTIMISE_ALL = "graph_options { rewrite_options { min_graph_nodes: -1 } }"
XLA = "graph_options { optimizer_options { global_jit_level: ON_1 } }"


def data(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def bits(value):
    arrays = [np.asarray(leaf) for leaf in Nest(value).leaves]
    return [(str(array.dtype), array.shape, array.tobytes()) for array in arrays]


def assert_close(found, expected, tolerance=1e-12):
    for a, b in zip(Nest(found).leaves, Nest(expected).leaves, strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), tolerance, tolerance, strict=True)


def ops(nodes):
    return [node.op for node in nodes if node.op != "placeholder"]


def traces(device, function):
    return device.cache_stats().kernels_per_function.get(function.name, 0)


def random_function(seed, collective=None):
    """Square matrices through ops that repeat, die, fold, and differ in ways that == overlooks."""
    rng = np.random.default_rng(seed)
    scalars = [0.0, -0.0, 0, 1, 1.0, True, -1, 2.5, float("nan"), -float("nan"), np.float32(1)]
    steps = [
        lambda a, b, s: a + b,
        lambda a, b, s: a * s,
        lambda a, b, s: s - a * 1,
        lambda a, b, s: a.T,
        lambda a, b, s: np.tanh(a).T @ np.tanh(b),
        lambda a, b, s: np.where(a > b, a, s),
        lambda a, b, s: a * 1 - (a * 1).sum(0),
        lambda a, b, s: np.maximum(a, s)[::-1],
        lambda a, b, s: (a > 0).astype(np.int32) * s + 0 * b.astype(np.float32),
        lambda a, b, s: paradev.stop_gradient(a).copy(),
    ]
    if collective:
        steps += [lambda a, b, s: collective(a), lambda a, b, s: collective(a, "max")] * 2
    plan = rng.integers(0, 1000, (rng.integers(5, 30), 4)).tolist()
    plan = [plan[index] for index in rng.integers(0, len(plan), 2 * len(plan))]
    kept = rng.integers(0, len(plan), 6).tolist()

    def function(device, x, y):
        values = [x, y, device.tensor(data(*x.shape, seed=seed))]
        for step, a, b, s in plan:
            reach = min(len(values), 3 + a % 20)
            arguments = values[a % reach], values[b % reach], scalars[s % len(scalars)]
            values.append(steps[step % len(steps)](*arguments))
        return [values[3 + index] for index in kept]

    return function
