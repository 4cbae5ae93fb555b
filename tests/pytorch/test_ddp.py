"""DistributedDataParallel in a State gives what the bare model gives."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import MPI, run_script
from pytorch.wrapped import Training
from torch import nn

import paradev

pytestmark = pytest.mark.torch


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")
@pytest.mark.parametrize("backend", ["paradev", "gloo"])
def test_uneven_shards_a_kill_in_a_backward_pass_a_spare_and_a_resume(tmp_path, backend):
    source = f"""
    import os, signal, sys, torch, torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel as DDP
    sys.path.append({str(Path(__file__).parents[1])!r})
    from pytorch.wrapped import Training, rows
    import paradev
    import torch._dynamo  # DDP would, but the spare would then do it after the others.

    meeting = "file://" + os.path.abspath("meeting")
    dist.init_process_group({backend!r}, meeting, rank=int(os.environ["RANK"]), world_size=2)
    first, resumed = (Training(DDP, seed, checkpoint="saved") for seed in (0, 1))

    def die(step, loss):
        if (device.member, step.number) == (0, 2):
            loss.register_hook(lambda _: signal.raise_signal(signal.SIGKILL))

    with paradev.ParallelDevice() as device:
        print(first.run(device, 4, die, min_ranks=2), resumed.run(device, 6), resumed.outcome())
    with torch.no_grad():  # DDP itself would ask the lost rank for its buffers.
        resumed.summed[0](rows(0))
    """
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor", "GLOO_SOCKET_IFNAME": "lo"}
    result = run_script(tmp_path, source, 2, env=env, options=["--spares", "1"], timeout=900)
    bare = Training(lambda model, **_: model)
    with paradev.ParallelDevice() as device:
        bare.run(device, 6)
    assert bare.state.seen == list(range(18))
    assert result.code == 0, result
    assert "a spare runs" not in result.stderr, result
    assert result.lines(1) == [f"[0, 1, 2, 2, 3] [4, 5] {bare.outcome()}"], result
    assert result.lines(2) == [f"[2, 3] [4, 5] {bare.outcome()}"], result


@pytest.fixture
def world_of_one():
    dist.init_process_group("fake", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
@pytest.mark.usefixtures("world_of_one")
def test_sharded_objects_are_refused_with_what_to_do():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    plain, sharded = nn.Linear(2, 2), fully_shard(nn.Linear(2, 2))
    zero = ZeroRedundancyOptimizer(plain.parameters(), torch.optim.SGD, lr=0.1)
    for value, kind in [
        (nn.Sequential(sharded), "FSDPModule"),
        ({"w": sharded.weight}, "DTensor"),
        (torch.optim.SGD(sharded.parameters()), "DTensor"),
        ([plain, zero], "ZeroRedundancyOptimizer"),
    ]:
        with pytest.raises(
            paradev.InvalidArgumentError, match=rf"state.x holds a {kind}.*unsharded"
        ):
            paradev.State({"x": value})
