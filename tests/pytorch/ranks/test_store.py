"""The default store of the torch.distributed backend."""

import pickle
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist

import paradev

pytestmark = pytest.mark.mpi


@pytest.fixture(params=["default", "a group's"])
def store(request, rank):
    """A group's is a `PrefixStore`, whose calls reach ours through C++."""
    return (dist.group.WORLD if request.param == "default" else dist.new_group()).get_group_store()


def test_ranks_share_it(rank, store):
    size = dist.get_world_size()
    keys = [f"key {other}" for other in range(size)]
    assert not store.check([keys[rank]])
    store.set(keys[rank], f"value {rank}")
    store.append("letters", "abcdefgh"[rank])
    assert store.multi_get(keys) == [f"value {other}".encode() for other in range(size)]
    tickets = [store.add("count", 2) for _ in range(3)]
    winner = store.compare_set("winner", "", str(rank))
    store.barrier("met", size)
    assert sorted(store.get("letters")) == list(b"abcdefgh"[:size])
    everyones = dist.group.WORLD.device.all_gather((tickets, winner), parts=True)
    assert sorted(n for theirs, _ in everyones for n in theirs) == list(range(2, 6 * size + 1, 2))
    assert {theirs for _, theirs in everyones} == {store.get("winner")}
    assert (store.delete_key(keys[rank]), store.delete_key(keys[rank])) == (True, False)
    assert store.num_keys() >= 3
    with pytest.raises(ValueError, match="stoll"):
        store.add("letters", 1)


def test_a_wait_ends_at_its_deadline_and_spoils_nothing(rank, store):
    with pytest.raises(dist.DistStoreError, match=r"wait.*absent.* waited 0.01 s") as caught:
        store.wait(["absent"], timedelta(milliseconds=10))
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), paradev.DeadlineExceededError)
    store.set_timeout(timedelta(milliseconds=10))
    with pytest.raises(paradev.DeadlineExceededError, match=r"get.*absent"):
        store.get("absent")
    dist.barrier()


def test_queues_threads_and_an_abort(rank):
    store, size = dist.distributed_c10d._get_default_store(), dist.get_world_size()
    pusher = threading.Thread(target=store.queue_push, args=[f"to {(rank + 1) % size}", str(rank)])
    pusher.start()
    assert int(store.queue_pop(f"to {rank}")) == (rank - 1) % size
    pusher.join()
    with pytest.raises(dist.QueueEmptyError):
        store.queue_pop(f"to {rank}", block=False)
    store.barrier("popped", size)
    store.set(f"ready {rank}", "")
    if rank == 1:
        store.wait([f"ready {other}" for other in range(size)])
        dist.group.WORLD.abort()
    else:
        with pytest.raises(paradev.AbortedError):
            store.get("absent")
    store.barrier("the store still serves", size)


def test_it_outlives_its_group_and_the_next_world_has_a_new_one(rank):
    old = dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    if rank == 0:
        old.set("late", "yes")
    assert old.get("late") == b"yes"
    dist.init_process_group("CPU:paradev")
    assert dist.get_backend() == "paradev"
    assert not dist.distributed_c10d._get_default_store().check(["late"])
