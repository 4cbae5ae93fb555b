"""The torch.distributed backend."""

import copy
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import paradev

pytestmark = pytest.mark.mpi


def value(rank, length=6):
    return torch.arange(1.0, length + 1) % 11 * (rank + 1)


def values(length=6):
    return [value(rank, length) for rank in range(dist.get_world_size())]


def test_reductions(rank):
    stacked, op = torch.stack(values()), dist.ReduceOp
    for kind, expected in [
        (op.SUM, stacked.sum(0)),
        (op.AVG, stacked.mean(0)),
        (op.PRODUCT, stacked.prod(0)),
        (op.MIN, stacked.amin(0)),
        (op.MAX, stacked.amax(0)),
    ]:
        x, y, own = value(rank), value(rank), torch.empty(6 // len(stacked))
        dist.reduce_scatter_single(own, x, kind)
        assert_close(own, expected.chunk(len(stacked))[rank])
        dist.reduce_scatter(own.zero_(), list(x.chunk(len(stacked))), kind)
        assert_close(own, expected.chunk(len(stacked))[rank])
        dist.all_reduce(x, kind)
        dist.reduce(y, 1, kind)
        assert_close((x, y), (expected, expected if rank == 1 else value(rank)))
    bits, flag = torch.tensor(1 << rank), torch.tensor([rank == 1, False])
    dist.all_reduce(bits, op.BOR)
    dist.all_reduce(flag)
    assert (bits.item(), flag.tolist()) == (2 ** len(stacked) - 1, [True, False])


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.view(2, -1).T])
def test_a_large_reduction_in_the_background(rank, view):
    x = view(value(rank, 1_200_002))
    work = dist.all_reduce(x, async_op=True)
    doubled = work.get_future().then(lambda done: done.value()[0] * 2)
    work.wait()
    total = view(sum(values(1_200_002)))
    assert_close((x, doubled.wait()), (total, 2 * total))


def test_a_callback_may_reduce_whether_or_not_its_future_was_done(rank):
    def reduce_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    work = dist.all_reduce(value(rank), async_op=True)
    if rank == 1:
        work.wait()
    total = work.get_future().then(reduce_again).wait()
    assert_close(total, sum(values()) * dist.get_world_size())


def test_a_scalar_is_broadcast_into_one_element(rank):
    x = torch.zeros(1) if rank else torch.tensor(3.0)
    dist.broadcast(x, 0)
    assert x.item() == 3


def test_moves(rank):
    size = dist.get_world_size()
    x, parts, joined = value(rank), [torch.empty(6) for _ in range(size)], torch.empty(size, 6)
    dist.all_gather(parts, x)
    dist.all_gather_single(joined, x)
    assert_close((parts, joined), (values(), torch.stack(values())))
    parts = [torch.empty(6) for _ in range(size)] if rank == 1 else None
    dist.gather(x, parts, 1)
    dist.scatter(x, parts and parts[::-1], 1)
    assert_close(x, values()[-1 - rank])
    dist.broadcast(x, 0)
    assert_close(x, values()[-1])
    dist.all_to_all_single(x, value(rank))
    assert_close(x, torch.cat([theirs.chunk(size)[rank] for theirs in values()]))
    uneven, rows = torch.empty(size * (rank + 1)), list(range(1, size + 1))
    dist.all_to_all_single(uneven, value(rank, sum(rows)), [rank + 1] * size, rows)
    assert_close(uneven, torch.cat([theirs.split(rows)[rank] for theirs in values(sum(rows))]))
    names = [None] * size
    dist.all_gather_object(names, "r" * rank)
    assert names == ["r" * other for other in range(size)]
    dist.barrier()


def test_pairs_match_in_the_order_of_posting(rank):
    before, after = ((rank + step) % dist.get_world_size() for step in (-1, 1))
    first, second = torch.empty(6), torch.empty(6)
    calls = [dist.P2POp(dist.irecv, x, before) for x in (first, second)]
    calls += [dist.P2POp(dist.isend, x, after) for x in (value(rank), -value(rank))]
    for work in reversed(dist.batch_isend_irecv(calls)):
        work.wait()
    assert_close((first, second), (value(before), -value(before)))
    work = dist.irecv(first, before, tag=1)
    assert not work.is_completed()
    dist.barrier()
    for tag in 2, 1:
        dist.send(value(rank) * tag, after, tag=tag)
    assert dist.recv(second, tag=2) == before
    work.wait()
    assert_close((first, second), (value(before), value(before) * 2))
    dist.send(value(rank), after, tag=3)
    with pytest.raises(paradev.InvalidArgumentError, match=r"float32\[6\], not float32\[5\]"):
        dist.recv(torch.empty(5), before, tag=3)


def test_subgroups(rank):
    last = dist.get_world_size() - 1
    ends, lone = dist.new_group([0, last]), dist.new_group([1])
    x = value(rank)
    if rank in (0, last):
        dist.all_reduce(x, group=ends)
        assert_close(x, value(0) + value(last))
        dist.broadcast(x.fill_(rank), last, group=ends)
        assert x[0] == last
        dist.destroy_process_group(ends)
    if rank == 1:
        assert (dist.get_rank(lone), dist.get_world_size(lone)) == (0, 1)
    dist.barrier()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"find_unused_parameters": True},
        {"gradient_as_bucket_view": True},
        {"static_graph": True},
    ],
)
def test_ddp_follows_one_process(rank, options):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3).eval(), nn.Linear(3, 2))
    if "find_unused_parameters" in options:
        model.unused = nn.Parameter(torch.ones(2))
    wrapped = DistributedDataParallel(model, bucket_cap_mb=1e-5, **options)
    if "gradient_as_bucket_view" in options:
        wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
    alone = copy.deepcopy(model)
    for _ in range(3):
        wrapped(value(rank).view(2, 3)).sin().mean().backward()
        alone(torch.cat(values()).view(-1, 3)).sin().mean().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])


def test_ddp_with_a_hook_that_chains_collectives(rank):
    model = nn.Linear(6, 6)
    wrapped = DistributedDataParallel(model)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        model.zero_grad()
        wrapped(value(rank)).sum().backward()
    # The gradient has rank 1, so its compression loses nothing.
    assert_close(model.weight.grad, torch.stack(values()).mean(0).expand(6, 6), rtol=1e-4, atol=0)


def test_ddp_joins_ranks_with_uneven_inputs(rank):
    model = nn.Linear(6, 1, bias=False)
    wrapped, size = DistributedDataParallel(model), dist.get_world_size()
    with wrapped.join():
        for _ in range(rank + 1):
            model.zero_grad()
            wrapped(value(rank)).sum().backward()
        last = model.weight.grad[0].clone()
    assert_close(last, sum(values()[rank:]) / size)


def test_a_mismatch_reaches_every_rank_and_spoils_one_call(rank):
    for length in 3, 1_200_000:
        with pytest.raises(paradev.InvalidArgumentError, match=rf"float32\[{length + 1}\]"):
            dist.all_reduce(value(rank, length + (rank == 1)))
    work = dist.all_reduce(value(rank, 3 + rank), async_op=True)
    with pytest.raises(paradev.InvalidArgumentError, match="disagree on the shape"):
        work.wait()
    with pytest.raises(paradev.InvalidArgumentError, match="disagree on the shape"):
        work.get_future().wait()
    with pytest.raises(RuntimeError, match="disagree on the shape"):
        work.get_future().then(lambda done: done.value()).wait()
    dist.barrier()


def test_an_abort_is_raised_by_ddps_backward(rank):
    wrapped = DistributedDataParallel(nn.Linear(6, 2))
    loss = wrapped(value(rank)).sum()
    if rank == 1:
        dist.group.WORLD.abort()
    with pytest.raises(paradev.AbortedError, match="aborted") as caught:
        loss.backward()
    assert caught.value.ranks == (1,)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64])
def test_the_mean_of_integers_is_cut_towards_zero_and_cannot_overflow(rank, dtype):
    size, limits = dist.get_world_size(), torch.iinfo(dtype)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(
        limits.min, limits.max, (size, 12 * size), generator=generator, dtype=dtype
    )
    rows[:, 0], rows[:, 1] = limits.max, limits.min
    sums = [sum(column) for column in rows.T.tolist()]
    means = torch.tensor([s // size if s > 0 else -(-s // size) for s in sums], dtype=dtype)
    x, y, part = rows[rank].clone(), rows[rank].clone(), torch.empty(12, dtype=dtype)
    dist.reduce_scatter_single(part, x, dist.ReduceOp.AVG)
    dist.all_reduce(x, dist.ReduceOp.AVG)
    dist.reduce(y, 1, dist.ReduceOp.AVG)
    assert_close((x, part), (means, means.chunk(size)[rank]))
    assert_close(y, means if rank == 1 else rows[rank])


def test_every_async_call_returns_before_its_peers_come_and_ends_unwaited(rank):
    size, x = dist.get_world_size(), value(rank)
    parts, pieces = [torch.empty(6) for _ in range(size)], list(x.chunk(size))
    small, seen = torch.empty(6 // size), []
    if rank:  # They come only when rank 0 has issued everything.
        dist.recv(torch.empty(1), 0)
    works = [
        call(*arguments, async_op=True)
        for call, *arguments in [
            (dist.barrier,),
            (dist.all_reduce, x.clone()),
            (dist.reduce, x.clone(), 0),
            (dist.broadcast, x.clone(), 1),
            (dist.all_gather, parts, x),
            (dist.gather, x, None if rank else parts, 0),
            (dist.scatter, small, None if rank else pieces, 0),
            (dist.reduce_scatter, small, pieces),
            (dist.reduce_scatter_single, small, x),
            (dist.all_to_all, list(torch.empty(6).chunk(size)), pieces),
            (dist.all_to_all_single, torch.empty(6), x),
            (dist.all_gather_single, torch.empty(size, 6), x),
        ]
    ]
    ended = threading.Event()
    chain = works[-1].get_future().then(lambda done: done.value()[0] * 2)
    chain.then(lambda done: seen.append(done.value())).add_done_callback(lambda _: ended.set())
    if rank == 0:
        assert not any(work.is_completed() for work in works)
        with pytest.raises(paradev.DeadlineExceededError, match="It goes on"):
            works[0].wait(timedelta(milliseconds=1))
        for dest in range(1, size):
            dist.send(torch.empty(1), dest)
    assert ended.wait(60)
    assert_close(seen, [torch.stack(values()) * 2])
    assert all(work.is_completed() and work.is_success() for work in works)


def test_a_callbacks_calls_stand_where_it_was_added(rank):
    first, second, third, fourth = (value(rank) * factor for factor in range(1, 5))
    if rank:
        dist.recv(torch.empty(1), 0)
    future = dist.all_reduce(first, async_op=True).get_future()
    dist.all_reduce(second, async_op=True)
    if rank:
        future.wait()
    future.then(lambda _: dist.all_reduce(third))
    last = dist.all_reduce(fourth, async_op=True)
    for dest in range(1, dist.get_world_size()) if rank == 0 else ():
        dist.send(torch.empty(1), dest)
    last.wait()
    assert_close([first, second, third, fourth], [sum(values()) * n for n in range(1, 5)])


def test_ranks_may_call_from_different_threads_and_in_inference_mode(rank):
    with torch.inference_mode():
        x = value(rank, 12)[::2]
    with ThreadPoolExecutor(1) as pool:
        for turn in range(4):
            if (rank + turn) % 2:
                pool.submit(dist.all_reduce, x, dist.ReduceOp.MAX).result()
            else:
                dist.all_reduce(x, dist.ReduceOp.MAX)
    assert_close(x, values(12)[-1][::2])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_coalesced_calls_and_the_groups_own_overloads(rank):
    size, group, total = dist.get_world_size(), dist.group.WORLD, sum(values())
    xs, gathered = [value(rank), -value(rank, 12)], [torch.empty(size, n) for n in (6, 12)]
    parts = [torch.empty(n // size) for n in (6, 12)]
    for call, outputs in (dist.all_gather_single, gathered), (dist.reduce_scatter_single, parts):
        with dist._coalescing_manager(async_ops=True) as manager:
            for output, x in zip(outputs, xs, strict=True):
                call(output, x)
        manager.wait()
    assert_close(gathered, [torch.stack(values()), -torch.stack(values(12))])
    assert_close(parts, [whole.chunk(size)[rank] for whole in (total, -sum(values(12)))])
    lists = [[torch.empty(6), torch.empty(12)] for _ in range(size)]
    dist.all_gather_coalesced(lists, xs, async_op=True).wait()
    assert_close(lists, [[value(other), -value(other, 12)] for other in range(size)])
    dist.all_reduce_coalesced(xs, async_op=True).wait()
    assert_close(xs, [total, -sum(values(12))])

    group.allreduce(x := value(rank), op=dist.ReduceOp.MAX, timeout=timedelta(seconds=60)).wait()
    group.broadcast(y := value(rank), 1).wait()
    group.allreduce(pair := [value(rank), 2 * value(rank)]).wait()
    assert_close((x, y, pair), (values()[-1], value(1), [3 * total] * 2))


def test_functional_collectives_and_compiled_code(rank):
    size, group, x, ops = dist.get_world_size(), dist.group.WORLD, value(rank), torch.ops

    def calls(x):
        total = x + 0
        dist.all_reduce(total)
        return [
            total,
            functional.all_reduce(x, "avg", group) + 0,
            functional.all_gather_single(x, 0, group) + 0,
            functional.reduce_scatter_single(x, "sum", 0, group) + 0,
            functional.all_to_all_single(x, None, None, group) + 0,
            functional.broadcast(x, 1, group) + 0,
        ]

    total, swapped = sum(values()), torch.cat([theirs.chunk(size)[rank] for theirs in values()])
    expected = [
        total,
        total / size,
        torch.cat(values()),
        total.chunk(size)[rank],
        swapped,
        value(1),
    ]
    assert_close(calls(x), expected)
    assert_close(torch.compile(calls, backend="aot_eager", fullgraph=True)(x), expected)
    whole, part, native = torch.empty(6 * size), torch.empty(6 // size), ops._c10d_functional
    native.all_gather_into_tensor_out(x, size, group.group_name, out=whole)
    native.reduce_scatter_tensor_out(x, "sum", size, group.group_name, out=part)
    assert_close([native.wait_tensor(whole), native.wait_tensor(part)], expected[2:4])
    dist.all_reduce(lazy := functional.all_reduce(x, "sum", group))
    assert_close(lazy + 0, total * size)

    @torch.compile(backend="eager")
    def with_breaks(x):
        work = dist.all_reduce(y := x * 2, async_op=True)
        work.wait()
        return work.get_future().then(lambda done: done.value()[0] + y).wait()

    assert_close(with_breaks(x), total * 4)
    model = nn.Linear(6, 1)
    compiled = torch.compile(DistributedDataParallel(model), backend="aot_eager")
    for _ in range(3):
        model.zero_grad()
        compiled(x).sum().backward()
    assert_close(model.weight.grad[0], total / size)


def test_sharded_weights_are_gathered_and_reduced_with_no_copy_and_can_be_freed(rank):
    size, length = dist.get_world_size(), 2**18
    whole, part = torch.zeros(size * length), torch.empty(length)
    own = whole.chunk(size)[rank].copy_(value(rank, length))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        dist.all_gather_single(whole, own, async_op=True).wait()
        dist.reduce_scatter_single(part, whole, dist.ReduceOp.AVG)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < part.nbytes / 2
    assert not any(event.cpu_memory_usage > 0 for event in profile.function_events)
    assert_close((whole, part), (torch.cat(values(length)), value(rank, length)))
    whole.untyped_storage().resize_(0)


def test_a_save_goes_on_beside_training(rank):
    with tempfile.TemporaryDirectory() as own:
        folder = dist.group.WORLD.device.broadcast(own)
        for turn in range(2):
            state, path = {f"of {rank}": value(rank) + turn}, f"{folder}/{turn}"
            saving = checkpoint.async_save(state, checkpoint_id=path)
            while not dist.group.WORLD.device.all_reduce(saving.done(), "all"):
                dist.all_reduce(x := value(rank))
                assert_close(x, sum(values()))
            saving.result()
        loaded = {f"of {other}": torch.empty(6) for other in range(dist.get_world_size())}
        checkpoint.load(loaded, checkpoint_id=path)
        dist.barrier()
    assert_close(list(loaded.values()), [theirs + 1 for theirs in values()])


def test_only_members_take_part_in_a_new_group_and_it_has_their_options(rank):
    options = {"timeout": timedelta(seconds=77), "backend": "gloo", "group_desc": "pair"}
    if rank < 2:
        pair = dist.new_group([1, 0], use_local_synchronization=True, sort_ranks=False, **options)
        assert (pair.rank(), pair.group_desc, pair.name()) == (1 - rank, "pair", "paradev")
        assert (pair.device._group.timeout, pair.device._group.transport) == (77, "shared memory")
        dist.all_gather_single(order := torch.empty(2), torch.tensor([rank + 0.0]), pair)
        assert order.tolist() == [1, 0]
        pair.monitored_barrier()
        dist.destroy_process_group(pair)
    own, _ = dist.new_subgroups_by_enumeration([[0], list(range(1, dist.get_world_size()))])
    dist.all_reduce(x := value(rank), group=own)
    assert_close(x, sum(values()[1:]) if rank else value(0))


@pytest.mark.parametrize("is_async", [False, True])
def test_one_ranks_bad_argument_raises_on_all_with_the_users_line(rank, is_async):
    size, more = dist.get_world_size(), int(rank == 1)
    for call, arguments, text in [
        (dist.all_gather_single, [torch.empty(size + more), torch.ones(1)], "must have . elem"),
        (dist.all_gather, [[torch.empty(1)] * (size + more), torch.ones(1)], "an item for each"),
        (dist.all_to_all_single, [torch.empty(size), torch.ones(size + more)], "do not make up"),
        (dist.all_reduce, [torch.ones(1), dist.ReduceOp.PREMUL_SUM(2.0)], "not PREMUL_SUM"),
    ]:
        with pytest.raises(RuntimeError, match=rf"(?s){text}.*test_backend.py:") as caught:
            call(*arguments, async_op=is_async).wait()
        assert isinstance(caught.value, paradev.InvalidArgumentError)
    dist.barrier()


def test_a_failure_that_nothing_waited_for_does_not_keep_the_world_from_ending(rank, caplog):
    dist.all_reduce(value(rank, 3 + rank), async_op=True)
    dist.destroy_process_group()
    assert "disagree on the shape" in caplog.text
    dist.init_process_group("paradev")


@pytest.mark.parametrize("hook", [None, default_hooks.allreduce_hook])
def test_a_bucket_never_holds_up_a_pass_that_its_peers_need(rank, hook, monkeypatch):
    """The others begin their passes only when rank 0 has issued its bucket."""
    monkeypatch.setattr("paradev.torch.background.lacks_a_core", lambda device: True)
    model, size = nn.Linear(6, 1, bias=False), dist.get_world_size()
    wrapped = DistributedDataParallel(model)
    if hook:
        wrapped.register_comm_hook(None, hook)
    x = value(rank).requires_grad_()
    loss = wrapped(x + 0).sum()
    if rank:
        dist.recv(torch.empty(1), 0)
    else:
        x.register_hook(lambda _: [dist.send(torch.ones(1), r) for r in range(1, size)] and None)
    loss.backward()
    assert_close(model.weight.grad[0], sum(values()) / size)
    was_put_off = dist.group.WORLD.device._group.line.rests_until > 0
    assert was_put_off == (hook is None)
