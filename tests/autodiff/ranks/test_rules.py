"""Every rule agrees with finite differences across ranks."""

import functools

import pytest
from autodiff.cases import CASES
from autodiff.checker import Spy, check


@pytest.mark.parametrize("name", CASES)
def test_an_op_has_the_derivative_that_finite_differences_give(device, name):
    for function, shapes in CASES[name]:
        with Spy() as used:
            check(device, functools.partial(function, device), *shapes)
        assert name in used
