"""After rollbacks and resumes, torch's objects behave as they do with no State at all."""

import types

import pytest
import torch
from recovery.alone import disturbed, take_steps, undo_a_step, warnings_in
from torch import nn, optim

import paradev
from paradev import State

pytestmark = pytest.mark.torch


def assert_undisturbed(fields, work, folder, count=3):
    """`work` gives what it sees."""

    def logged(state, step):
        state.log.append(work(state, step.number))

    def seeded():
        torch.manual_seed(0)
        return fields() | {"log": []}

    plain = types.SimpleNamespace(**seeded())
    for number in range(count):
        logged(plain, types.SimpleNamespace(number=number))
    state = disturbed(lambda at: State(seeded(), checkpoint=at), logged, count, folder)
    assert state.log == plain.log


def test_tensors_keep_their_strides_and_shared_memory(tmp_path):
    def fields():
        table = torch.randn(4, 6)
        return {"x": [table, table, table[1:, ::2]], "made": None}

    def work(state, number):
        state.x[0].add_(1)
        state.x[0].t_()
        if number == 0:
            image = torch.arange(24.0).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last)
            state.made = [image, torch.arange(3.0).expand(2, 3), state.x[2][1]]
        return [(each.stride(), each.tolist()) for each in state.x + state.made]

    assert_undisturbed(fields, work, tmp_path)


def test_a_state_dict_that_was_not_copied_follows_its_model(tmp_path):
    def work(state, number):
        if number == 0:
            state.best, state.bias = state.model.state_dict(), state.model.bias
        state.model.weight.data.mul_(2)
        return state.best["weight"].tolist(), state.bias is state.model.bias

    assert_undisturbed(
        lambda: {"best": None, "bias": None, "model": nn.Linear(2, 1)}, work, tmp_path
    )


def test_models_that_change_places_stay_with_their_optimizer(tmp_path):
    def fields():
        pair = [nn.Linear(2, 1), nn.Linear(2, 1)]
        return {"pair": pair, "optimizer": optim.SGD(pair[0].parameters(), 0.1, 0.9)}

    def work(state, number):
        state.optimizer.zero_grad()
        sum(model(torch.ones(2)).square() for model in state.pair).backward()
        state.optimizer.step()
        state.pair.reverse()
        return [model.weight.tolist() for model in state.pair]

    assert_undisturbed(fields, work, tmp_path)


class Counting(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 2)
        self.calls, self.history = 0, []
        self.register_buffer("late", None)
        self.register_buffer("scratch", torch.zeros(2), persistent=False)


def test_what_a_state_dict_leaves_out_comes_back(tmp_path):
    def work(state, number):
        model = state.model
        seen = model.calls, list(model.history), model.scratch.tolist(), repr(model.late)
        seen += model.training, model.bias.requires_grad, model.weight.stride()
        seen += (getattr(model, "new", None),)
        model.calls, model.new = model.calls + 1, number
        model.history.append(number)
        model.scratch.add_(1)
        model.late = torch.full((number + 1,), 2.0)
        model.train(not model.training).bias.requires_grad_(number == 1)
        model.to(memory_format=torch.channels_last)
        return seen

    assert_undisturbed(lambda: {"model": Counting()}, work, tmp_path)


def test_a_script_may_begin_with_other_modes_than_the_saved_run(tmp_path):
    take_steps(State({"model": nn.Linear(1, 1)}, checkpoint=tmp_path), 1)
    model = nn.Linear(1, 1).eval().requires_grad_(False)
    take_steps(State({"model": model}, checkpoint=tmp_path), 1)
    assert (model.training, model.weight.requires_grad) == (False, False)


def test_a_step_that_added_a_group_and_stopped_within_a_scaler_is_undone():
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer, bias = optim.SGD([model.weight], 0.5), model.bias.item()

    def work(state, step):
        optimizer.add_param_group({"params": [model.bias]})
        scaler.scale(model(torch.ones(1))).backward()
        scaler.step(optimizer)

    state = State({"model": model, "optimizer": optimizer, "scaler": scaler})
    undo_a_step(state, work)
    take_steps(state, 1, work)
    assert model.bias.item() == pytest.approx(bias - 0.5)


def test_a_tensor_stays_one_between_a_field_and_per_rank():
    state = State({"w": torch.zeros(2)}, per_rank={"own": None})
    state.own = [state.w, state.w[1:]]
    take_steps(state, 2, lambda state, _: state.w.add_(1))
    assert [each.tolist() for each in state.own] == [[2, 2], [2]]


def test_a_module_that_only_a_step_makes_is_told_and_then_refused(tmp_path, caplog):
    def make():
        return State({"head": None}, checkpoint=tmp_path)

    head = nn.Linear(1, 1)
    take_steps(make(), 1, lambda state, _: setattr(state, "head", head))
    [warning] = warnings_in(caplog)
    assert "state.head is a Linear that a step made" in warning
    with pytest.raises(paradev.FailedPreconditionError, match="a step put a Linear there"):
        take_steps(make(), 2)
