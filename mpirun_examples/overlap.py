"""Two devices at work at once: paradev run -n 2 mpirun_examples/overlap.py

Each device has a thread of its own for started ops, so one computes while the other communicates.
"""

import numpy as np

import paradev

with paradev.ParallelDevice() as compute, paradev.ParallelDevice() as network:
    rng = np.random.default_rng(0)
    rows = compute.shard(rng.normal(size=(600, 400)))
    weights = compute.mirror(rng.normal(size=(400, 400)))
    gradients = network.tensor(np.arange(1e6) * (network.rank + 1))

    product = compute.start_execute("matmul", rows, weights)
    mean = network.start_execute("all_reduce", gradients, op="mean")

    # Join in any order. A failure on one device would leave the other alone.
    gradients = mean.join(timeout=30)
    squares = compute.all_reduce(np.square(product.join(timeout=30)).sum())
    if compute.rank == 0:
        print("norm of the product:", np.sqrt(squares).item())
        print("last mean gradient:", gradients[-1].item())
