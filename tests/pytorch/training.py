"""A loop of steps with all that makes torch hard to repeat. Tests import it, and jobs run it."""

import hashlib
import random

import numpy as np
import torch
from torch import nn

import paradev
from paradev.torch import DataParallel, StepLoader


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 45

    def __getitem__(self, row):
        return (torch.arange(4.0).mul(row).sin() + torch.rand(4) * random.random()).numpy()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.heads = nn.ModuleList(nn.Linear(8, 4) for _ in range(3))

    def forward(self, x):
        return self.heads[torch.randint(2, ())](self.body(x))


def train(device, count=8, inside=lambda step: None, workers=0, min_ranks=None, **options):
    """Gives a hash of all that was trained, and the steps that were tried."""
    torch.set_num_threads(1)
    torch.manual_seed(device.member)
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6])
    DataParallel(model, device)  # Its hooks must keep out of step.sum.
    # Arrays, since a worker that sends tensors leaves a temporary folder if it is killed.
    loader = StepLoader(Noisy(), 15, 5, collate_fn=np.stack, num_workers=workers)
    fields = {"model": model, "optimizer": optimizer, "schedule": schedule}
    state = paradev.State(
        fields | {"rng": torch.default_generator, "sum": torch.zeros(())}, **options
    )

    def backward(shard):
        x = torch.from_numpy(shard)
        loss = (model(x) - x).square().sum()
        loss.backward()
        return loss

    tried = []
    for step in device.steps(state, count, min_ranks=min_ranks):
        with step:
            tried.append(step.number)
            state.sum += step.sum(backward, loader.shards(step)) * torch.rand(())
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            model.eval()
            inside(step)
            device.barrier()
            model.train()
    tensors = [state.sum, *model.state_dict().values()]
    return hashlib.sha256(b"".join(x.numpy().tobytes() for x in tensors)).hexdigest(), tried
