"""The torch.distributed backend."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import paradev
import paradev.torch

pytestmark = pytest.mark.mpi


@pytest.fixture
def rank():
    with mock.patch.dict(os.environ), mock.patch("sys.excepthook"):
        dist.init_process_group("paradev")
        yield dist.get_rank()
        dist.destroy_process_group()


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
