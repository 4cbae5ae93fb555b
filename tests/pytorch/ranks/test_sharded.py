"""ShardedOptimizer and frozen weights on several ranks, none of which is lost."""

import tracemalloc

import pytest
import torch
import torch.distributed as dist
from pytorch.sharding import Run, assert_same
from torch import nn, optim

import paradev
from paradev.torch import DataParallel, ShardedOptimizer

pytestmark = pytest.mark.mpi


def held(optimizer):
    blocks = optimizer._part.blocks.values()
    return sum(state["exp_avg"].numel() for block in blocks for state in block.values())


def alone(device, work):
    with device.split(device.rank) as one:
        return work(one).result()


@pytest.mark.parametrize(
    ("count", "dtype", "transport"),
    [(16, torch.float32, "auto"), (5, torch.bfloat16, "mpi"), (1, torch.float32, "auto")],
)
def test_a_loop_gives_the_bits_of_the_plain_optimiser_in_one_process(count, dtype, transport):
    with paradev.ParallelDevice(transport=transport, timeout=60) as device:
        run = Run(count, dtype, seed=device.rank).loop(device, 4)
        assert_same(run.result(), alone(device, lambda one: Run(None, dtype).loop(one, 4)))


def test_a_checkpoint_resumes_on_fewer_ranks_and_on_more(device, tmp_path):
    folder = device.broadcast(tmp_path)
    Run(5).loop(device, 2, checkpoint=folder)
    with device.split(int(device.rank > 0)) as part:
        if device.rank:
            Run(5, seed=1).loop(part, 3, checkpoint=folder)
    device.barrier()
    run = Run(5, seed=2).loop(device, 5, checkpoint=folder)
    assert_same(run.result(), alone(device, lambda one: Run().loop(one, 5)))


def test_data_parallel_cuts_it_in_and_out_of_a_state(device):
    def train(run):
        DataParallel(run.model, device)

        def learn(number):
            run.optimizer.zero_grad()
            run.backward(number, device.rank)
            run.update()

        learn(0)
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        learn(1)
        for step in device.steps(run.state(), 2):
            with step:
                learn(step.number + 2)
        learn(4)
        return run

    run = train(Run(6))
    assert_same(run.result(), train(Run()).result())
    sizes = device.all_gather(held(run.optimizer), parts=True)
    assert sum(sizes) == sum(state["exp_avg"].numel() for state in run.result()[1].values())
    assert max(sizes) < 1.3 * min(sizes)


def test_the_backend_cuts_it_and_frozen_weights_take_no_share():
    dist.init_process_group("paradev")
    try:
        size = dist.get_world_size()
        model = nn.Sequential(nn.Linear(999, 64), nn.Linear(64, size, bias=False))
        model[0].requires_grad_(False)
        optimizer = ShardedOptimizer(model.parameters(), optim.Adam, count=size)
        nn.parallel.DistributedDataParallel(model)(torch.rand(999)).sum().backward()
        optimizer.step()
        assert held(optimizer) == 64
    finally:
        dist.destroy_process_group()


def test_ranks_that_would_mix_different_updates_are_refused(device):
    model = nn.Linear(64, 3)
    DataParallel(model, device)
    optimizer = ShardedOptimizer(model.parameters(), optim.SGD, lr=0.1)
    before, is_odd = model.weight.clone(), device.rank == device.size - 1

    def refused(what):
        with pytest.raises(paradev.InvalidArgumentError, match=f"disagree on the {what}:"):
            optimizer.step()
        device.reset_collectives()

    model.weight.grad = torch.full((3, 64), 1.0 + is_odd)
    refused("gradients")
    optimizer.param_groups[0]["lr"] += is_odd
    refused("learning rates")
    model.bias.grad = torch.ones(3) if is_odd else None
    refused("parameters with gradients")
    assert_same(model.weight, before)


def test_a_state_dict_that_only_rank_0_loaded_is_not_taken_for_the_whole(device):
    run = Run(6)
    if device.rank == 0:
        run.optimizer.load_state_dict(Run().learn([0]).optimizer.state_dict())
    with pytest.raises(paradev.DataLossError, match="lacks its blocks"):
        run.loop(device, 1)


def test_its_blocks_do_not_make_a_sum_refuse_equal_shards(device):
    state = Run(2 * device.size).state()
    for step in device.steps(state, 1):
        with step:
            assert step.sum(lambda _: 1, [None, None]) == 2


def test_a_loop_begins_without_a_copy_of_the_frozen_weights_that_all_ranks_have(device):
    def make(rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2048, 1024), nn.Linear(8, 8), nn.Linear(8, 8)).bfloat16()
        model[:2].requires_grad_(False)
        if rank == device.size - 1:  # Its frozen weights are rank 0's, in other places.
            model[1].weight, model[2].weight = model[2].weight, model[1].weight
        model[2].bias.data += rank
        return model

    model = make(device.rank)
    state = paradev.State({"models": [model]}, frozen=[model])
    tracemalloc.start()
    for step in device.steps(state, 1):
        with step:
            peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model[0].weight.nbytes / 2
    assert_same(model.state_dict(), make(0).state_dict())
