"""A loop of steps over about 20 million weights. Arguments: the variant, the width, the steps."""

import sys
import time

import torch
import torch._dynamo  # An optimiser would import it, and that would count as its memory.
from peaks import reset_peak, watch_memory
from turns import WORLD

import paradev
from paradev.cli.bench_ranks import report
from paradev.torch import ShardedOptimizer

LAYERS, RANK, WARM_STEPS = 20, 8, 3


class Adapted(torch.nn.Module):
    """A frozen layer, with a correction of low rank to train."""

    def __init__(self, width):
        super().__init__()
        self.base = torch.nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = torch.nn.Linear(width, RANK), torch.nn.Linear(RANK, width)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def new_state(variant, width):
    is_adapted = variant in ("copied", "listed")
    layers = [
        Adapted(width) if is_adapted else torch.nn.Linear(width, width) for _ in range(LAYERS)
    ]
    model = torch.nn.Sequential(*layers)
    if variant == "sharded":
        optimizer = ShardedOptimizer(model.parameters(), torch.optim.AdamW)
    else:
        optimizer = torch.optim.AdamW(model.parameters())
    frozen = [model] if variant == "listed" else []
    return paradev.State({"model": model, "optimizer": optimizer}, frozen=frozen)


def main(variant, width, count):
    torch.manual_seed(0)
    peak, ends = watch_memory(), []
    state, shards = new_state(variant, width), torch.randn(16, width).chunk(4)
    for step in device.steps(state, WARM_STEPS + count):
        with step:
            step.sum(lambda x: state.model(x).square().mean().backward(), shards)
            state.optimizer.step()
        if step.number == WARM_STEPS - 1:
            at_start = peak()
            reset_peak()
        ends.append(time.perf_counter())
    # A mean, so that safe points count. After the loop, both held copies are in use.
    seconds = (ends[-1] - ends[WARM_STEPS - 1]) / count
    own = {"seconds": seconds, "in steps": peak(), "in all": max(at_start, peak())}
    report("", {name: max(WORLD.allgather(value)) for name, value in own.items()})


with paradev.ParallelDevice(timeout=120) as device:
    main(sys.argv[1], *map(int, sys.argv[2:]))
