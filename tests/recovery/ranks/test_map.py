"""`device.map` without losses. Those are in ../test_map_losses.py and in the simulation."""

import contextlib
import ctypes
import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from ranks.samples import hosts

import paradev
from paradev import Code

pytestmark = pytest.mark.mpi


@pytest.fixture
def folder(device, tmp_path):
    """One that all ranks share, in which items wait for each other."""
    return Path(device.broadcast(str(tmp_path)))


def await_files(folder, count):
    give_up = time.monotonic() + 50
    while len(os.listdir(folder)) < count:
        assert time.monotonic() < give_up, "the other ranks did not run the other items"
        time.sleep(0.002)


@pytest.mark.parametrize("count", [0, 1, 2, 9, 700])
def test_each_of_rank_0s_items_runs_once_and_all_get_the_results_in_order(device, count):
    ran = []

    def function(item):
        ran.append(item)
        time.sleep(random.Random(item).choice([0] * 30 + [0.003]))
        return item * item, str(item)

    items = (n for n in range(count)) if device.rank == 0 else [None, ["ignored"]][device.rank % 2]
    assert device.map(function, items) == [(n * n, str(n)) for n in range(count)]
    assert sorted(device.all_gather(np.array(ran, int))) == list(range(count))


def test_items_and_results_are_private_copies_of_any_kind_and_size(device):
    rng = np.random.default_rng(0)
    items = [rng.random(n) for n in (0, 3, 5000, 400_000)] + [rng.random((9, 9))[::2, ::3]]
    before, scratch = [item.copy() for item in items], np.empty(1)

    def function(x):
        x *= 2
        scratch[0] = x.size
        return {"x": x, "size": scratch, "bytes": x.tobytes(), "none": None}

    for item, old, result in zip(items, before, device.map(function, items), strict=True):
        np.testing.assert_array_equal(item, old)
        np.testing.assert_array_equal(result["x"], 2 * old)
        assert result["x"].flags.writeable
        assert (result["size"], result["bytes"]) == (old.size, (2 * old).tobytes())
    (tensor,) = device.map(lambda n: device.tensor(np.arange(n)) + 1, [3])
    assert tensor.numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize("is_async", [False, True])
def test_ops_in_the_function_stay_on_their_rank(transport, is_async):
    def function(item):
        with contextlib.suppress(paradev.InvalidArgumentError):
            device.tensor([1, 2]) + device.tensor([1, 2, 3])
            device.sync()
        return (device.tensor(item) * 2).item()

    with paradev.ParallelDevice(transport=transport, timeout=60, is_async=is_async) as device:
        total = device.all_reduce(device.tensor(1))
        assert device.map(function, range(5)) == [0, 2, 4, 6, 8]
        assert device.all_reduce(total).item() == device.size**2


def test_every_rank_takes_an_item(device, folder):
    def function(item):
        (folder / str(item)).touch()
        await_files(folder, device.size)
        return device.rank

    assert sorted(device.map(function, range(device.size))) == list(range(device.size))


@pytest.mark.parametrize("slow_rank", [0, -1])
def test_no_item_waits_behind_a_long_one(device, folder, slow_rank):
    """The long item comes after short ones, when its rank may have been dealt several."""
    ran = []

    def function(item):
        (folder / str(item)).touch()
        ran.append(item)
        if device.size > 1 and device.rank == slow_rank % device.size and len(ran) == 8:
            await_files(folder, 200)
        time.sleep(0.0005)
        return item

    assert device.map(function, range(200)) == list(range(200))


def test_within_a_host_the_others_go_on_while_rank_0_holds_the_gil(device, folder, transport):
    if transport == "mpi" or len(set(hosts())) > 1 or device.size == 1:
        pytest.skip("only ranks that share memory need nothing of rank 0")
    command = f'until [ "$(ls {folder} | wc -l)" -ge 30 ]; do sleep 0.01; done'

    def function(item):
        if device.rank != 0:
            await_files(folder, 1)
        (folder / str(item)).touch()
        return ctypes.PyDLL(None).system(command.encode()) if device.rank == 0 else 0

    assert device.map(function, range(30)) == [0] * 30


class StubbornError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_an_exception_is_raised_everywhere_and_ends_the_map(device):
    ran = []

    def function(item):
        ran.append(item)
        time.sleep(0.01 * (item > 3))
        return 1 / (item - 3)

    with pytest.raises(ZeroDivisionError, match=r"while running item 2 \(3\)") as caught:
        device.map(function, range(1, 3001))
    frames = [entry.name for entry in caught.traceback]
    assert "function" in frames or "in function" in caught.value.__notes__[-1]
    assert device.all_reduce(len(ran)) < 3000
    assert device.map(abs, [-1, 2]) == [1, 2]


def test_an_exception_keeps_its_type_unless_pickle_cannot_carry_its_parts(device):
    def stubborn(item):
        raise StubbornError("this", item)

    def locked(item):
        raise KeyError(item, threading.Lock())

    with pytest.raises(StubbornError, match=r"(?s)^this and that.*item 0"):
        device.map(stubborn, ["that"])
    with pytest.raises((KeyError, paradev.UnknownError), match=r"(?s)some key.*item 0"):
        device.map(locked, ["some key"])
    device.barrier()


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


def broken_generator():
    yield 1
    raise OSError("bad disk")


@pytest.mark.parametrize(
    ("function", "items", "kind", "text"),
    [
        (str, lambda: [1, threading.Lock()], paradev.InvalidArgumentError, "pickled.*item 1"),
        (lambda _: threading.Lock(), lambda: "a", paradev.InvalidArgumentError, "result of item 0"),
        (str, lambda: [1, Unreadable()], ValueError, "reading item 1"),
        (lambda _: Unreadable(), lambda: "a", ValueError, "reading the result of item 0"),
        (str, broken_generator, OSError, "bad disk.*item 1"),
        (str, lambda: None, TypeError, "not iterable"),
        (None, list, paradev.InvalidArgumentError, "takes a function"),
    ],
)
def test_bad_input_raises_everywhere_and_spoils_nothing(device, function, items, kind, text):
    with pytest.raises(kind, match=f"(?s){text}"):
        device.map(function, items())
    assert device.all_reduce(1) == device.size


def test_ranks_must_agree_on_the_call(device):
    with pytest.raises(paradev.InvalidArgumentError, match="retries must be"):
        device.map(str, [1], retries=-1 if device.rank == 0 else 2)
    if device.size > 1:
        with pytest.raises(paradev.InvalidArgumentError, match="disagree on the retries"):
            device.map(str, [1], retries=device.rank)
        with pytest.raises(paradev.InvalidArgumentError, match="disagree on the collective"):
            device.barrier() if device.rank else device.map(str, [1])
    assert device.map(str, [1]) == ["1"]


@pytest.mark.parametrize(
    "call",
    [
        lambda device: device.barrier(),
        lambda device: device.all_reduce(np.ones(3)),
        lambda device: device.all_reduce(device.tensor(1)),
        lambda device: device.map(str, [1]),
        lambda device: device.agree(True),
        lambda device: device.shrink(),
        lambda device: device.reset_collectives(),
        lambda device: list(device.steps(paradev.State({}), 1)),
    ],
)
def test_a_collective_in_the_function_is_refused(device, call):
    with pytest.raises(paradev.FailedPreconditionError, match="map cannot make collectives"):
        device.map(lambda item: call(device), [1])
    assert device.all_reduce(1) == device.size


def test_parts_map_on_their_own_and_bar_their_relatives(device):
    color = device.rank % 2
    part = device.split(color)
    assert part.map(lambda n: n + 1, range(color, 9)) == list(range(color + 1, 10))
    if device.size > 1:
        with pytest.raises(paradev.FailedPreconditionError, match="map cannot make collectives"):
            part.map(lambda item: device.barrier(), [1])
    assert device.all_reduce(1) == device.size


def test_the_users_messages_are_left_alone(device):
    right, left = (device.rank + 1) % device.size, (device.rank - 1) % device.size
    device.send(device.rank, right)
    assert device.map(str, range(20)) == list(map(str, range(20)))
    with pytest.raises(ValueError, match="item 0"):
        device.map(int, ["x"])
    assert device.recv(left) == left
    assert device.cache_stats().pending_exchanges == 0


def test_an_abort_ends_it_and_lasts_until_the_reset(device):
    def function(item):
        if item == 5:
            device.abort_collectives(Code.ABORTED, "enough")
        time.sleep(0.01 * (item > 5))

    for _ in range(2):
        with pytest.raises(paradev.AbortedError, match="enough"):
            device.map(function, range(30_000))
    device.reset_collectives()
    assert device.map(str, [1]) == ["1"]


def test_ctrl_c_on_one_rank_frees_the_others(device):
    def function(item):
        if item == 5:
            raise KeyboardInterrupt
        time.sleep(0.01 * (item > 5))

    with pytest.raises((KeyboardInterrupt, paradev.CancelledError)) as caught:
        device.map(function, range(30_000))
    assert device.all_reduce(int(caught.type is KeyboardInterrupt)) == 1


def test_it_works_in_a_step_and_leaves_no_descriptor_open(device):
    state = paradev.State({"total": 0})
    for step in device.steps(state, 2):
        with step:
            state.total += sum(device.map(abs, range(-4, step.number)))
    assert state.total == 20
    links = [path.resolve().name for path in Path("/proc/self/fd").iterdir()]
    assert not [link for link in links if "paradev-map" in link]
