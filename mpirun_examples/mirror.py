"""One computation, mirrored on every rank: paradev run -n 2 mpirun_examples/mirror.py"""

import numpy as np

import paradev

with paradev.ParallelDevice() as device:
    x = device.shard(np.arange(12.0).reshape(6, 2))  # some rows on each rank
    w = device.mirror(np.array([0.5, -1.0]))  # rank 0's value on each rank
    bias = device.pack([10.0 * rank for rank in range(device.size)])  # one value for each rank

    y = x @ w + bias  # An op acts on each component apart.

    components = device.unpack(y)
    total = device.all_reduce(y.sum())
    if device.rank == 0:
        print("components:", [component.tolist() for component in components])
        print("total:", total.item())
