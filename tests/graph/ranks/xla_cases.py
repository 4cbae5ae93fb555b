"""XLA against numpy, on each rank."""

import logging

import jax
import numpy as np
import pytest
from graph.support import XLA, assert_close, bits, data

import paradev
from paradev.graph.runtime import xla

pytestmark = pytest.mark.mpi


@pytest.fixture
def device():
    with paradev.ParallelDevice(config=XLA, timeout=120) as device:
        yield device


@pytest.fixture
def compiled(monkeypatch, caplog):
    """The ops of each stretch that XLA has compiled."""
    found, compile_ = [], xla.Stretch._compile

    def recording(stretch, *arguments):
        executable = compile_(stretch, *arguments)
        assert executable, caplog.text
        found.append([node.op for node in stretch._body.nodes])
        return executable

    caplog.set_level(logging.INFO, "paradev")
    monkeypatch.setattr(xla.Stretch, "_compile", recording)
    return found


def test_a_training_step_is_compiled_between_its_collectives(device, compiled):
    def loss(params, x):
        hidden = np.tanh(x @ params["w"] + params["b"])
        return paradev.logsumexp(hidden, -1).mean()

    def step(params, x):
        gradients = device.all_reduce(paradev.grad(loss)(params, x))
        return {name: params[name] - 0.1 * gradients[name] for name in params}

    params = device.mirror({"w": data(3, 4), "b": data(4, seed=1)})
    x, traced = device.shard(data(7, 3)), paradev.function(step)
    for _ in range(3):
        expected, params = step(params, x), traced(params, x)
        assert_close(params, expected, 1e-13)
    assert len(compiled) == 2
    assert {"matmul", "cofactor"} <= set(compiled[0])
    assert bits(traced(params, x)) == bits(traced(params, x))
    assert not jax.config.jax_enable_x64
    assert jax.numpy.ones(1).dtype == np.float32


def test_every_translation_gives_numpys_dtypes_and_values(device, compiled):
    names = sorted(xla._UFUNCS | xla._FLOAT_UFUNCS)

    def everything(x, y, n):
        ufuncs = [getattr(np, name) for name in names[device.rank :: 2]]
        results = [ufunc(*[x, y][: ufunc.nin]) for ufunc in ufuncs]
        if device.rank:
            reductions = np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.any, np.all
            return results + [f(z, axis=0) for f in reductions for z in (y, n)]
        return [
            *results,
            *(n * 100, n / 3, n + 0.5, y * 2.5, n > 1, np.where(n > 1, y, 0), (n > 1).sum()),
            *(np.stack([x, n]), np.concatenate([y, n], 1), y.T.ravel(), x[1:, None], x.reshape(-1)),
            *(np.dot(x, n), np.outer(y, y), np.tensordot(x, y), np.einsum("ij,jk", x, y)),
            *(
                np.moveaxis(x, 0, 1),
                x.swapaxes(0, 1),
                np.expand_dims(x, 0).squeeze(),
                n.astype("f"),
            ),
            *(np.broadcast_to(x, (2, 3, 3)), np.zeros_like(n), np.ones_like(y, np.int8)),
        ]

    x, y = np.linspace(0.1, 0.9, 9).reshape(3, 3), data(3, 3, dtype=np.float32)
    n = np.arange(9, dtype=np.int8).reshape(3, 3)
    assert_close(paradev.function(everything)(x, y, n), everything(x, y, n), 1e-5)
    assert len(compiled) == 1


def test_what_can_fail_on_values_stays_in_numpy_and_fails(device, compiled):
    @paradev.function
    def pick(x, index, exponent):
        return (np.sin(x) + 1)[index] * 2**exponent

    assert_close(pick(data(3), np.int64(2), np.int64(1)), (np.sin(data(3))[2] + 1) * 2)
    assert compiled == [["sin", "add"]]
    with pytest.raises(paradev.InvalidArgumentError, match="index 3 is out of bounds"):
        pick(data(3), np.int64(3), np.int64(1))
    with pytest.raises(paradev.InvalidArgumentError, match="negative integer powers"):
        pick(data(3), np.int64(0), np.int64(-1))


def test_what_fails_on_shapes_fails_as_in_numpy(device):
    function = paradev.function(lambda x: (x * 2)[3] + 1)
    assert function(np.arange(4.0)).item() == 7
    with pytest.raises(paradev.InvalidArgumentError, match=r"(?s)out of bounds.*node 'getitem'"):
        function(np.arange(3.0))


def test_a_stretch_that_jax_refuses_runs_in_numpy(device, caplog):
    caplog.set_level(logging.INFO, "paradev")
    function = paradev.function(lambda x: x.sum(axis=0) * 2 + 1)
    assert [function(np.float64(2)).item() for _ in range(2)] == [5, 5]
    assert caplog.text.count("stays in numpy") == 1
