"""A run with all that could part a ShardedOptimizer from the plain one. Jobs import it too."""

import functools

import torch
from torch import nn, optim
from torch.testing import assert_close

import paradev
from paradev.torch import ShardedOptimizer

assert_same = functools.partial(assert_close, rtol=0, atol=0)


class Network(nn.Module):
    """Its sizes are no multiples of 64, and its larger weights are cut several times."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(37, 27)
        self.mix = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)
        self.frozen = nn.Linear(27, 27).requires_grad_(False)
        self.rare, self.late, self.unused = (nn.Linear(27, 27) for _ in range(3))
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.out = nn.Linear(27, 37)
        self.out.weight = self.words.weight

    def forward(self, words, number):
        x = self.mix(self.words(words).view(-1, 3, 3, 3)).flatten(1)
        x = self.late(self.frozen(x).tanh())
        return self.out(self.rare(x) if number % 3 == 1 else x) * self.scale


class Run:
    """With a `count` its optimiser is sharded."""

    def __init__(
        self, count=None, dtype=torch.float32, kind=optim.AdamW, seed=0, place=None, **options
    ):
        torch.manual_seed(seed)
        model = self.model = Network().to(place, dtype)
        named = [(name, p) for name, p in model.named_parameters() if "late" not in name]
        groups = [
            {"params": [(name, p) for name, p in named if p.ndim > 1]},
            {"params": [(name, p) for name, p in named if p.ndim < 2], "lr": 0.003},
        ]
        make = functools.partial(ShardedOptimizer, optimizer_class=kind, count=count)
        self.optimizer = (make if count else kind)(groups, lr=0.02, **options)
        self.schedule = optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.optimizer.add_param_group(
            {"params": list(model.late.named_parameters()), "initial_lr": 0.02}
        )
        self.schedule.base_lrs.append(0.02)

    def state(self, **options):
        fields = {"model": self.model, "optimizers": [self.optimizer], "schedule": self.schedule}
        return paradev.State(fields, frozen=[self.model], **options)

    def backward(self, number, shard):
        words = (torch.arange(6, device=self.model.scale.device) * (shard + 2) + number) % 37
        nn.functional.cross_entropy(self.model(words, number), words.flip(0)).backward()

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.schedule.step()

    def learn(self, numbers):
        """Takes steps with no State."""
        for number in numbers:
            self.optimizer.zero_grad()
            self.backward(number, 0)
            self.update()
        return self

    def work(self, step):
        step.sum(functools.partial(self.backward, step.number), range(4))
        self.update()

    def loop(self, device, count, state=None, after=lambda step: None, **options):
        for step in device.steps(state or self.state(**options), count):
            with step:
                self.work(step)
                after(step)
        return self

    def result(self):
        """It is collective."""
        saved = self.optimizer.state_dict()
        rates = [group["lr"] for group in saved["param_groups"]]
        return self.model.state_dict(), saved["state"], rates
