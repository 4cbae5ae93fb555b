"""Where DataParallel could depart from one process, it does not, or it says so."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from paradev.torch import DataParallel

pytestmark = pytest.mark.mpi

ROWS = torch.arange(28.0).sin().view(7, 4)


@pytest.fixture(autouse=True)
def same_seeds():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def all_differ(device, draws):
    found = device.all_gather(torch.stack(draws).double())
    return len(found.unique(dim=0)) == len(found)


def assert_warned_once(device, caplog, text):
    found = [text in record.message for record in caplog.records]
    assert found == [True] * bool(text and device.rank == 0), caplog.text


@pytest.mark.parametrize("is_in_list", [False, True])
def test_a_model_draws_differently_on_each_rank_and_the_script_alike(device, is_in_list):
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout())
    DataParallel(nn.ModuleList([model]) if is_in_list else model, device)
    assert all_differ(device, [model(ROWS[0]) == 0 for _ in range(2)])
    model(ROWS[: device.rank + 1])
    draw = torch.rand(3)
    assert_close(draw, device.broadcast(draw))
    assert torch.func.grad(lambda x: model(x).sum())(ROWS).shape == ROWS.shape
    assert b"paradev" not in pickle.dumps(model)


def test_ranks_that_are_seeded_differently_keep_their_streams(device):
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout())
    torch.manual_seed(device.rank)
    DataParallel(model, device)
    found = model(ROWS) == 0
    torch.manual_seed(device.rank)
    assert_close(found, functional.dropout(torch.ones(7, 64)) == 0)


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_checkpointing_draws_the_same_mask_again(device, is_reentrant):
    class Outer(nn.Module):
        def forward(self, x):
            return checkpoint(parts[1], x, use_reentrant=is_reentrant)

    parts = nn.ModuleList([Outer(), nn.Dropout()])
    DataParallel(parts, device)
    for call in parts[0], lambda x: checkpoint(parts[1], x, use_reentrant=is_reentrant):
        x = torch.ones(64, requires_grad=True)
        y = call(x)
        y.sum().backward()
        assert_close(x.grad, y)


class Augmented:
    def __len__(self):
        return 6

    def __getitem__(self, row):
        return torch.tensor([torch.rand(()), np.random.rand(), random.random()])


def test_in_a_shard_loop_noise_and_augmentations_differ(device, caplog):
    model, noise, loaded = nn.Linear(3, 1), [], []
    loader = DataParallel(model, device).shard(DataLoader(Augmented(), device.size))
    for _ in range(2):
        for x in loader:
            noise.append(torch.rand(3))
            loaded += x[0]
            model(x.float()).mean().backward()
    assert all_differ(device, noise)
    assert all_differ(device, loaded)
    assert_warned_once(device, caplog, "")


@pytest.mark.parametrize(("is_seeded_by_rank", "text"), [(False, "manual_seed"), (True, "")])
def test_equal_noise_that_the_script_may_rely_on_is_warned_of(
    device, caplog, is_seeded_by_rank, text
):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    parallel = DataParallel(model, device)
    torch.manual_seed(device.rank * is_seeded_by_rank)
    for x in parallel.lockstep([ROWS]):
        model(x).mean().backward()
    assert_warned_once(device, caplog, "")
    for x in parallel.lockstep([ROWS] * 2):
        model(x + torch.randn_like(x)).mean().backward()
    assert_warned_once(device, caplog, text)


@pytest.mark.parametrize(("spread", "text"), [(torch.randn, "manual_seed"), (torch.zeros, "")])
def test_equal_noise_is_told_from_a_loaders_draws_in_any_loop(device, caplog, spread, text):
    model = nn.Linear(4, 4)
    DataParallel(model, device)
    for _ in range(2):
        for x in DataLoader(ROWS, 4):
            model(x + spread(4)).mean().backward()
    assert_warned_once(device, caplog, text)


@pytest.mark.parametrize(
    ("loss", "text"),
    [
        (lambda y, w: y.square().sum(), "is a sum"),
        (lambda y, w: -y.sum(), "is a sum"),
        (lambda y, w: functional.mse_loss(y, ROWS, reduction="sum") + 2 * y.sum(), "is a sum"),
        (lambda y, w: functional.cross_entropy(y, ROWS.argmax(1), reduction="sum"), "is a sum"),
        (lambda y, w: y.mean() * nn.Parameter(torch.ones(())), "parameter outside"),
        (lambda y, w: functional.mse_loss(y, ROWS) + w.square().sum(), ""),
        (lambda y, w: y.sum() / len(y), ""),
        (lambda y, w: y.mean(0).sum(), ""),
    ],
)
def test_a_loss_that_averaging_gets_wrong_is_warned_of(device, caplog, loss, text):
    model = nn.Linear(4, 4)
    DataParallel(model, device)
    for _ in range(2):
        loss(model(ROWS), model.weight).backward()
    assert_warned_once(device, caplog, text)


def test_the_remedy_for_a_sum_is_exact(device, caplog):
    model = nn.Linear(4, 4)
    alone, parallel = copy.deepcopy(model), DataParallel(model, device)
    for x in parallel.shard(DataLoader(ROWS, 5)):
        (model(x).square().sum() * (parallel.examples / len(x))).backward()
    alone(ROWS).square().sum().backward()
    assert_close(model.weight.grad, alone.weight.grad)
    assert_warned_once(device, caplog, "")


def test_stored_batches_are_warned_of(device, caplog):
    model = nn.Linear(4, 4)
    for x in list(DataParallel(model, device).shard(DataLoader(ROWS, 5))):
        model(x).mean().backward()
    assert_warned_once(device, caplog, "do not store")


def test_batch_norm_is_warned_of(device, caplog):
    model = nn.BatchNorm1d(4)
    DataParallel(model, device)
    model(ROWS).mean().backward()
    assert_warned_once(device, caplog, "batch norm")


@pytest.mark.parametrize(("spread", "text"), [(0.01, "drifted apart"), (0, "")])
def test_weights_that_drift_apart_are_warned_of(device, caplog, spread, text):
    model = nn.Linear(4, 4)
    DataParallel(model, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1 + spread * device.rank)
    for _ in range(8):
        model(ROWS).square().mean().backward()
        optimizer.step()
    assert_warned_once(device, caplog, text)
