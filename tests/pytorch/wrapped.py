"""Models in DistributedDataParallel and a stream, in a State. Tests import it, and jobs run it."""

import hashlib
import warnings

import torch
from pytorch.sources import Numbers
from torch import nn

import paradev
from paradev.torch import StepStream


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.heads[int(x[0, 0] > 0)](x)


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))


class Training:
    """`wrap` is DistributedDataParallel, or stands for it."""

    def __init__(self, wrap, seed=0, **options):
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        inner = normed()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            held = [
                wrap(normed()),
                wrap(normed(), broadcast_buffers=False, gradient_as_bucket_view=True),
                wrap(Branching(), find_unused_parameters=True),
                wrap(nn.Linear(4, 4), static_graph=True),
                nn.Sequential(nn.Tanh(), wrap(normed())),
            ]
        self.summed = [*held, wrap(inner)]
        self.averaged = wrap(nn.Linear(4, 4).double(), gradient_as_bucket_view=True)
        self.all = nn.ModuleList(self.summed)
        parameters = [*self.all.parameters(), *self.averaged.parameters()]
        self.optimizer = torch.optim.SGD(parameters, 0.01, 0.9)
        fields = {"models": {"list": held, "inner": inner}, "averaged": self.averaged}
        fields |= {"optimizer": self.optimizer, "stream": StepStream(Numbers(99)), "seen": []}
        self.state = paradev.State(fields, **options)

    def run(self, device, count, inside=lambda step, loss: None, min_ranks=None):
        """Gives the steps that were tried."""
        tried = []
        for step in device.steps(self.state, count, min_ranks=min_ranks):
            with step:
                tried.append(step.number)
                numbers = self.state.stream.take(step, 3)
                self.state.seen += numbers
                step.sum(self._backward, numbers)
                for part in rows(step.number).double().chunk(2):
                    loss = self.averaged(part.chunk(device.size)[device.rank]).square().mean()
                    inside(step, loss)
                    loss.backward()
                self.optimizer.step()
        return tried

    def _backward(self, number):
        sum(model(rows(number)).sin().sum() for model in self.summed).backward()

    def outcome(self):
        """A hash of what step.sum trained, the rounded weights of the rest, and the items read."""
        content = b"".join(x.numpy().tobytes() for x in self.all.state_dict().values())
        weights = [round(x.sum().item(), 9) for x in self.averaged.parameters()]
        return f"{hashlib.sha256(content).hexdigest()} {weights} {self.state.seen}"


def rows(number):
    return torch.arange(16.0).add(1).mul(number + 1).sin().view(4, 4)
