"""Every rule agrees with finite differences across ranks.

The second order of an op that needs no peer is checked on a device of one, which costs less.
"""

import functools

import pytest
from autodiff.cases import CASES, LOCAL
from autodiff.checker import Spy, check


@pytest.mark.parametrize("name", CASES)
def test_an_op_has_the_derivative_that_finite_differences_give(device, name):
    for function, shapes in CASES[name]:
        with Spy() as used:
            check(device, functools.partial(function, device), *shapes, twice=name not in LOCAL)
        assert name in used
