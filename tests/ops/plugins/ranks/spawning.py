"""A controller that has the example package installed."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paradev

FOLDER = Path(sys.argv[1])
X = np.arange(6.0).reshape(2, 3) - 2.5


def has_op(device, name):
    return name in [op.name for op in paradev.list_ops()]


paradev.define_op("twice", inputs={"x": "T"}, outputs={"y": "T"}, types={"T": None})
paradev.register_kernel("twice")(lambda x: 2 * x)

with paradev.spawn(2, device_type="PAGED") as device:
    assert (device.device_type, device.rank_of(device.names[1])) == ("PAGED", 1)
    assert device.names[1].endswith("/device:PAGED:0")
    x = device.pack(list(X))
    assert_array_equal(device.unpack(device.execute("twice", x + x)), 4 * X)
    blocks = device.run(lambda _: len(sys.modules["paradev_example.paged"].memory.blocks))
    assert min(device.unpack(blocks)) > 0
    assert "paradev_example.paged" not in sys.modules

    traced = paradev.function(lambda x: np.floor(x) * x)
    assert_array_equal(device.unpack(traced(x)), np.floor(X) * X)
    assert_array_equal(device.unpack(np.floor(x)), np.floor(X))
    paradev.register_kernel("floor")(lambda x: np.floor(x) + 10)
    assert_array_equal(device.unpack(np.floor(x)), np.floor(X) + 10)
    assert_array_equal(device.unpack(traced(x)), (np.floor(X) + 10) * X)

    assert device.load_library("activations").ops == ("leaky_relu", "softplus")
    gradient = paradev.grad(lambda x: device.execute("leaky_relu", x, slope=0.5).sum())(x)
    assert_array_equal(device.unpack(gradient), np.where(X > 0, 1, 0.5))

    path = FOLDER / "library.py"
    source = "import os, paradev\nparadev.register_op('thrice')(lambda x: 3 * x)\n"
    pid = device.unpack(device.run(lambda _: os.getpid()))[1]
    path.write_text(f"{source}assert os.getpid() != {pid}, 'not here'")
    with pytest.raises(Exception, match="not here"):
        device.load_library(path)
    assert [has_op(None, "thrice"), *device.unpack(device.run(has_op, "thrice"))] == [False] * 3
    path.write_text(source)
    assert device.load_library(path).ops == ("thrice",)
    assert device.unpack(device.run(has_op, "thrice")) == [True, True]
    assert_array_equal(device.unpack(device.execute("thrice", x)), 3 * X)
    device.check_registries()
print("all held")
