"""`device.map` with a fault at each message. "auto" on one host draws tickets, and "mpi" deals."""

import math
import random
from collections import Counter

import pytest

import paradev
from simulation import scenarios
from simulation.sweep import Scenario, one_death, two_deaths
from simulation.world import Freeze, Partition

pytestmark = [pytest.mark.simulation, pytest.mark.usefixtures("simulated")]

COUNT = 6


def mapping(count=COUNT, bad=None, fatal=None, retries=9):
    """Each result says who made it, so that ranks would differ if they kept different attempts."""

    def script(device, process):
        def function(item):
            process.note("began", item)
            process.work(random.Random(item).choice([1e-4, 1e-4, 1e-3, 2e-2]))
            if item == fatal:
                process.die("killed")
                process.work(1)
            if item == bad:
                raise ValueError(item)
            return item * item, device.member

        try:
            process.note("end", device.map(function, range(count), retries=retries))
        except (ValueError, paradev.UnavailableError) as error:
            process.note("end", repr(error))

    return script


def check_results(world, count=COUNT):
    scenarios.check_all_alike(world, "end")
    runs = Counter(item for process in world.processes for (item,) in process.noted("began"))
    by_survivors = Counter(item for p in scenarios.survivors(world) for (item,) in p.noted("began"))
    assert max(by_survivors.values(), default=1) == 1, "an item ran again, though its rank lived"
    for process in scenarios.survivors(world):
        ((results,),) = process.noted("end")
        assert [square for square, _ in results] == [n * n for n in range(count)], "wrong results"
        assert len(runs) == count


def check_map(world, count=COUNT):
    scenarios.check_only_deaths_cost_ranks(world)
    check_results(world, count)


@pytest.mark.parametrize(
    ("hosts", "transport", "plan", "stride"),
    [
        ("aaa", "mpi", one_death, 1),
        ("aaa", "auto", one_death, 1),
        pytest.param("aabb", "auto", two_deaths, 7, marks=pytest.mark.slow),
        pytest.param("aaaa", "auto", two_deaths, 3, marks=pytest.mark.slow),
    ],
    ids=["dealt", "tickets", "hosts", "tickets-twice"],
)
def test_survivors_get_the_same_results_and_repeat_only_lost_items(hosts, transport, plan, stride):
    Scenario(mapping(), check_map, hosts, transport=transport).sweep(plan, stride)


@pytest.mark.slow
def test_hands_of_several_items_are_dealt_and_recalled_through_a_death():
    Scenario(mapping(40), lambda world: check_map(world, 40), "aaa").sweep(one_death, 11)


@pytest.mark.slow
def test_an_exception_reaches_every_survivor():
    def check(world):
        scenarios.check_only_deaths_cost_ranks(world)
        for process in scenarios.survivors(world):
            assert process.noted("end") == [("ValueError(4)",)]

    Scenario(mapping(bad=4), check, "aaa").sweep(one_death, 3)


@pytest.mark.parametrize("retries", [0, 2])
def test_an_item_costs_one_rank_more_than_it_has_retries(retries):
    def check(world):
        assert len(scenarios.lost(world)) == retries + 1
        for process in scenarios.survivors(world):
            assert "item 2 (2) has used up" in process.noted("end")[0][0]

    for seed in range(3):
        Scenario(mapping(fatal=2, retries=retries), check, "aaaa", transport="auto").verify(seed)


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "transport"), [("aaa", "auto"), ("abc", "mpi")])
def test_a_frozen_rank_is_evicted_and_the_others_finish(hosts, transport):
    def plan(scenario, member, message, random):
        return [Freeze(member, message, random.choice([random.uniform(0.5, 4), 10]))]

    def check(world):
        check_results(world)
        frozen = {fault.member for fault in world.faults}
        assert scenarios.lost(world) <= frozen, "a rank that was not frozen is lost"
        assert all(process.fate != "hung" for process in world.processes)

    Scenario(mapping(), check, hosts, timeout=1, transport=transport).sweep(plan, 7)


@pytest.mark.slow
def test_the_majority_finishes_when_rank_0_is_cut_off():
    def plan(scenario, member, message, random):
        return [Partition(member, message, (0,), random.choice([random.uniform(1, 4), math.inf]))]

    def check(world):
        ends = [process.noted("end") for process in world.processes[1:]]
        assert ends[0] == ends[1]
        assert [square for square, _ in ends[0][0][0]] == [n * n for n in range(COUNT)]

    Scenario(mapping(), check, "abb", timeout=1).sweep(plan, 7)
