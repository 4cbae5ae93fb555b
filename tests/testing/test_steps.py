"""The tools, used on the runtime's own recovery."""

import pytest
from jobs import MPI, run_script

import paradev
from paradev.testing import sweep, sweeps

pytestmark = [
    pytest.mark.job,
    pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI 5 survives a kill"),
]


def train(device, count=2, deadline_at=None):
    """`deadline_at` is the step and the number of ranks that get a short deadline."""
    state = paradev.State({"total": 0})
    for step in device.steps(state, count=count):
        with step:
            timeout = 2 if (step.number, device.size) == deadline_at else None
            state.total = state.total + device.all_reduce(step.number + 5, "max", timeout=timeout)
    return state.total


@pytest.mark.slow
@pytest.mark.ranks(4, faults=["kill:rank=0,step=1", "crash:rank=2,recovery=1"])
def test_faults_find_their_members_at_a_step_and_in_a_recovery(device):
    assert train(device) == 11
    assert device.all_gather(device.member).tolist() == [1, 3]


@pytest.mark.ranks(2, faults=["raise:rank=1,step=1"])
def test_an_injected_exception_is_raised_on_every_rank(device):
    with pytest.raises(Exception, match="injected fault raise:rank=1,step=1"):
        train(device)


@pytest.mark.slow
@pytest.mark.ranks(3, faults=["freeze:rank=1,step=1"])
def test_a_frozen_rank_is_a_planned_loss(device):
    assert (train(device, deadline_at=(1, 3)), device.size) == (11, 2)


@pytest.mark.slow
def test_steps_pass_a_sweep():
    assert len(sweep(lambda device: train(device, 1), 2)) >= 2


@pytest.mark.slow
def test_a_spare_takes_the_place_of_a_killed_rank(tmp_path):
    source = """
        import paradev
        with paradev.ParallelDevice() as device:
            state = paradev.State({"total": 0})
            for step in device.steps(state, count=10**9):
                with step:
                    if 2 in device.all_gather(device.member):
                        step.stop()
            print("member", device.member, "of", device.size)
    """
    options = ["--spares", 1, "--fault", "kill:rank=0,step=1"]
    result = run_script(tmp_path, source, 2, options=options)
    assert result.code == 0, result
    assert sorted(result.stdout.splitlines()) == ["[1] member 1 of 2", "[2] member 2 of 2"]


@pytest.mark.slow
@pytest.mark.ranks(2, spares=2, faults=["kill:rank=0,step=1"])
def test_a_spare_that_joins_finishes_the_test_and_an_idle_one_is_excused(device):
    state = paradev.State({})
    for step in device.steps(state, min_ranks=2):
        with step:
            if step.number == 2:
                step.stop()
    assert device.size == 2
    assert 0 not in device.all_gather(device.member)


def grow(device, count=4):
    state = paradev.State({"counts": paradev.Blocks(3, lambda key: key)}, safe_every=2)
    for step in device.steps(state, count=count):
        with step:
            for key in state.counts:
                state.counts[key] = 3 * state.counts[key] + step.number
            total = step.sum(lambda key: state.counts[key], state.counts)
    return total


@pytest.mark.slow
@pytest.mark.ranks(
    5,
    faults=[
        "kill:rank=4,safe_point=2",
        "kill:rank=3,redistribution=1,midway",
        "kill:rank=0,step=3",
        "delay:rank=1,step=2,seconds=0.01",
        "kill:rank=2,safe_point=3,midway",
    ],
)
def test_faults_strike_in_safe_points_and_redistributions(device):
    assert grow(device) == sum(81 * key + 18 for key in range(3))


@pytest.mark.slow
def test_a_sweep_kills_a_second_rank_while_blocks_are_dealt_again(monkeypatch):
    def few_kills(result, moments):  # All of them would take minutes.
        return all_kills(result, moments)[-1:]

    all_kills = sweeps._kills
    monkeypatch.setattr(sweeps, "_kills", few_kills)
    assert list(map(str, sweep(lambda device: grow(device, 2), 3))) == [
        "kill:rank=2,safe_point=2,midway",
        "kill:rank=1,redistribution=1,midway",
    ]
