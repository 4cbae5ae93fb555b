"""One rank frees all the others from a collective, and then all carry on.

paradev run -n 3 mpirun_examples/abort_and_reset.py
"""

import numpy as np

import paradev


def read_shard(device, batch):
    is_damaged = batch == 1 and device.rank == device.size - 1
    return np.arange(3.0) * (np.nan if is_damaged else batch + device.rank)


with paradev.ParallelDevice() as device:
    total = np.zeros(3)
    for batch in range(3):
        shard = read_shard(device, batch)
        if np.isnan(shard).any():
            device.abort_collectives(paradev.Code.DATA_LOSS, f"batch {batch} is damaged")
        try:
            total += device.all_reduce(shard)
        except paradev.DataLossError as error:  # on every rank, even those already waiting
            print(f"skipped: {error.message} on rank {error.ranks[0]}")
            device.reset_collectives()
    print("total:", total.tolist())
