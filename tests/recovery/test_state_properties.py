"""Whatever a State holds, and whatever steps do to it, no recovery changes how it behaves."""

import contextlib
import copy
import json
import types

import pytest
import threadpoolctl
from jobs import start_program
from recovery import random_states
from recovery.random_states import Trial

import paradev

STEPS = 8
SEEDS = range(40)
QUICK_SEEDS = 5


class Mishap(Exception):
    pass


def run(trial, count=STEPS, *, fails=False, **options):
    """The State after each step, on a device of one. If it `fails`, each is undone once first."""
    history, failed = {}, set()
    with paradev.ParallelDevice() as device:
        state = trial.make_state(**options)
        while state.committed_steps < count:
            with contextlib.suppress(Mishap):
                for step in device.steps(state, count):
                    with step:
                        trial.take_step(device, state, step)
                        if fails and step.number not in failed:
                            failed.add(step.number)
                            raise Mishap
                    history[step.number] = json.loads(json.dumps(trial.describe(state)))
    return history


def each_trial(test):
    slow, torch = pytest.mark.slow, pytest.mark.torch
    cases = [pytest.param(seed, False, marks=[slow] * (seed >= QUICK_SEEDS)) for seed in SEEDS]
    cases += [pytest.param(0, True, marks=torch), pytest.param(1, True, marks=[torch, slow])]
    return pytest.mark.parametrize(("seed", "with_torch"), cases)(test)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_clean_run_is_plain_numpy(seed):
    trial = Trial(seed, 3, member=0, with_views=False)
    trial.per_rank = {}
    plain = types.SimpleNamespace(**{name: copy.deepcopy(v) for name, v in trial.fields.items()})
    with paradev.ParallelDevice() as device:
        state = trial.make_state()
        for step in device.steps(state, STEPS):
            with step:
                trial.change_nests(state, step.number)
            trial.change_nests(plain, step.number)
            assert trial.describe(state) == trial.describe(plain)


@each_trial
def test_a_rollback_changes_nothing(seed, with_torch):
    def trial():
        return Trial(seed, 3, member=0, with_torch=with_torch)

    assert run(trial(), fails=True) == run(trial())


@each_trial
def test_a_resume_changes_nothing(tmp_path, seed, with_torch):
    def trial():
        return Trial(seed, 3, member=0, with_torch=with_torch)

    resumed = {}
    for count in 1 + seed % 3, 5, STEPS:
        resumed |= run(trial(), count, checkpoint=tmp_path)
    assert resumed == run(trial())


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "with_torch"),
    [(100, False), (101, False), pytest.param(102, True, marks=pytest.mark.torch)],
)
def test_kills_a_spare_and_a_resume_on_other_ranks_change_nothing(tmp_path, seed, with_torch):
    def launch(ranks, *flags, count, deaths):
        arguments = {"seed": seed, "fields": 12, "with_torch": with_torch, "checkpoint": "run"}
        arguments |= {"count": count, "deaths": deaths}
        program = [random_states.__file__, json.dumps(arguments)]
        env = {"OMP_NUM_THREADS": 1, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
        with start_program(tmp_path, program, ranks, env=env, options=flags) as job:
            result = job.finish()
        assert result.code == 0, result

    # The spare is left as the only holder, so what is resumed is the copy that it was given.
    launch(2, "--spares=1", count=6, deaths={0: 2, 1: 4})
    launch(3, count=STEPS, deaths={})

    steps_by_member = {0: [0, 1, 6, 7], 1: [0, 1, 2, 3, 6, 7], 2: [2, 3, 4, 5, 6, 7]}
    for member, numbers in steps_by_member.items():
        trial = Trial(seed, 12, member=member, with_torch=with_torch)
        with threadpoolctl.threadpool_limits(1):  # As the ranks had, since it changes torch's sums.
            clean = run(trial)
        for number in numbers:
            found = json.loads((tmp_path / f"member-{member}-step-{number}.json").read_text())
            if member == 2 or number >= 6:  # Its own values did not see the earlier steps.
                del found["own0"], clean[number]["own0"]
            assert found == clean[number], (member, number)
