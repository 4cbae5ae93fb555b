"""The checker leaves no op out, and can tell a wrong rule."""

import functools

import numpy as np
import pytest
from autodiff.cases import CASES, LOCAL, differentiable_ops
from autodiff.checker import Spy, check, draw

import paradev
from paradev.ops import registry
from paradev.ops.derivatives import Derivative, pointwise


def test_every_op_that_can_vary_has_a_case():
    assert differentiable_ops() - set(CASES) == set()


@pytest.mark.parametrize("name", LOCAL)
def test_an_op_has_the_second_derivative_that_finite_differences_give(device, name):
    for function, shapes in CASES[name]:
        with Spy() as used:
            check(device, functools.partial(function, device), *shapes)
        assert name in used


RIGHT, WRONG = pointwise(lambda d, x, y: d * y), pointwise(lambda d, x, y: d * y * 1.001)


@pytest.mark.parametrize(
    ("derivative", "complaint"),
    [
        (Derivative(WRONG.reverse, RIGHT.forward), "reverse mode"),
        (Derivative(RIGHT.reverse, WRONG.forward), "forward mode"),
        (pointwise(lambda d, x, y: d * paradev.stop_gradient(y)), "reverse mode"),
    ],
    ids=["reverse", "forward", "second order"],
)
def test_a_wrong_rule_is_found(device, derivative, complaint):
    def exp_with(derivative):
        op = registry.Op("exp", np.exp, registry.same_dtype, derivative=derivative)
        return lambda x: x._context.apply(op, (x,), {})

    check(device, exp_with(RIGHT), (3,))
    with pytest.raises(AssertionError, match=complaint):
        check(device, exp_with(derivative), (3,))


def test_every_rule_can_be_traced(device):
    for name, (function, shapes) in ((name, cases[0]) for name, cases in CASES.items()):
        inputs = [draw(device, shape, seed) for seed, shape in enumerate(shapes)]
        loss = functools.partial(function, device)

        def both_modes(*inputs, loss=loss):
            return paradev.grad(loss)(*inputs), paradev.jvp(loss, inputs, inputs)[1]

        found, expected = paradev.function(both_modes)(*inputs), both_modes(*inputs)
        np.testing.assert_equal(device.unpack(found), device.unpack(expected), name)
