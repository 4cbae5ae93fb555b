"""DistributedDataParallel before, in and after a loop that loses no rank."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import paradev

pytestmark = pytest.mark.mpi

ROWS = torch.arange(24.0).sin().view(6, 4).double()


@pytest.fixture(autouse=True)
def world():
    dist.init_process_group("paradev")
    yield
    dist.destroy_process_group()


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def run_step(device, fields, work):
    for step in device.steps(paradev.State(fields), 1):
        with step:
            work(step)


def assert_averages(wrapper, call=None):
    """Over two passes, of which the first sends nothing."""
    alone, own = layers(), ROWS.chunk(dist.get_world_size())[dist.get_rank()]
    (2 * alone(ROWS).square().mean()).backward()
    wrapper.zero_grad()
    if wrapper.static_graph:  # which cannot begin under no_sync
        (2 * wrapper(own).square().mean()).backward()
    else:
        with wrapper.no_sync():
            (call or wrapper)(own).square().mean().backward()
        (call or wrapper)(own).square().mean().backward()
    assert_close([p.grad for p in wrapper.parameters()], [p.grad for p in alone.parameters()])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"static_graph": True},
        {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    ],
)
def test_a_wrapper_averages_before_in_and_after_a_loop(options):
    wrapper = DDP(layers(), **options)

    def work(step):
        step.sum(lambda x: wrapper(x).sum().backward(), [ROWS])  # on rank 0 only
        assert_averages(wrapper)
        if device.rank == 1:  # As with DDP, this is the rank's own affair.
            wrapper.module(ROWS).sum().backward()

    for _ in range(2):
        assert_averages(wrapper)
        assert_averages(wrapper)
        with paradev.ParallelDevice(timeout=60) as device:
            run_step(device, {"model": wrapper.module}, work)
    with paradev.ParallelDevice(timeout=60) as device:
        run_step(device, {"model": wrapper}, lambda step: step.sum(wrapper, [ROWS]))
    assert_averages(wrapper)


def test_a_communication_hook_is_kept_outside_step_sum_and_warned_of(device, caplog):
    wrapper, calls = DDP(layers()), []
    wrapper.register_comm_hook(None, lambda _, bucket: calls.append(1) or allreduce_hook(_, bucket))
    run_step(device, {"model": wrapper}, lambda step: assert_averages(wrapper))
    assert calls == [1]
    assert caplog.text.count("with a communication hook reduces") == (device.rank == 0)


def test_a_wrapper_that_must_reduce_for_itself_refuses_uneven_shards(device):
    wrapper = DDP(layers())

    def work(step):
        step.sum(lambda x: wrapper(x).sum().backward(), [ROWS] * (device.size + 1))

    with pytest.raises(paradev.UnimplementedError, match="not among the State's fields"):
        run_step(device, {}, work)
    with pytest.raises(paradev.InvalidArgumentError, match="SyncBatchNorm"):
        run_step(device, {"model": wrapper, "norm": nn.SyncBatchNorm(4)}, work)


def test_what_a_shard_switches_on_reaches_ranks_that_had_no_shard(device):
    model = layers().requires_grad_(False)
    model.register_buffer("cache", None)
    alone, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu", 4.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)

    def backward(x):
        assert (model.training, model.cache, model[0].bias.requires_grad) == (True, None, False)
        model.eval().requires_grad_(True).cache = x
        scaler.scale(model(x).sum()).backward()

    def work(step):
        step.sum(backward, ROWS.chunk(2))
        scaler.step(optimizer)
        scaler.update()

    run_step(device, {"model": model, "optimizer": optimizer, "scaler": scaler}, work)
    alone.requires_grad_(True)(ROWS).sum().backward()
    assert_close(list(model.parameters()), [p - p.grad / 2 for p in alone.parameters()])
    assert_close(model.cache, ROWS[:3])
    assert (model.training, model[0].bias.requires_grad) == (False, True)
