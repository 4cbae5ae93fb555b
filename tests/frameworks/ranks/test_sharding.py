"""Torch's ways of cutting a model among ranks train as one process does."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.testing import assert_close

ADAM = {"lr": 0.05}


@pytest.fixture(scope="module", autouse=True)
def world():
    dist.init_process_group("gloo")
    assert dist.get_backend() == "paradev"
    yield
    dist.destroy_process_group()


@pytest.fixture
def model():
    """Its width of 7 does not divide among the ranks."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 7)) for _ in range(4)]
    return nn.Sequential(*blocks).double()


def batches():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(3, 2, 24, 7, dtype=torch.float64, generator=generator)


def train(model, optimizer=None, part=0, parts=1):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), **ADAM)
    for x, y in batches():
        optimizer.zero_grad()
        mse_loss(model(x[part::parts]), y[part::parts]).backward()
        optimizer.step()
    return model


def assert_same(model, expected):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    assert_close(whole, list(expected.parameters()), rtol=0, atol=1e-9)


def cut_layers(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def test_fsdp2(model):
    expected = train(copy.deepcopy(model))
    for module in *model, model:
        fully_shard(module)
    assert model[0][0].weight.to_local().shape == (12 // dist.get_world_size(), 7)
    assert_same(train(model, None, dist.get_rank(), dist.get_world_size()), expected)


def test_tensor_parallelism(model):
    expected = train(copy.deepcopy(model))
    cut_layers(model, init_device_mesh("cpu", (dist.get_world_size(),)))
    assert_same(train(model), expected)


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module .* returned a view")
def test_both_on_a_mesh_of_two_dimensions(model):
    expected, parts = train(copy.deepcopy(model)), dist.get_world_size() // 2
    mesh = init_device_mesh("cpu", (parts, 2), mesh_dim_names=("data", "tensor"))
    cut_layers(model, mesh["tensor"])
    fully_shard(model, mesh=mesh["data"])
    assert_same(train(model, None, mesh["data"].get_local_rank(), parts), expected)


@pytest.mark.parametrize("source", [Shard(0), Shard(1), Replicate(), Partial()])
@pytest.mark.parametrize("target", [Shard(0), Shard(1), Replicate()])
def test_a_dtensor_moves_between_placements(source, target):
    size, whole = dist.get_world_size(), torch.arange(35.0).reshape(5, 7)
    mesh = init_device_mesh("cpu", (size,))
    if source.is_partial():
        tensor = DTensor.from_local(whole * (dist.get_rank() + 1), mesh, [source])
        whole = whole * sum(range(size + 1))
    else:
        tensor = distribute_tensor(whole, mesh, [source])
    assert torch.equal(tensor.redistribute(mesh, [target]).full_tensor(), whole)


@pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning")
def test_zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    expected = train(copy.deepcopy(model))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **ADAM)
    train(
        nn.parallel.DistributedDataParallel(model),
        optimizer,
        dist.get_rank(),
        dist.get_world_size(),
    )
    assert_same(model, expected)
    assert len(optimizer.optim.state) < 16
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        assert len(optimizer.state_dict()["state"]) == 16


@pytest.mark.parametrize("kind", [ScheduleGPipe, Schedule1F1B])
def test_pipelining(model, kind):
    expected, rank, size = train(copy.deepcopy(model)), dist.get_rank(), dist.get_world_size()
    own = slice(rank * 4 // size, (rank + 1) * 4 // size)
    stage = PipelineStage(model[own], rank, size, torch.device("cpu"))
    schedule = kind(stage, 4, loss_fn=mse_loss)
    optimizer = torch.optim.Adam(model[own].parameters(), **ADAM)
    for x, y in batches():
        optimizer.zero_grad()
        schedule.step(*([x] if rank == 0 else []), target=y if rank == size - 1 else None)
        optimizer.step()
    assert_same(model[own], expected[own])
