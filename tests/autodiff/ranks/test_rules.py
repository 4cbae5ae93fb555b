"""Every rule agrees with finite differences across ranks.

An op that needs no peer has its other cases, and its second order, checked on a device of one.
"""

import functools

import pytest
from autodiff.cases import CASES, LOCAL, uneven
from autodiff.checker import Spy, check


@pytest.mark.parametrize("name", CASES)
def test_an_op_has_the_derivative_that_finite_differences_give(device, is_controller, name):
    for index, (function, shapes) in enumerate(CASES[name]):
        if name in LOCAL and index and uneven not in shapes:
            continue
        # The rules are the same under a controller, where each op costs a message to each rank.
        twice = name not in LOCAL and not (is_controller and index and name != "gather")
        with Spy() as used:
            check(device, functools.partial(function, device), *shapes, twice=twice)
        assert name in used
