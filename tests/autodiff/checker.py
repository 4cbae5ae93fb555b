"""One check of both modes against finite differences, on any device, however it is driven."""

import numpy as np
import optree

import paradev
from paradev.core import dispatch

STEP = 1e-6


class Spy:
    """Collects the names of the ops that run in its block."""

    def __enter__(self):
        self.names = []
        dispatch.push(self)
        return self.names

    def __exit__(self, *exception):
        dispatch.remove(self)

    def interpret(self, use):
        self.names.append(use.op.name)
        return use.proceed()


def draw(device, shape, seed):
    """Numbers between 0.2 and 0.9. A shape that depends on the rank is a function of it."""
    rng = np.random.default_rng(seed)
    shapes = [shape(rank) if callable(shape) else shape for rank in range(device.size)]
    return device.pack([np.asarray(rng.uniform(0.2, 0.9, own)) for own in shapes])


def real_leaves(value):
    leaves = optree.tree_leaves(value)
    return [y for y in leaves if isinstance(y, paradev.ParallelTensor) and y.dtype.kind == "f"]


def noise_like(device, tensors, seed):
    ranks = device.pack(list(range(device.size)))
    return [paradev.normal_like(x, (seed, index, ranks)) for index, x in enumerate(tensors)]


def inner(device, left, right):
    """Over all leaves and ranks. A rank may have no leaves."""
    terms = [(a * b).sum() for a, b in zip(left, right, strict=True)]
    return sum(device.unpack(sum(terms, device.tensor(0.0))))


def check_once(device, function, inputs):
    directions = noise_like(device, inputs, 1)

    def moved(step):
        return real_leaves(
            function(*[x + step * v for x, v in zip(inputs, directions, strict=True)])
        )

    with paradev.GradientTape() as tape:
        tape.watch(inputs)
        outputs = real_leaves(function(*inputs))
    weights = noise_like(device, outputs, 2)
    slopes = [(a - b) / (2 * STEP) for a, b in zip(moved(STEP), moved(-STEP), strict=True)]
    expected = inner(device, weights, slopes)

    gradients = tape.gradient(outputs, inputs, weights)
    gradients = [
        np.zeros_like(x) if g is None else g for g, x in zip(gradients, inputs, strict=True)
    ]
    with paradev.ForwardAccumulator(list(inputs), directions) as accumulator:
        tangents = accumulator.jvp(real_leaves(function(*inputs)))
    for changes, tensors in (gradients, inputs), (tangents, outputs):
        for change, x in zip(changes, tensors, strict=True):
            assert change.dtype == x.dtype
            device.tensor(0)._context.apply_named("conform", (change, x), {})
    found = inner(device, gradients, directions), inner(device, weights, tangents)
    for mode, value in zip(["reverse", "forward"], found, strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-5, atol=1e-6, err_msg=f"{mode} mode")
    return expected


def check(device, function, *shapes, twice=True):
    """To second order, so that the rules of the ops in the rules are checked too."""
    inputs = [draw(device, shape, seed) for seed, shape in enumerate(shapes)]
    assert check_once(device, function, inputs) != 0

    def bent(*arguments):
        return [np.sin(y) for y in real_leaves(function(*arguments))]

    if twice:
        check_once(device, paradev.grad(bent, tuple(range(len(inputs)))), inputs)
