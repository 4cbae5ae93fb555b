"""Two ranks on one GPU. The same checks run on the CPU, so that they stay in order without one."""

from pathlib import Path

import pytest
import torch
from jobs import MPI, run_script

pytestmark = pytest.mark.torch

SOURCE = """
import contextlib, copy, signal, sys, tracemalloc
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
import paradev, paradev.torch
sys.path.append(sys.argv[2])
from sharding import Run

place = torch.device(sys.argv[1])
torch.backends.cudnn.deterministic = True
torch.set_num_threads(1)
device = paradev.ParallelDevice()
rank = device.rank

def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0)  # which compares the devices too

for dtype in torch.float32, torch.bfloat16, torch.int64:
    parts = [(torch.arange(12).view(3, 4) * (r + 2)).to(place, dtype).T for r in range(2)]
    x = parts[rank]
    same(device.all_reduce({"x": x})["x"], parts[0] + parts[1])
    same(device.all_gather(x), torch.cat(parts))
    same(device.broadcast(x if rank == 1 else None, 1), parts[1])
    same(device.reduce_scatter(x), (parts[0] + parts[1]).chunk(2)[rank])
    same(device.all_to_all(x), torch.cat([part.chunk(2)[rank] for part in parts]))
    same(device.send_recv(x, dest=1 - rank, source=1 - rank), parts[1 - rank])
    same(device.all_reduce(x, "max", wait=False).join(), parts[1])
    same(device.scan(x), sum(parts[1 : rank + 1], parts[0]))
    same(device.gather(x, 1), torch.cat(parts) if rank == 1 else None)
    same(device.scatter(x if rank == 0 else None), parts[0].chunk(2)[rank])
print("collectives")

torch.manual_seed(0)
rows = torch.randn(17, 4, dtype=torch.double)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(place, torch.double)
alone, loader = copy.deepcopy(model), DataLoader(rows, 5)
sharded = paradev.torch.DataParallel(model, device).shard(loader)
for net, batches in (alone, loader), (model, sharded):
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    for x in batches:
        optimizer.zero_grad()
        (net(x.to(place)) - x.to(place)).square().mean().backward()
        optimizer.step()
assert_close(model.state_dict(), alone.state_dict())
torch.manual_seed(0)
dropout = nn.Sequential(nn.Linear(4, 64), nn.Dropout()).to(place)
paradev.torch.DataParallel(dropout, device)
masks = device.all_gather(torch.stack([dropout(torch.ones(4, device=place)) == 0 for _ in "ab"]))
assert len({tuple(mask.tolist()) for mask in masks}) == 4
print("data parallel")

def sharded(device, count, blocks, undone=0, **options):
    run = Run(blocks, place=place)
    state = run.state(**options)
    if undone:
        run.loop(device, undone, state)
        with contextlib.suppress(ZeroDivisionError):
            run.loop(device, count, state, after=lambda step: 1 / 0)
    return run.loop(device, count, state).result()

with device.split(rank) as one:
    whole = sharded(one, 4, None)
sharded(device, 2, 5, checkpoint="sharded")
same(sharded(device, 4, 5, undone=3, checkpoint="sharded"), whole)
print("sharded")

def allocated():
    '''The bytes on the tensors' device, and those elsewhere.'''
    on_host = tracemalloc.get_traced_memory()[0]
    return (torch.cuda.memory_allocated(), on_host) if place.type == "cuda" else (on_host, 0)

pair = nn.ModuleList(nn.Linear(1024, 1024, bias=False) for _ in "ab").to(place)
state = paradev.State({"pair": pair.requires_grad_(False)}, frozen=[pair[0]])
teacher = pair[1].weight.clone()
with device.split(rank) as one, contextlib.suppress(ZeroDivisionError):
    for step in one.steps(state):
        tracemalloc.start()
        before = allocated()
        with step:
            copied = [round((now - then) / 2**20) for now, then in zip(allocated(), before)]
            tracemalloc.stop()
            pair[1].weight.data.mul_(0.5)
            1 / 0
same(pair[1].weight, teacher)
print("copied", copied)

def train(device, count, seed=0, kill_at=None, **options):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 4)
    model = nn.Sequential(*layers).to(place)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    own = torch.Generator(place).manual_seed(seed)
    shared = torch.cuda.default_generators[0] if place.type == "cuda" else torch.default_generator
    fields = {"model": model, "optimizer": optimizer, "generators": [own, shared]}
    state = paradev.State(fields | {"total": torch.zeros((), device=place)}, **options)

    def backward(x):
        loss = (model(x) - x).square().sum()
        loss.backward()
        return loss

    tried = []
    for step in device.steps(state, count):
        with step:
            tried.append(step.number)
            x = torch.randn(12, 4, generator=own, device=place)
            state.total += step.sum(backward, x.chunk(3)) * torch.rand((), device=place)
            optimizer.step()
            if (device.member, step.number) == (0, kill_at):
                signal.raise_signal(signal.SIGKILL)
    return [model.state_dict(), optimizer.state_dict()["state"], state.total], tried

with device.split(rank) as one:
    clean, _ = train(one, 6)
train(device, 2, checkpoint="saved")
found, tried = train(device, 6, seed=1, kill_at=3, checkpoint="saved")
same(found, clean)
print("tried", tried)
"""


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_collectives_data_parallel_and_a_state_that_is_resumed_and_rolled_back(tmp_path, place):
    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
    result = run_script(tmp_path, SOURCE, 2, env=env, args=[place, Path(__file__).parent])
    assert result.code == 0, result
    stages = ["collectives", "data parallel", "sharded", "copied [4, 0]", "tried [2, 3, 3, 4, 5]"]
    assert result.lines(1) == stages, result
