"""The rules read no value, shape or rank, so they work on a trace's tensors unchanged."""

import functools

import numpy as np
import pytest
from autodiff.cases import CASES
from autodiff.checker import draw, real_leaves

import paradev

ACROSS_RANKS = "all_reduce reduce_scatter scan all_gather broadcast scatter all_to_all mirror"


@pytest.mark.parametrize("name", ACROSS_RANKS.split())
def test_a_traced_gradient_is_the_eager_one(device, name):
    function, shapes = CASES[name][0]
    inputs = [draw(device, shape, seed) for seed, shape in enumerate(shapes)]

    def loss(*inputs):
        return [np.sin(y) for y in real_leaves(function(device, *inputs))]

    grad = functools.partial(paradev.grad, argnums=tuple(range(len(inputs))))
    expected = device.unpack(grad(loss)(*inputs))
    for traced in paradev.function(grad(loss)), grad(paradev.function(loss)):
        np.testing.assert_equal(device.unpack(traced(*inputs)), expected)


def test_a_traced_function_of_a_plain_array_can_be_differentiated(device):
    x = device.mirror(np.array([1.0, 2.0]))
    traced = paradev.function(lambda w, x: np.sin(w * x).sum())
    found = paradev.grad(lambda w: traced(device.mirror(w), x) + traced(w, x) * 0)(np.ones(2))
    np.testing.assert_allclose(found, device.size * np.cos([1, 2]) * [1, 2])
