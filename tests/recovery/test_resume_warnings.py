"""A resume says where the checkpoint differs from the State, and otherwise says nothing."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from recovery.alone import take_steps, warnings_in

from paradev import ParallelDevice, State
from paradev.checkpoints import CheckpointStore, Snapshot


@pytest.mark.parametrize("part", ["fields", "per_rank"])
@pytest.mark.parametrize(
    ("changed", "text"),
    [
        ({"w": np.zeros(4)}, "state.net['w'] is float64[4] here and float64[3] there"),
        ({"w": np.zeros(3, "f4")}, "state.net['w'] is float32[3] here and float64[3] there"),
        ({"w": np.zeros(3), "b": 0}, "state.net is a dict of 2 here and a dict of 1 there"),
        ({"v": np.zeros(3)}, "state.net['v'] is float64[3] here and nothing there"),
    ],
)
def test_a_value_of_another_form_is_told(tmp_path, caplog, part, changed, text):
    def make(net):
        return State(**{"fields": {}, part: {"net": net}}, checkpoint=tmp_path)

    take_steps(make({"w": np.arange(3.0)}), 1)
    assert take_steps(make(changed), 2).net["w"].tolist() == [0, 1, 2]
    [warning] = warnings_in(caplog)
    assert text in warning


def test_values_that_grow_and_batches_that_vary_are_not(tmp_path, caplog):
    def work(state, step):
        step.shards(100, 10, 2), step.shards(30, 5 + step.number % 2, 1)
        state.seen, state.best = np.append(state.seen, 0.5), np.ones(step.number)
        state.log.append({step.number: 1})

    for count in 2, 3, 6:
        fields = {"seen": np.zeros(1, int), "best": None}
        take_steps(State(fields, per_rank={"log": []}, checkpoint=tmp_path), count, work)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("sharding", [(99, 10, 2), (100, 20, 2), (100, 10, 4)])
def test_other_shards_are_told(tmp_path, caplog, sharding):
    take_steps(State({}, checkpoint=tmp_path), 2, lambda _, step: step.shards(100, 10, 2))
    take_steps(State({}, checkpoint=tmp_path), 5, lambda _, step: step.shards(*sharding))
    [warning] = warnings_in(caplog)
    assert f"step.shards{sharding}, but was saved with step.shards(100, 10, 2)" in warning


def test_another_seed_is_told(tmp_path, caplog):
    take_steps(State({}, seed=1, checkpoint=tmp_path), 1)
    take_steps(State({}, seed=2, checkpoint=tmp_path), 1)
    [warning] = warnings_in(caplog)
    assert "checkpoint's seed=1, not this State's seed=2" in warning


def test_new_fields_start_from_their_initial_values(tmp_path, caplog):
    def work(state, step):
        state.n += 1

    take_steps(State({"n": 0}, per_rank={"old": 1}, checkpoint=tmp_path), 2, work)
    for count, expected in (3, 1), (4, 0):
        twice = [[7]] * 2
        state = State({"n": 0, "new": twice}, per_rank={"old": 0, "own": 8}, checkpoint=tmp_path)
        take_steps(state, count, work)
        assert (state.n, state.new, state.old, state.own) == (count, [[7], [7]], 1, 8)
        assert state.new[0] is state.new[1]
        found = warnings_in(caplog)
        assert len(found) == sum("has no state.new, state.own," in w for w in found) == expected


def test_a_file_without_notes_keeps_the_ties_that_its_values_allow(tmp_path, caplog):
    saved = {"tied": [[1], [1]], "cut": [[1], [2]], "w": np.ones(2), "grown": np.ones(2)}
    CheckpointStore(tmp_path).save(Snapshot(1, 0, saved, {}))
    fields = {"tied": [[0]] * 2, "cut": [[0]] * 2, "w": np.ones(3), "grown": np.ones(0)}
    state = take_steps(State(fields, checkpoint=tmp_path), 2)
    assert state.tied[0] is state.tied[1]
    assert state.cut == [[1], [2]]
    [warning] = warnings_in(caplog)
    assert "form: state.w is float64[3] here and float64[2] there." in warning


def sample_state(folder):
    return State({"w": None, "nest": None}, per_rank={"own": None}, checkpoint=folder)


def fill_sample(state, step):
    """What version_1_with_notes.safetensors holds. Neither may ever change."""
    state.w = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
    state.nest = [
        [n / 2 for n in range(1024)],
        tuple(map(np.int8, [1, 2] * 512)),
        {n: {"odd": n % 2 == 1} for n in range(1024)},
    ]
    state.own = state.nest[0]


def test_the_saved_sample_with_notes_resumes(tmp_path):
    sample = Path(__file__).parents[1] / "checkpoints" / "version_1_with_notes.safetensors"
    shutil.copy(sample, tmp_path / "step-0000000001-0000000000000001.safetensors")
    state = take_steps(sample_state(tmp_path), 1)
    expected = take_steps(sample_state(None), 1, fill_sample)
    assert (state.w.strides, state.w.tolist()) == ((32, 8, 96), expected.w.tolist())
    assert repr(state.nest) == repr(expected.nest)
    assert state.own is state.nest[0]


@pytest.mark.parametrize(
    ("before", "after", "is_told"), [(3, None, True), (None, 2, True), (2, None, False)]
)
def test_a_break_tells_of_the_steps_that_it_leaves_unsaved(
    tmp_path, caplog, before, after, is_told
):
    state = State({"n": 0}, checkpoint=tmp_path, save_every=2)
    with ParallelDevice() as device:
        for step in device.steps(state):
            if step.number == before:
                break
            with step:
                state.n += 1
            if step.number == after:
                break
    told = ["left after 3 steps, and only 2 are saved" in text for text in warnings_in(caplog)]
    assert told == [True] * is_told
