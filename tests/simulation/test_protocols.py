import math

import pytest

import paradev
from simulation import scenarios
from simulation.sweep import Scenario, one_death, two_deaths
from simulation.world import Freeze, Kill, Partition

pytestmark = [pytest.mark.simulation, pytest.mark.usefixtures("simulated")]

deaths = pytest.mark.parametrize(
    ("hosts", "plan", "stride"),
    [("aaa", one_death, 1), pytest.param("aabb", two_deaths, 5, marks=pytest.mark.slow)],
)


@deaths
def test_an_abort_gives_one_status_and_leaves_nothing_behind(hosts, plan, stride):
    Scenario(scenarios.abort_and_reset, scenarios.check_abort, hosts).sweep(plan, stride)


@deaths
def test_all_that_return_from_agree_and_shrink_have_the_same_answer(hosts, plan, stride):
    Scenario(scenarios.agree_and_shrink, scenarios.check_agreement, hosts).sweep(plan, stride)


@deaths
def test_a_step_commits_on_every_survivor_or_on_none(hosts, plan, stride):
    Scenario(scenarios.train, scenarios.check_steps, hosts).sweep(plan, stride)


def test_ranks_in_the_loop_follow_a_shrink_that_others_call_before_it():
    scenario = Scenario(scenarios.train_after_a_barrier, scenarios.check_steps, "aaaa")
    for seed in range(24):
        scenario.verify(seed, [Kill(seed % 4, 1 + seed // 4 % 2)])


@pytest.mark.parametrize(
    ("hosts", "spares", "plan", "stride"),
    [
        ("aaa", 1, one_death, 1),
        pytest.param("aaab", 1, two_deaths, 7, marks=pytest.mark.slow),
        pytest.param("aabab", 2, two_deaths, 5, marks=pytest.mark.slow),
    ],
)
def test_a_spare_takes_the_place_of_a_lost_rank(hosts, spares, plan, stride):
    Scenario(scenarios.train, scenarios.check_admission, hosts, spares).sweep(plan, stride)


@pytest.mark.slow
def test_the_initial_values_of_a_spare_never_become_the_state():
    scenario = Scenario(scenarios.train, scenarios.check_admission, "aaa", spares=1)
    endings = set()
    for seed in range(60):
        faults = [Kill(seed % 2, 14), Kill(1 - seed % 2, seed // 2, after_a_death=True)]
        spare = scenario.verify(seed, faults).processes[2]
        endings.add("data loss" if spare.error else "heir" if spare.noted("end") else "asleep")
    assert endings == {"data loss", "heir", "asleep"}


@pytest.mark.parametrize(("hosts", "spares"), [("aaa", 0), ("abc", 0), ("abcd", 1)])
def test_a_silent_rank_is_evicted_and_adds_nothing_when_it_wakes(hosts, spares):
    def plan(scenario, member, message, random):
        return [Freeze(member, message, random.choice([random.uniform(0.5, 4), 10]))]

    Scenario(scenarios.train, scenarios.check_eviction, hosts, spares, timeout=1).sweep(plan, 7)


@pytest.mark.parametrize(
    ("hosts", "side"), [("abb", (0,)), pytest.param("aabb", (0, 1), marks=pytest.mark.slow)]
)
def test_the_two_sides_of_a_partition_never_both_commit(hosts, side):
    def plan(scenario, member, message, random):
        return [Partition(member, message, side, random.choice([random.uniform(1, 4), math.inf]))]

    Scenario(scenarios.train, scenarios.check_partition, hosts, timeout=1).sweep(plan, stride=5)


def test_a_rank_that_has_left_and_dies_before_its_data_arrives_is_unavailable():
    def script(device, process):
        try:
            device.barrier()
        except paradev.UnavailableError as error:
            process.note("blamed", error.ranks)

    scenario = Scenario(script, scenarios.check_only_deaths_cost_ranks, "aaa")
    # The leader answers its two followers, and tells one of them that it leaves.
    worlds = [scenario.verify(seed, [Kill(0, 3)]) for seed in range(20)]
    assert {blame for w in worlds for p in w.processes for (blame,) in p.noted("blamed")} == {(0,)}


def test_a_seed_replays_a_run_exactly():
    def trace(seed):
        scenario = Scenario(scenarios.train, scenarios.check_admission, "aaab", spares=1)
        world = scenario.run(seed, [Kill(0, 15), Kill(1, 6, after_a_death=True)])
        return world.now, [(p.fate, p.sent, p.notes) for p in world.processes]

    assert trace(1) == trace(1) != trace(3)


@pytest.mark.parametrize(
    ("script", "check", "hosts", "spares", "plan"),
    [
        (scenarios.abort_and_reset, scenarios.check_abort, "abab", 0, two_deaths),
        (scenarios.agree_and_shrink, scenarios.check_agreement, "abcab", 0, two_deaths),
        (scenarios.train, scenarios.check_steps, "aabb", 0, one_death),
        (scenarios.train, scenarios.check_admission, "abab", 1, one_death),
    ],
)
@pytest.mark.slow
def test_the_protocols_hold_with_shared_memory_on_several_hosts(script, check, hosts, spares, plan):
    Scenario(script, check, hosts, spares, transport="auto").sweep(plan, stride=9)


def test_a_rank_that_misses_the_end_of_an_agreement_learns_it_from_peers_that_went_on():
    def script(device, process):
        for _ in range(2):
            process.note("answer", device.agree(True))

    def check(world):
        for process in world.processes:
            is_silent = any(fault.member == process.member for fault in world.faults)
            is_told = is_silent and isinstance(process.error, paradev.AbortedError)
            assert is_told or process.noted("answer") == [(True,)] * 2

    Scenario(script, check, "abc", timeout=1).sweep(lambda _, *place: [Freeze(*place[:2], 10)])
