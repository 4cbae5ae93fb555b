"""Three ranks that have the example package installed."""

import gc
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paradev

X = np.arange(6.0) - 2.5


def an_entry_point_loads_on_all_ranks(device):
    assert "paradev_example" not in sys.modules
    library = device.load_library("activations")
    assert library.ops == ("leaky_relu", "softplus")
    assert device.load_library("paradev_example.activations") is library
    assert_array_equal(device.execute("leaky_relu", X), np.where(X > 0, X, 0.01 * X))
    device.check_registries()


def ranks_must_agree_on_the_type(device):
    with pytest.raises(paradev.InvalidArgumentError, match="PAGED"):
        paradev.ParallelDevice(device_type="PAGED" if device.rank else "CPU")
    with pytest.raises(paradev.NotFoundError, match="no device type GPU"):
        paradev.ParallelDevice(device_type="GPU" if device.rank == 1 else "CPU")


def the_examples_device_does_everything(is_async):
    config = 'device_count { key: "PAGED" value: 1 }'
    with paradev.ParallelDevice(config=config, is_async=is_async) as device:
        assert device.names[2] == "/job:worker/replica:0/task:2/device:PAGED:0"
        x, w, rank = device.shard(X), device.mirror(2.0), device.rank
        assert sys.modules["paradev_example.paged"].memory.blocks
        assert_array_equal(device.unpack(x + x), 2 * X.reshape(3, 2))
        assert_array_equal(device.all_gather(device.pack([1.0, 2.0, 4.0]) * w), [2, 4, 8])
        assert_array_equal(device.all_reduce({"x": x})["x"], X.reshape(3, 2).sum(0))
        assert_array_equal(device.broadcast(x, 1) * w, 2 * X[2:4])
        got = device.send_recv(x, dest=(rank + 1) % 3, source=(rank - 1) % 3)
        assert_array_equal(got + got, 2 * X.reshape(3, 2)[rank - 1])

        def loss(w, x):
            return device.all_reduce(device.execute("leaky_relu", x * w, slope=0.5).sum()) / 3

        slope = np.where(X > 0, X, 0.5 * X).sum()
        both = paradev.value_and_grad(loss)
        for step in both, paradev.function(both), paradev.value_and_grad(paradev.function(loss)):
            value, gradient = step(w, x)
            assert_allclose([3 * value.numpy(), device.all_reduce(gradient)], [2 * slope, slope])


def a_kernel_on_one_rank_is_shown(device):
    if device.rank == 0:
        paradev.register_kernel("exp", dtypes=["float32"])(np.exp)
    shown = r"kernel exp\(x1: float32\) on CPU, priority 1\n.*rank 0: code.*\n.*ranks 1.*: missing"
    with pytest.raises(paradev.FailedPreconditionError, match=shown):
        device.check_registries()


with paradev.ParallelDevice() as device:
    an_entry_point_loads_on_all_ranks(device)
    ranks_must_agree_on_the_type(device)
    the_examples_device_does_everything(is_async=False)
    the_examples_device_does_everything(is_async=True)
    gc.collect()
    assert not sys.modules["paradev_example.paged"].memory.blocks
    a_kernel_on_one_rank_is_shown(device)

paradev.register_kernel("negative")(lambda x: x)
traces = []


def main(device):
    """Rank 0 serves in the controller's process, where it has the controller's kernels already."""
    paradev.register_kernel("square")(lambda x: x * x + 1)
    function = paradev.function(lambda x: traces.append(1) or np.square(-x))
    for _ in range(3):
        assert_array_equal(device.unpack(function(device.shard(X))), X.reshape(3, 2) ** 2 + 1)
    assert len(traces) == 1


paradev.control(main)
assert "torch" not in sys.modules
print("all held")
