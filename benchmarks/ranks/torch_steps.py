"""Training steps under each rival. Arguments: the network, the rounds, then the rivals."""

import gc
import os
import random
import resource
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import paradev.torch
from paradev.cli.bench_ranks import WORLD, report
from paradev.torch.process_group import ProcessGroup


def wide_network():
    """17 million weights and 4 examples a rank, so there is little to compute."""
    layers = [m for _ in range(16) for m in (torch.nn.Linear(1024, 1024), torch.nn.Tanh())]
    model, x = torch.nn.Sequential(*layers), torch.randn(4, 1024)
    return model, torch.optim.SGD(model.parameters(), 1e-3), lambda net: net(x).square().mean()


def small_network():
    """0.4 million weights, whose exchange is mostly latency."""
    layers = torch.nn.Linear(784, 512), torch.nn.Tanh(), torch.nn.Linear(512, 10)
    model, x = torch.nn.Sequential(*layers), torch.randn(4, 784)
    return model, torch.optim.SGD(model.parameters(), 1e-3), lambda net: net(x).square().mean()


def distilgpt2():
    """Its architecture with random weights, which cost the same and need no download."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    x = torch.randint(model.config.vocab_size, (1, 128))
    return model, torch.optim.AdamW(model.parameters(), 5e-5), lambda net: net(x, labels=x).loss


def start_gloo(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = f"file://{WORLD.bcast(folder)}/store"
    dist.init_process_group("gloo", meeting, rank=WORLD.rank, world_size=WORLD.size)


def our_group():
    """A group of our backend in Gloo's world. FSDP2 finds it by its name."""
    group, ranks = ProcessGroup(paradev.ParallelDevice()), {r: r for r in range(WORLD.size)}
    group.setGroupName(name := f"paradev {id(group)}")
    dist.distributed_c10d._register_pg_in_world(group, "paradev", dist.HashStore(), name, "", ranks)
    return group


def sharded(model, optimizer, group):
    """Shards each layer under FSDP2, and gives an optimiser for the new parameters."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    for module in *(layer for layer in model if list(layer.parameters())), model:
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    return type(optimizer)(model.parameters(), **optimizer.defaults)


def training_step(network, rival):
    model, optimizer, loss_of = network()
    if rival == "paradev":
        paradev.torch.DataParallel(model, paradev.ParallelDevice())
    elif rival != "alone":
        group = our_group() if rival.endswith("backend") else dist.group.WORLD
        if rival.startswith("fsdp"):
            optimizer = sharded(model, optimizer, group)
        else:
            model = DistributedDataParallel(model, process_group=group)

    def step():
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()

    return step


def seconds(step):
    WORLD.Barrier()
    start = time.perf_counter()
    step()
    return max(WORLD.allgather(time.perf_counter() - start))


def main():
    network, rounds, *rivals = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        start_gloo(folder)  # for every rival, so that all carry the same libraries
        steps = {rival: training_step(globals()[network], rival) for rival in rivals}
        # DDP rebuilds its buckets in the second step, so the first two do not count.
        # A step pays for the pages that the one before it has given back, so the order varies.
        orders = [random.Random(n).sample(rivals, len(rivals)) for n in range(2 + int(rounds))]
        turns = [{rival: seconds(steps[rival]) for rival in order} for order in orders]
        report("seconds", {r: statistics.median(t[r] for t in turns[2:] or turns) for r in rivals})
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        report("memory", {"MiB": max(WORLD.allgather(peak))})
        steps.clear()  # Gloo's group ends with its last user, and needs its folder until then.
        gc.collect()
        dist.destroy_process_group()
        WORLD.Barrier()


main()
