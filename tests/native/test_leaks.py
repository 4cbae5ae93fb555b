import json

import pytest
from jobs import run_script

pytestmark = [pytest.mark.job, pytest.mark.slow, pytest.mark.usefixtures("unmeasured")]

SOURCE = """
    import contextlib, gc, json, sys, threading
    import numpy as np, psutil
    import paradev

    transport, data = sys.argv[1], np.ones(100_000, np.float32)
    random = np.random.default_rng(0)

    def calls(device, count):
        other = 1 - device.rank
        for length in random.integers(1, len(data), count):
            x = data[:length].copy()  # New, so that a reference kept to it shows.
            device.all_reduce(x)
            device.all_reduce({"a": x, "b": x[:9]}, out={"a": x.copy(), "b": x[:9].copy()})
            device.all_reduce((x[0], device.rank), max), device.scan(x, np.add, exclusive=True)
            device.all_reduce([x[::2], 1], "any"), device.all_reduce(x[::2], "max", in_place=True)
            device.all_gather(x[::2], parts=True, out=[x[::2], x.copy()[::2]])
            device.reduce_scatter({"a": x[::2]})
            device.all_to_all(device.all_gather(device.broadcast(x)))
            device.send_recv(x, dest=other, source=other, name=f"length {length}")
            device.send_recv(x[::2], dest=other, source=other, out=x[::2])
            device.send([str(length), range(length)], other)
            device.recv_any()
            with contextlib.suppress(paradev.InvalidArgumentError):
                device.all_reduce({"a": x[device.rank :]})

    def devices(count):
        for _ in range(count):
            with paradev.ParallelDevice(transport=transport) as device:
                device.split(0).all_reduce(data)
                device.start_execute("all_reduce", data).join()

    def usage():
        gc.collect()
        sys._clear_type_cache()  # It keeps the names of attributes that were looked up.
        process = psutil.Process()
        return {
            "resident": process.memory_info().rss,
            "mappings": len(process.memory_maps(grouped=False)),
            "descriptors": process.num_fds(),
            "threads": threading.active_count(),
            "blocks": sys.getallocatedblocks(),
        }

    with paradev.ParallelDevice(transport=transport) as device:
        calls(device, 30), devices(5), usage()
        before = usage()
        calls(device, 200), devices(50)
        print(json.dumps({key: value - before[key] for key, value in usage().items()}))
"""

# Below what one array kept per round (40 MB), or one thing per device or round, would add.
ALLOWED_GROWTH = {
    "resident": 16 << 20,
    "mappings": 20,
    "descriptors": 0,
    "threads": 1,
    "blocks": 45,
}


# pytest-mpi would skip a test whose id is "mpi".
@pytest.mark.parametrize("transport", ["auto", "mpi"], ids="over {}".format)
def test_calls_and_devices_leave_nothing_behind(tmp_path, transport):
    result = run_script(tmp_path, SOURCE, 2, args=[transport], timeout=120)
    assert result.code == 0, result
    for rank in range(2):
        growth = json.loads(result.lines(rank)[0])
        assert all(growth[key] <= limit for key, limit in ALLOWED_GROWTH.items()), growth
