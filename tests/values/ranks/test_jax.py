"""JAX's arrays and trees in collectives and sums, on every rank."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from values.records import Pair
from values.trees import Scaled, assert_same, training

import paradev
from paradev import InvalidArgumentError

pytestmark = pytest.mark.mpi


def array(values, dtype):
    with jax.enable_x64(np.dtype(dtype).itemsize == 8):
        return jax.device_put(np.asarray(values).astype(dtype))


@pytest.mark.parametrize(
    "dtype", ["f4", "f8", "c8", "u4", jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4]
)
def test_every_collective_gives_the_dtype_back(device, dtype):
    rank, size = device.rank, device.size
    rows = np.arange(size * size).reshape(size, size) % 2 + np.eye(size)
    own = array(rows[rank], dtype)
    right, left = (rank + 1) % size, (rank - 1) % size
    for found, expected in [
        (device.all_reduce(own), rows.sum(0)),
        (device.scan(own), rows[: rank + 1].sum(0)),
        (device.reduce_scatter(own), rows.sum(0)[rank : rank + 1]),
        (device.all_gather(own)[0], rows[0]),
        (device.all_gather(own, parts=True)[-1], rows[-1]),
        (device.broadcast(own if rank == 0 else None), rows[0]),
        (device.all_to_all(own), rows[:, rank]),
        (device.send_recv(own, dest=right, source=left), rows[left]),
    ]:
        assert_same(found, array(expected, dtype))


def test_gathers_list_them_by_rank_and_a_broadcast_ignores_the_others(device):
    everyones = [array(np.ones((1, rank + 1)), "f4") for rank in range(device.size)]
    own = everyones[device.rank]
    assert_same(device.all_gather(own), everyones)
    assert_same(device.all_gather({"x": own}, wait=False).join(), {"x": everyones})
    assert_same(device.gather(own), None if device.rank else everyones)
    assert_same(device.broadcast({"x": own}), {"x": everyones[0]})
    with pytest.raises(InvalidArgumentError, match=r"(?s)ArrayImpl.*float32"):
        device.all_gather(np.ones((1, 1), "f4") if device.rank else own)


def test_weak_types_stay_weak_and_new_dtypes_are_as_wide_as_jaxs(device):
    rank, size = device.rank, device.size
    assert_same(device.all_reduce(jnp.asarray(rank + 0.5), "max"), jnp.asarray(size - 0.5))
    assert_same(device.broadcast(jnp.asarray(rank + 2)), jnp.asarray(2))
    assert_same(device.all_reduce(jnp.int32(rank), "mean"), jnp.float32((size - 1) / 2))
    assert_same(device.all_reduce(jnp.bool(rank > 0)), jnp.int32(size - 1))
    assert_same(device.all_reduce(jnp.int32(rank), jnp.maximum), jnp.int32(size - 1))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_are_moved_and_never_added(device, impl):
    keys = jax.random.split(jax.random.key(5, impl=impl), device.size)
    own = keys[device.rank]
    assert_same(device.all_gather(own), list(keys))
    assert_same(device.broadcast(own), keys[0])
    assert_same(device.scatter(keys if device.rank == 0 else None), own[None])
    assert_same(device.all_reduce(Pair(1, keys)).right, keys)
    with pytest.raises(InvalidArgumentError, match="static field"):
        device.all_reduce(Pair(1, own))
    with pytest.raises(InvalidArgumentError, match=r"cannot reduce .*PRNG key"):
        device.all_reduce(own)


def total_of(numbers):
    return jax.tree.map(lambda *leaves: sum(leaves), *map(training, numbers))


def test_trees_are_reduced_by_their_own_leaves(device):
    assert_same(device.all_reduce(training(device.rank)), total_of(range(device.size)))
    assert_same(device.all_gather(training(device.rank)), list(map(training, range(device.size))))
    with pytest.raises(InvalidArgumentError, match=r"(?s)static data of the value\n.* 0 .* 1 "):
        device.all_reduce(Scaled(jnp.ones(1), device.rank))


@pytest.mark.parametrize("count", [1, 5])
def test_a_sum_of_shards_gives_the_tree(device, count):
    for step in device.steps(paradev.State({}), 1):
        with step:
            found = step.sum(training, range(1, count + 1))
    assert_same(found, total_of(range(1, count + 1)))


def test_what_cannot_work_says_why(device):
    from jax.experimental.sparse import BCOO

    gone = jnp.ones(2) + 1
    gone.delete()
    for call, message in [
        (lambda: device.all_reduce(jnp.ones(2), in_place=True), "JAX array is immutable"),
        (lambda: jax.jit(device.all_reduce)(jnp.ones(2)), "outside jax.jit"),
        (lambda: device.all_reduce(gone), "deleted"),
        (paradev.function(lambda: device.all_gather(jnp.ones(2))), "a graph holds only tensors"),
        (lambda: device.all_reduce(BCOO((np.ones(1), np.ones((1, 1), "i4")), shape=(2,))), "BCOO"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            call()
    out = np.zeros(2, "f4")
    assert device.broadcast(jnp.asarray([1.0, device.rank]), out=out).tolist() == [1, 0]
