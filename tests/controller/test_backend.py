"""The one device class, where a controller's backend makes it differ from a rank's."""

import numpy as np
import pytest

import paradev
from paradev import FailedPreconditionError, InvalidArgumentError

pytestmark = pytest.mark.job

NEEDING_A_RANK = {
    "rank": lambda device: device.rank,
    "member": lambda device: device.member,
    "name": lambda device: device.name,
    "agree": lambda device: device.agree(True),
    "lockstep": lambda device: device.lockstep([1]),
    "steps": lambda device: device.steps(paradev.State({"x": 0}), 1),
}


@pytest.mark.parametrize("name", NEEDING_A_RANK)
def test_what_needs_a_rank_is_refused_at_the_call(device, name):
    with pytest.raises(FailedPreconditionError, match=f"no rank, so its device has no {name}\\."):
        NEEDING_A_RANK[name](device)


def test_parts_are_devices_that_close_with_their_parent(device):
    parts = device.split([1, None, 1], [1, 0, 0])
    assert list(parts) == [1]
    assert type(parts[1]) is type(device) is paradev.ParallelDevice
    assert parts[1].names == [device.names[2], device.names[0]]
    assert device.split(None) is None
    assert [part.size for part in (device.job("worker"), *device.job().values())] == [3, 3]
    assert repr(parts[1]) == "<ParallelDevice: controller of 2 ranks>"
    device.close()
    assert repr(parts[1]) == "<ParallelDevice: controller of 2 ranks, closed>"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, x: d.all_reduce(np.ones(2)), "take tensors, not plain values"),
        (lambda d, x: d.all_gather(np.ones(2)), "take tensors, not plain values"),
        (lambda d, x: d.scan(x, out=np.ones(2)), "takes no out= but a list of 3"),
        (lambda d, x: d.all_reduce(x, "bitwise_or"), "takes integers and booleans"),
        (lambda d, x: d.all_reduce(x, sum), 'Pass op="sum"'),
        (lambda d, x: d.all_reduce(1, max), "take tensors, not plain values"),
        (lambda d, x: d.send(x, [1, 2, 3]), "dest must be a rank from 0 to 2"),
        (lambda d, x: d.recv([1, 2, 0], out=[None] * 3), "an array for each rank that has a"),
        (lambda d, x: d.recv([1, 2, 0], out=[x] * 3), "must be a writable array"),
        (lambda d, x: d.split([0, 1]), "a list of 3, one per rank"),
        (lambda d, x: d.split(0, None), "must be integers"),
        (lambda d, x: d.send(x, 1), "a rank or None for each of the 3 ranks"),
        (lambda d, x: d.recv([1, 2, 0], out=np.ones(2)), "takes no out="),
        (lambda d, x: d.scatter([x, x], parts=True), "a list of 3 items"),
        (lambda d, x: d.scatter([x, x, (x,)], parts=True), "the same nesting"),
        (lambda d, x: d.all_to_all([x, x, x > 0], parts=True), "the same dtypes"),
        (lambda d, x: d.abort_collectives(paradev.Code.OK, ""), "other than OK"),
        (lambda d, x: d.reset_collectives(timeout=-1), "above 0"),
        (lambda d, x: d.executor_scope("mine").__enter__(), "expected a paradev.Executor"),
    ],
)
def test_a_bad_argument_is_refused_and_leaves_the_device_usable(device, call, message):
    x = device.mirror(np.ones(2))
    with pytest.raises(InvalidArgumentError, match=message):
        call(device, x)
    assert device.all_reduce(x).tolist() == [3, 3]


def test_pair_calls_pass_on_their_name_and_deadline(device):
    x, right, left = device.pack([0, 1, 2]), [1, 2, 0], [2, 0, 1]
    device.send(x, right, name="first")
    device.send(10 * x, right, name="second")
    assert device.unpack(device.recv(left, name="second")) == [20, 0, 10]
    assert device.unpack(device.recv(left, name="first")) == [2, 0, 1]
    with pytest.raises(paradev.DeadlineExceededError):
        device.recv([1, None, None], name="third", timeout=0.05)
