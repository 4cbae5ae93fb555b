"""Derivatives where a plain formula would divide by zero, underflow, or lose an order."""

import itertools
import math
import threading

import ml_dtypes
import numpy as np
import pytest

import paradev
from paradev.autodiff import differentiator

FLAT = {
    "std of one": (np.std, [3.0]),
    "std of equal values": (np.std, [2.0, 2.0]),
    "std with a rounded mean": (np.std, [0.1, 0.1, 0.1]),
    "norm": (np.linalg.norm, [0.0, 0.0]),
    "2-norm": (lambda x: np.linalg.norm(x, 2), [0.0, 0.0]),
    "3-norm": (lambda x: np.linalg.norm(x, 3), [0.0, 0.0]),
    "0.5-norm": (lambda x: np.linalg.norm(x, 0.5), [0.0, 0.0]),
    "hypot": (lambda x: np.hypot(x[0], x[1]), [0.0, 0.0]),
    "arctan2": (lambda x: np.arctan2(x[0], x[1]), [0.0, 0.0]),
}


@pytest.mark.parametrize("case", FLAT)
def test_the_slope_at_a_kink_is_zero(case):
    function, x = FLAT[case]
    x, zeros = np.array(x), [0] * len(x)
    value, gradient = paradev.value_and_grad(function)(x)
    assert (value, gradient.tolist()) == (function(x), zeros)
    assert paradev.jvp(function, (x,), (x + np.arange(len(x)),))[1] == 0
    assert np.isfinite(paradev.jvp(paradev.grad(function), (x,), (x + 1,))[1]).all()


def test_a_flat_row_leaves_the_others_alone():
    x = np.array([[5.0, 5.0], [1.0, 4.0]])
    assert paradev.grad(lambda x: x.std(1))(x).tolist() == [[0, 0], [-0.5, 0.5]]
    rows = paradev.grad(lambda x: np.linalg.norm(x, axis=1))(np.array([[0.0, 0.0], [3.0, 4.0]]))
    np.testing.assert_allclose(rows, [[0, 0], [0.6, 0.8]])


@pytest.mark.parametrize("order", [None, 2])
def test_a_norm_curves_at_an_element_that_is_zero(order):
    slopes = paradev.grad(lambda x: np.linalg.norm(x, order))
    assert paradev.jvp(slopes, (np.array([0.0, 4.0]),), (np.array([1.0, 0.0]),))[1][0] == 0.25


def test_an_angle_has_slopes_far_from_one():
    for scale in 1e-200, 1e200:
        found = paradev.grad(np.arctan2, (0, 1))(3 * scale, 4 * scale)
        np.testing.assert_allclose(found, [0.16 / scale, -0.12 / scale])


@pytest.mark.parametrize("x", [[0, 0, 0, 2, 3], [0, 5, 0, 0, 0], [7, 0, 2, 3, 5]])
def test_a_product_has_every_derivative_at_zeros(x):
    for indices in itertools.chain([(0, 0), (1, 2, 1)], itertools.permutations(range(4), 3)):
        derivative = np.prod
        for index in indices:
            derivative = lambda x, f=derivative, n=index: paradev.grad(f)(x)[n]  # noqa: E731
        others = [value for index, value in enumerate(x) if index not in indices]
        expected = math.prod(others) * (len(set(indices)) == len(indices))
        assert derivative(np.array(x, float)) == expected


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.array([1e-200, 1e-200, 2]), [2e-200, 2e-200, 0]),
        (np.array([1e-200, 1e-200, 1e300, 2]), [2e100, 2e100, 0, 1e-100]),
        (np.array([2.0**-100, 2.0**-100, 3], np.float32), [3 * 2.0**-100, 3 * 2.0**-100, 0]),
        (np.array([np.inf, 2]), [2, np.inf]),
        (np.array([2, 3, 5], ml_dtypes.bfloat16), [15, 10, 6]),
        (np.array(4.0), 1),
        (np.zeros(0), []),
    ],
)
def test_a_product_has_slopes_where_it_underflows(x, expected):
    found = paradev.grad(np.prod)(x)
    assert found.dtype == x.dtype
    np.testing.assert_allclose(found.astype(float), expected, rtol=1e-15)


def test_a_derivative_that_is_lost_out_of_sight_gives_one_warning(device, caplog, monkeypatch):
    monkeypatch.setattr(differentiator, "_warned", set())
    held = []
    paradev.register_op("add_held")(lambda x: x + held[0].numpy())

    def threaded(x, uses_it):
        found = []
        thread = threading.Thread(target=lambda: found.append(np.sin(x * x)))
        thread.start()
        thread.join()
        return x + (found[0] if uses_it else paradev.stop_gradient(found[0]))

    def closing(x):
        held[:] = [x]
        return device.execute("add_held", 1.0)

    paradev.grad(threaded)(device.tensor(1.0), False)
    assert not caplog.text
    for _ in range(2):
        paradev.grad(threaded)(device.tensor(1.0), True)
        paradev.grad(closing)(device.tensor(1.0))
    threads, kernels = caplog.messages
    assert "another thread computed counts as a constant" in threads
    assert "the kernel of add_held uses a tensor" in kernels
