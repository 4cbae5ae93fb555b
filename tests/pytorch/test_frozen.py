"""What a step copies for its rollback, and where."""

import copy
import tracemalloc

import pytest
import torch
from pytorch.sharding import assert_same
from recovery.alone import Mishap, take_steps, undo_a_step, warnings_in
from torch import nn, optim

import paradev
from paradev import State
from paradev.recovery.journal import Journal
from paradev.torch.state import frozen, steps

pytestmark = pytest.mark.torch

MIB = 2**20


def adapted():
    """It has 3 MiB that no step changes, and a small layer to train."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 512).requires_grad_(False), nn.Linear(512, 1))
    model.register_buffer("table", torch.rand(MIB // 4))
    model.register_buffer("mask", torch.rand(MIB // 4), persistent=False)
    return {"model": model, "optimizer": optim.SGD(model.parameters(), 0.1, 0.9)}


def learn(state, step):
    step.sum(lambda x: state.model(x).sum().backward(), torch.eye(512)[:2])
    state.optimizer.step()


def average(state, step):
    state.model[0].weight.data.mul_(0.5)


def test_listed_weights_are_neither_copied_nor_read_in_a_step(monkeypatch):
    def cost(listed):
        fields, hashed, seen = adapted(), [], []
        state = State(fields, frozen=listed(fields["model"]))
        with monkeypatch.context() as patch, paradev.ParallelDevice() as device:
            patch.setattr(frozen, "digest", lambda array: hashed.append(array) or "")
            for step in device.steps(state, 5):
                hashed.clear()
                tracemalloc.start()
                with step:
                    seen.append(tracemalloc.get_traced_memory()[0] // MIB)
                    learn(state, step)
                tracemalloc.stop()
                seen[-1] += len(hashed)
        return seen[2:]

    assert cost(lambda model: None) == [3, 3, 3]
    assert cost(lambda model: model) == [2, 2, 2]
    assert cost(lambda model: [model, *model.buffers()]) == [0, 0, 0]


def test_a_rollback_and_a_resume_keep_listed_weights_even_as_a_step_thaws_them(tmp_path, caplog):
    def work(state, step):
        state.model[0].requires_grad_(step.number == 2)
        learn(state, step)

    for done in range(4):
        fields = adapted()
        fields["model"][0].weight.data.add_(done)  # The checkpoint must bring them back.
        state = State(fields, checkpoint=tmp_path, frozen=[fields["model"], fields["model"].mask])
        undo_a_step(take_steps(state, done), work)
        take_steps(state, done + 1, work)
    assert_same(state.model.state_dict(), take_steps(State(adapted()), 4, work).model.state_dict())
    assert not warnings_in(caplog)


def test_a_teacher_that_is_not_listed_is_rolled_back():
    fields = adapted()
    state = take_steps(State(fields, frozen=[fields["model"][1]]), 3)
    before = copy.deepcopy(state.model.state_dict())
    undo_a_step(state, average)
    assert_same(state.model.state_dict(), before)


def test_a_listed_teacher_is_found_out_and_then_rolled_back(caplog):
    fields = adapted()
    state = take_steps(State(fields, frozen=[fields["model"]]), 1, average)
    [warning] = warnings_in(caplog)
    assert "Sequential.0.weight is listed in State(frozen=...), but has changed" in warning
    before = copy.deepcopy(state.model.state_dict())
    undo_a_step(state, average)
    assert_same(state.model.state_dict(), before)


def test_a_change_that_a_rollback_meets_first_is_never_trained_on():
    def work(state, step):
        if step.number == 3:
            average(state, step)
            raise Mishap

    fields = adapted()
    state = State(fields, frozen=[fields["model"]])
    with pytest.raises(Mishap):
        take_steps(state, 4, work)
    with pytest.raises(paradev.DataLossError, match=r"cannot be undone: Sequential.0.weight"):
        take_steps(state, 4)


def test_a_change_between_two_loops_is_no_change_by_a_step(caplog):
    fields = adapted()
    state = take_steps(State(fields, frozen=[fields["model"]]), 3)
    average(state, None)
    undo_a_step(state, learn)
    assert take_steps(state, 4).committed_steps == 4
    assert not warnings_in(caplog)


def test_large_frozen_weights_that_are_copied_get_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(steps, "_NOTABLE_BYTES", MIB)
    take_steps(State(adapted(), frozen=[]), 1)
    take_steps(State(adapted()), 1)
    [warning] = warnings_in(caplog)
    assert "each step copies 1 MiB of frozen weights" in warning


def test_only_modules_and_tensors_can_be_listed():
    with pytest.raises(paradev.InvalidArgumentError, match="modules and tensors, not 'model'"):
        State(adapted(), frozen=["model"])


def test_the_copy_for_a_rollback_never_leaves_its_device():
    """A tensor on the device "meta" raises if it is copied to the host."""
    model = nn.Linear(2, 2, device="meta")
    optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
    model(torch.ones(2, device="meta")).sum().backward()
    optimizer.step()
    journal = Journal({"model": model, "optimizer": optimizer, "x": torch.ones(2, device="meta")})
    journal.mark(is_thorough=True)
    optimizer.state.clear()
    journal.roll_back()
    assert optimizer.state[model.weight]["momentum_buffer"].is_meta
