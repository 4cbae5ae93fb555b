"""After rollbacks and resumes, a State behaves as the same values do with no State at all."""

import types
import typing

import numpy as np
import pytest
from recovery.alone import add_past_the_flag, disturbed, take_steps, undo_a_step, warnings_in

import paradev
from paradev import State


def both_ways(fields, work, folder, count=4):
    """The State after disturbed steps, and plain values after the same steps."""
    plain = types.SimpleNamespace(**fields())
    for number in range(count):
        work(plain, types.SimpleNamespace(number=number))
    return disturbed(lambda at: State(fields(), checkpoint=at), work, count, folder), plain


@pytest.mark.parametrize("name", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_generators_that_share_their_parts_draw_and_spawn_on(tmp_path, name):
    def fields():
        kind, seeds = getattr(np.random, name), np.random.SeedSequence(5, pool_size=8)
        bits = kind(seeds)
        return {"rngs": [np.random.Generator(b) for b in (bits, bits, kind(seeds))], "log": []}

    def work(state, step):
        for rng in state.rngs:
            state.log.append((int(rng.integers(999, dtype=np.int32)), rng.spawn(2)[1].random()))
        if step.number == 1:
            state.rngs[1] = np.random.Generator(state.rngs[2].bit_generator)

    state, plain = both_ways(fields, work, tmp_path)
    assert state.log == plain.log


def test_a_resume_fills_the_users_own_generator_and_containers(tmp_path):
    def make():
        return State({"pair": (np.random.default_rng(1), [])}, checkpoint=tmp_path)

    take_steps(make(), 2, lambda state, _: state.pair[1].append(state.pair[0].spawn(1)[0].random()))
    state, expected = make(), [each.random() for each in np.random.default_rng(1).spawn(3)]
    rng, log = state.pair
    take_steps(state, 2)
    assert [*log, rng.spawn(1)[0].random()] == expected


def test_a_generator_that_cannot_spawn_still_cannot(tmp_path):
    def make(folder):
        bits = np.random.RandomState(3)._bit_generator
        return State({"rng": np.random.Generator(bits)}, checkpoint=folder)

    state = disturbed(make, lambda state, _: state.rng.random(), 1, tmp_path)
    with pytest.raises(TypeError, match="spawn"):
        state.rng.spawn(1)


LAYOUTS = {
    "Fortran": np.asfortranarray,
    "permuted": lambda x: x.transpose(1, 2, 0),
    "backwards": lambda x: x.T[::-1],
    "with gaps": lambda x: x.transpose(2, 0, 1)[:, ::2],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "an axis of one": lambda x: x.T[:, None],
    "big-endian": lambda x: x.T.astype(">f4"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_recovery_changes_a_layout(tmp_path, layout):
    block = np.random.default_rng(0).normal(size=(9, 10, 11)).astype(np.float32)

    def work(state, step):
        state.log.append((state.w.strides, state.w.dtype.str, state.w.sum(axis=0).tobytes()))
        state.w = LAYOUTS[layout](block + step.number)

    def make(folder):
        return State({"w": LAYOUTS[layout](block), "log": []}, checkpoint=folder)

    assert disturbed(make, work, 3, tmp_path).log == take_steps(make(None), 3, work).log


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_parallel_tensor_keeps_its_layout(tmp_path, layout):
    component = LAYOUTS[layout](np.arange(24.0).reshape(2, 3, 4))
    with paradev.ParallelDevice() as device:
        for _ in range(2):
            state = State({"x": None}, checkpoint=tmp_path)
            for step in device.steps(state, 1):
                with step:
                    state.x = device._context.wrap(component)
            assert state.x.numpy().strides == component.strides
            assert state.x.tolist() == component.tolist()


def test_ties_are_made_kept_and_cut(tmp_path):
    def make(folder):
        layer = {"w": np.arange(2.0)}
        fields = {"net": {"embed": layer, "head": layer}, "log": []}
        return State(fields, per_rank={"own": [None]}, checkpoint=folder)

    def work(state, step):
        state.net["embed"]["w"] = state.net["embed"]["w"] + 1
        state.log.append(state.net["head"]["w"].tolist())
        if step.number == 1:
            state.own[0], state.net["head"] = state.log, dict(state.net["head"])

    state = disturbed(make, work, 4, tmp_path)
    assert state.log == [[1, 2], [2, 3], [2, 3], [2, 3]]
    assert state.own[0] is state.log


def test_one_object_given_for_two_fields_is_copied_for_each_with_a_warning(caplog):
    zeros, array = {"w": 0}, np.ones(2)
    state = State({"m": zeros, "v": zeros, "a": array, "b": array})
    take_steps(state, 2, lambda state, _: state.m.update(w=1))
    assert (state.m, state.v) == ({"w": 1}, {"w": 0})
    [warning] = warnings_in(caplog)
    assert "one object for state.m and state.v, and" in warning


class Record(typing.NamedTuple):
    step: int

    def doubled(self):
        return 2 * self.step


def test_a_namedtuple_that_only_steps_make_keeps_its_class(tmp_path):
    def work(state, step):
        state.log.append(Record(step.number))

    state, _ = both_ways(lambda: {"log": []}, work, tmp_path, 3)
    assert [record.doubled() for record in state.log] == [0, 2, 4]


def test_a_structured_scalar_can_be_changed_in_place(tmp_path):
    def work(state, step):
        state.best["count"] += step.number

    state, plain = both_ways(lambda: {"best": np.ones(2, [("count", "i4")])[1]}, work, tmp_path)
    assert state.best["count"] == plain.best["count"] == 7


@pytest.mark.parametrize("size", [3, 2**19])
@pytest.mark.parametrize("way", ["compiled code", "an earlier view"])
def test_a_habit_of_writing_past_the_flag_is_told_and_undone(caplog, way, size):
    views = []

    def work(state, step):
        if way == "compiled code":
            add_past_the_flag(state.nest[0], 1)
        elif views:
            views[0][1] += 1
        else:
            views.append((array := np.eye(1, size, 1)[0].copy())[:])
            state.nest = (array,)

    state = take_steps(State({"nest": (np.zeros(size),)}), 2, work)
    [warning] = warnings_in(caplog)
    assert "state.nest was changed in place" in warning
    undo_a_step(state, work)
    assert take_steps(state, 3, work).nest[0][:3].tolist() == [0, 3, 0]


def test_a_first_write_past_the_flag_in_an_undone_step_is_an_error(tmp_path):
    state = State({"same": np.ones(2), "w": np.zeros(3)}, checkpoint=tmp_path)
    take_steps(state, 5, lambda state, _: setattr(state, "w", state.w + 1))
    undo_a_step(state, lambda state, _: add_past_the_flag(state.w, 0))
    with pytest.raises(paradev.DataLossError, match=r"cannot be undone: an array of state.w was"):
        take_steps(state, 6)
