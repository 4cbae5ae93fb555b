import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ranks.samples import LAYOUTS, NUMBERS, OTHERS, assert_same, laid_out, sample

import paradev
from paradev import InvalidArgumentError
from paradev.collectives.pairs import Pairs, Receive

pytestmark = pytest.mark.mpi


@pytest.fixture
def ring(device):
    """Each rank sends to the next, and a lone rank to itself."""
    return {"dest": (device.rank + 1) % device.size, "source": (device.rank - 1) % device.size}


def test_every_dtype_shape_and_layout_arrives(device, ring):
    for index, dtype in enumerate(NUMBERS + OTHERS):
        for shape in (), (0, 2), (3, 2):
            x = laid_out(sample(device.rank, shape, dtype), LAYOUTS[index % len(LAYOUTS)])
            found = device.send_recv(x, **ring)
            assert_same(found, sample(ring["source"], shape, dtype), str(dtype))
            assert found.flags.writeable
            assert found.flags.aligned


def test_scalars_nests_and_objects_arrive_as_they_were_sent(device, ring):
    def values(rank):
        nest = {"b": (sample(rank, 3, "i1"), None), "a": [sample(rank, 900, "f8"), {rank}]}
        return [rank, 0.5, np.float16(rank), None, f"rank {rank}", nest]

    for value, expected in zip(values(device.rank), values(ring["source"]), strict=True):
        assert_same(device.send_recv(value, **ring), expected)


def test_a_tensor_arrives_as_a_tensor(device, ring):
    found = device.send_recv(device.tensor(sample(device.rank, 4)), **ring)
    assert isinstance(found, paradev.ParallelTensor)
    assert_same(found.numpy(), sample(ring["source"], 4))


def test_a_torch_tensor_arrives_as_a_torch_tensor(device, ring, torch):
    base = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    torch.testing.assert_close(device.send_recv(base + device.rank, **ring), base + ring["source"])
    out = torch.zeros_like(base)
    assert device.send_recv(base + device.rank, out=out, **ring) is out
    torch.testing.assert_close(out, base + ring["source"])


def test_messages_of_every_size_keep_their_order_and_the_sender_does_not_wait(device, ring):
    limits = 2048, 32 << 10, 63_488, 1 << 20
    lengths = [limit + step for limit in limits for step in (-64, -48, -32, 0, 1)] + [5 << 20, 1]
    for length in lengths:
        x = sample(device.rank, length, "u1")
        device.send(x, ring["dest"])
        x[:] = 0
    device.barrier()
    for length in lengths:
        assert_same(device.recv(ring["source"]), sample(ring["source"], length, "u1"))


def test_messages_match_in_order_per_pair_and_name(device):
    ranks = range(device.size)
    for index in range(3):
        for dest in ranks:
            for name in None, "left", "":
                device.send((device.rank, dest, name, index), dest, name=name)
    for name in "", None, "left":
        for source in reversed(ranks):
            for index in range(3):
                assert device.recv(source, name=name) == (source, device.rank, name, index)


def test_devices_do_not_share_messages(device, ring):
    other = device.split(0)
    device.send("first", ring["dest"])
    other.send("second", ring["dest"])
    assert (other.recv(ring["source"]), device.recv(ring["source"])) == ("second", "first")


def test_a_null_peer_is_skipped_at_the_edge_of_a_grid(device):
    from mpi4py import MPI

    for nobody in None, MPI.PROC_NULL, np.int32(MPI.PROC_NULL):
        dest = device.rank + 1 if device.rank + 1 < device.size else nobody
        source = device.rank - 1 if device.rank else nobody
        halo = np.full(2, -1)
        assert device.send_recv(np.full(2, device.rank), dest=dest, source=source, out=halo) is halo
        assert halo.tolist() == [device.rank - 1] * 2
        assert device.recv(nobody) is None


def test_out_may_be_a_column_the_input_or_a_nest(device, ring):
    x, expected = sample(device.rank, 4), sample(ring["source"], 4)
    grid = np.zeros((4, 3), "f4")
    device.send_recv(x, out=grid[:, 1], **ring)
    assert_same(grid, np.stack([np.zeros_like(x), expected, np.zeros_like(x)], axis=1))
    out = {"none": None, "count": np.array(0), "x": x}
    assert device.send_recv({"x": x, "count": 7, "none": None}, out=out, **ring) is out
    assert_same(out, {"none": None, "count": np.array(7), "x": expected})


def test_a_wrong_out_leaves_the_message_to_be_received(device, ring):
    device.send(np.arange(3.0), ring["dest"])
    device.send("next", ring["dest"])
    for out, complaint in [
        (np.zeros(4), r"must be float64\[3\], not float64\[4\]"),
        (np.zeros(3, "f4"), r"not float32\[3\]"),
        (laid_out(np.zeros(3), "read-only"), "read-only"),
        ({"x": np.zeros(3)}, "same keys"),
        (device.tensor(np.zeros(3)), "writable array"),
    ]:
        with pytest.raises(InvalidArgumentError, match=complaint):
            device.recv(ring["source"], out=out)
    assert_same(device.recv(ring["source"]), np.arange(3.0))
    with pytest.raises(InvalidArgumentError, match="of type str"):
        device.recv(ring["source"], out=np.zeros(3))
    assert device.recv(ring["source"]) == "next"


def test_a_send_that_fails_also_fails_its_receive(device, ring):
    with pytest.raises(InvalidArgumentError, match="cannot be pickled"):
        device.send(threading.Lock(), ring["dest"])
    device.send("next", ring["dest"])
    with pytest.raises(InvalidArgumentError, match="its send failed") as caught:
        device.recv(ring["source"])
    assert caught.value.ranks == (ring["source"],)
    assert device.recv(ring["source"]) == "next"


def test_bad_peers_and_names_are_refused(device):
    for peer in device.size, -7, 0.0, True, "0":
        with pytest.raises(InvalidArgumentError, match="dest must be a rank"):
            device.send(1, peer)
        with pytest.raises(InvalidArgumentError, match="source must be a rank"):
            device.recv(peer)
    with pytest.raises(InvalidArgumentError, match="name must be a string"):
        device.send(1, 0, name=5)
    assert device.all_reduce(1) == device.size


def test_any_source_gives_each_senders_messages_in_order(device):
    for index in range(3):
        device.send(sample(device.rank + index, 5), 0, name="work")
        device.send("other", 0)
    if device.rank == 0:
        counts = [0] * device.size
        for _ in range(3 * device.size):
            source, value = device.recv_any(name="work")
            assert_same(value, sample(source + counts[source], 5))
            counts[source] += 1
        others = sorted(device.recv_any() for _ in range(3 * device.size))
        assert others == [(rank, "other") for rank in range(device.size) for _ in range(3)]
        assert counts == [3] * device.size


def test_any_source_gives_the_rank_in_a_part(device):
    part = device.split(0, key=-device.rank)
    for _ in range(3):
        part.send(device.rank, (part.rank + 1) % part.size)
        assert part.recv_any() == ((part.rank - 1) % part.size, (device.rank + 1) % device.size)


def test_any_source_has_a_deadline(device):
    if device.rank == 0:
        with pytest.raises(paradev.DeadlineExceededError, match='recv_any "none" waited'):
            device.recv_any(name="none", timeout=0.05)
    else:
        with pytest.raises(paradev.DeadlineExceededError, match="recv_any"):
            device.recv(0)
    device.reset_collectives()


def test_a_burst_longer_than_any_ring_keeps_its_order(device, ring):
    for index in range(3000):
        device.send(index, ring["dest"], name=f"é{index % 3}")
    device.barrier()
    for first in 2, 0, 1:
        found = [device.recv(ring["source"], name=f"é{first}") for _ in range(1000)]
        assert found == list(range(first, 3000, 3))


@pytest.mark.parametrize("length", [3, 5000, 300_000])
def test_out_may_be_the_array_that_is_sent(device, ring, length):
    arrays = [sample(rank, length) for rank in range(device.size)]
    x = arrays[device.rank].copy()
    for turn in range(1, 80):  # enough for each way of copying to be tried
        assert device.send_recv(x, out=x, **ring) is x
        assert np.array_equal(x, arrays[(device.rank - turn) % device.size])


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_arrives_as_it_was_sent(device, seed):
    """Every rank follows one plan, in which a message is received some time after it is sent."""
    rng, waiting = np.random.default_rng(seed), []

    def value_of(index, length):
        array = np.arange(index, index + length, dtype=("u1", "f4", "i8")[index % 3])
        return (array, array[::2], {"x": array}, array.tobytes())[index % 7 % 4]

    def receive(source, dest, name, index, length):
        if dest == device.rank:
            expected = value_of(index, length)
            out = np.zeros_like(expected) if index % 2 and type(expected) is np.ndarray else None
            assert_same(device.recv(source, name=name, out=out), expected)

    for index in range(250):
        source, dest = map(int, rng.integers(device.size, size=2))
        name, length = (None, "a", "b" * 900)[rng.integers(3)], int(2 ** rng.uniform(0, 18)) - 1
        if source == device.rank:
            device.send(value_of(index, length), dest, name=name)
        waiting.append((source, dest, name, index, length))
        while waiting and (index == 249 or rng.random() < 0.5):
            key = waiting[rng.integers(len(waiting))][:3]
            first = next(message for message in waiting if message[:3] == key)
            waiting.remove(first)
            receive(*first)


def test_threads_that_share_a_pair_of_ranks_get_their_own_messages(device, ring):
    def swap(name):
        for index in range(60):
            length = 7 ** (index % 8)
            out = np.empty(length, "f4")
            device.send_recv(np.full(length, index + ord(name), "f4"), out=out, name=name, **ring)
            assert (out == index + ord(name)).all()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(swap, "abc"))


def test_express_messages_pass_no_python(device, ring, monkeypatch):
    values = [sample(0, 3), sample(0, (40, 2))[:, 0], 7, {"a": "b"}, np.float32(2)]
    device.send_recv(None, **ring)
    monkeypatch.setattr(Pairs, "_send", None)
    monkeypatch.setattr(Receive, "run", None)
    with device._group.hub.lock:  # While the progress thread holds it, a call goes to Python.
        for value in values:
            device.send(value, ring["dest"])
    device.barrier()
    with device._group.hub.lock:
        for value in values:
            assert_same(device.recv(ring["source"]), value)
    device.barrier()


def test_not_implemented_is_a_value_like_any_other(device, ring):
    for value in NotImplemented, NotImplemented, 7:
        assert device.send_recv(value, **ring) is value
        assert device.send_recv(value, **ring, wait=False).join() is value
        assert device.broadcast(None if device.rank else value) is value
        assert device.broadcast(None if device.rank else value, wait=False).join() is value
