"""Sub-devices and the user's own communicators, and how far a failure on one reaches."""

import numpy as np
import pytest

import paradev
from paradev import Code

pytestmark = pytest.mark.mpi


@pytest.fixture
def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def test_parts_are_ordered_by_key_and_keep_their_members(device):
    half = device.split(device.rank % 2, key=-device.rank)
    members = list(range(device.rank % 2, device.size, 2))[::-1]
    assert (half.rank, half.size) == (members.index(device.rank), len(members))
    assert half.all_gather(half.member).tolist() == members


def test_overlapping_parts_work_side_by_side(device):
    if device.size < 3:
        pytest.skip("needs three ranks")
    parts = {size: device.split(0 if device.rank < size else None) for size in (2, 3)}
    assert [part is None for part in parts.values()] == [device.rank >= 2, device.rank >= 3]
    x = np.arange(3.0)
    pending = {
        size: part.start_execute("all_reduce", x * device.rank)
        for size, part in list(parts.items())[:: -1 if device.rank else 1]
        if part
    }
    for size, op in pending.items():
        assert np.array_equal(op.join().numpy(), x * sum(range(size)))


def test_an_abort_stays_on_its_own_device(device):
    half = device.split(device.rank % 2)
    if device.rank == 0:
        half.abort_collectives(Code.DATA_LOSS, "even ranks only")
    if device.rank % 2:
        half.barrier()
    else:
        with pytest.raises(paradev.DataLossError, match="even ranks only"):
            half.barrier()
    assert device.all_reduce(device.rank) == sum(range(device.size))


def test_culprits_are_ranks_of_the_device_that_raises(device):
    backwards = device.split(0, key=-device.rank)
    if device.rank == 0:
        backwards.abort_collectives(Code.INTERNAL, "stop")
    with pytest.raises(paradev.InternalError) as caught:
        backwards.barrier()
    assert caught.value.ranks == (device.size - 1,)


def test_a_bad_color_on_one_rank_is_raised_on_all(device):
    with pytest.raises(paradev.InvalidArgumentError, match="color") as caught:
        device.split("red" if device.rank == 0 else 0)
    assert caught.value.ranks == (0,)
    assert device.split(0).all_reduce(1) == device.size


def test_closing_a_device_closes_its_parts(device):
    parts = [device.split(0) for _ in range(3)]
    device.close()
    for part in parts:
        with pytest.raises(paradev.FailedPreconditionError, match="closed"):
            part.barrier()


def test_a_device_keeps_the_order_of_its_communicator_and_outlives_it(world, transport):
    for _ in range(3):  # MPI gives a freed communicator's handle to the next.
        comm = world.Split(0, key=-world.rank)
        with paradev.ParallelDevice(comm, transport=transport, timeout=60) as device:
            assert comm.allgather(device.rank) == list(range(world.size))
            comm.Free()
            assert device.all_gather(world.rank).tolist() == list(range(world.size))[::-1]


def test_the_users_messages_are_left_alone(device, world):
    from mpi4py import MPI

    inbox = np.zeros(1)
    request = world.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
    device.all_reduce(np.ones(100_000))
    assert not request.Test()
    device.barrier()
    world.Send(np.full(1, 5.0), (world.rank + 1) % world.size)
    request.Wait()
    assert inbox[0] == 5
