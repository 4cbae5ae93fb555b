"""Derivatives of traced functions, and traces of derivatives, against eager ones."""

import numpy as np
import pytest
from graph.support import assert_close, bits, data, traces

import paradev
from paradev import grad, jvp

runs = []


@paradev.register_op("graph_cube", dtype=lambda x: x, gradient=lambda g, y, x: 3 * g * x * x)
def cube(x):
    runs.append(1)
    return x**3


def loss(params, x):
    hidden = np.tanh(x @ params["w"] + params["b"])
    kept = hidden[hidden > 0]
    return paradev.logsumexp(hidden, -1).sum() / len(x) + (kept**2).sum() / kept.shape[0]


@pytest.fixture
def arguments(device):
    return device.tensor({"w": data(3, 4), "b": data(4, seed=1)}), device.tensor(data(5, 3))


def test_a_traced_gradient_has_the_bits_of_the_eager_one(arguments):
    both = paradev.value_and_grad(loss)
    assert bits(paradev.function(both)(*arguments)) == bits(both(*arguments))


def _reverse(function):
    return lambda params, x: (grad(function)(params, x)["w"] ** 2).sum()


def _forward(function):
    return lambda params, x: jvp(function, (params, x), (params, np.cos(x)))[1]


@pytest.mark.parametrize(
    "chain",
    [[_reverse], [_forward], [_reverse, _forward], [_forward, _reverse], [_reverse] * 3],
    ids=lambda chain: "".join(transform.__name__ for transform in chain),
)
def test_a_traced_function_has_derivatives_of_any_order(arguments, chain):
    eager, traced = loss, paradev.function(loss)
    for transform in chain:
        eager, traced = transform(eager), transform(traced)
    assert_close(traced(*arguments), eager(*arguments), 1e-10)


def test_a_tape_sees_one_op_whose_gradient_is_traced_once(device, arguments):
    traced, (params, x) = paradev.function(loss), arguments
    for _ in range(3):
        with paradev.GradientTape() as tape:
            tape.watch(params)
            y = traced(params, x)
        assert len(tape._records) == 1
        assert_close(tape.gradient(y, params), grad(loss)(params, x))
    assert traces(device, traced) == 1
    assert device.cache_stats().kernels_per_function["gradient of loss"] == 1


def test_captured_repeated_and_unused_tensors_get_their_gradients(device):
    w, x, unused = device.tensor((2.0, 3.0, 5.0))
    function = paradev.function(lambda a, b, c: (a * b * w, a, a, paradev.stop_gradient(c), w))
    with paradev.GradientTape() as tape:
        tape.watch((w, x, unused))
        y = function(x, x, unused)
    by_w, by_x, by_unused = tape.gradient(y, (w, x, unused))
    assert (by_w.item(), by_x.item(), by_unused) == (10, 14, None)


def test_plain_arrays_are_differentiated_through_a_function(device):
    assert_close(grad(paradev.function(lambda x: np.sin(x).sum()))(data(3)), np.cos(data(3)))
    with pytest.raises(paradev.FailedPreconditionError, match="Pass it as an argument"):
        grad(lambda w: paradev.function(lambda x: x * w)(device.tensor(1.0)))(2.0)


def test_custom_gradients_hold_and_the_forward_pass_runs_once(device):
    @paradev.custom_gradient(lambda g, y, x: 10 * g)
    def rounded(x):
        return np.floor(x)

    function = paradev.function(lambda x: rounded(x) + device.execute("graph_cube", x))
    runs.clear()
    assert grad(function)(device.tensor(2.5)).item() == 10 + 3 * 2.5**2
    assert len(runs) == 1


def test_graphs_and_loaded_functions_are_differentiable(device, arguments):
    loaded = paradev.Graph.load(device, paradev.function(loss).graph(*arguments).export())
    expected = grad(loss)(*arguments)
    assert_close(grad(loaded)(*arguments), expected)
    assert_close(paradev.function(grad(loaded))(*arguments), expected)
