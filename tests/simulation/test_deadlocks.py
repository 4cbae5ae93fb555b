"""The proof of deadlock accuses every cycle, and nothing else."""

import itertools
import random
import re
from collections import Counter

import pytest

import paradev
from paradev.collectives.failures import deadlocks, proof
from simulation.programs import (
    LONGEST_FAULT,
    OWN_TIMEOUT,
    Op,
    Oracle,
    Program,
    random_program,
    script_of,
    three_devices,
)
from simulation.sweep import ROUNDS, Scenario, Violation
from simulation.world import Freeze, Kill, Lag, Partition

pytestmark = [pytest.mark.simulation, pytest.mark.usefixtures("simulated")]

TIMEOUT, PROMPT_SECONDS = 60.0, 6.0
PLACEMENTS = [("aa", "auto"), ("aaa", "mpi"), ("aaaa", "auto"), ("abc", "mpi"), ("aabba", "auto")]


def verify_program(program, hosts, seed=0, faults=(), transport="mpi"):
    oracle = Oracle(program)

    def check(world):
        processes = world.processes
        accusations = [found for process in processes for found in process.noted("deadlock")]
        for accused, when in accusations:
            assert accused, "an accusation names nobody"
            assert accused <= oracle.stuck, "a false accusation"
            for member in accused:
                index, since = processes[member].noted("entered")[-1]
                assert index == oracle.at[member], "a false accusation"
                assert since < when, "a false accusation"
                assert oracle.is_on_a_cycle(member), "a bystander was accused"
        assert world.now < TIMEOUT, "a missed deadlock"
        assert all(isinstance(p.error, paradev.StatusError | None) for p in processes), "a crash"
        if any(process.fate == "killed" for process in processes):
            return
        if not oracle.blocked:
            assert all(process.fate == "finished" for process in processes), "a sound run failed"
        if oracle.stuck:
            assert accusations, "a missed deadlock"
            formed = max(process.noted("entered")[-1][1] for process in processes)
            delay = min(when for _, when in accusations) - formed
            excused = sum(getattr(fault, "seconds", 0) for fault in faults)
            assert delay < PROMPT_SECONDS + excused, "a late proof"

    scenario = Scenario(script_of(program), check, hosts, timeout=TIMEOUT, transport=transport)
    scenario.verify(seed, faults)
    return "deadlock" if oracle.stuck else "deadline" if oracle.blocked else "sound"


def random_faults(draw, size):
    member, peer = draw.sample(range(size), 2)
    message, seconds = draw.randrange(draw.choice([3, 16])), draw.uniform(1, LONGEST_FAULT)
    return draw.choice(
        [
            [],
            [Kill(member, message)],
            [Freeze(member, message, seconds)],
            [Lag(member, message, peer, seconds)],
            [Partition(member, message, (peer,), seconds)],
        ]
    )


def verify_random_programs(seeds):
    endings = Counter()
    for seed in seeds:
        hosts, transport = PLACEMENTS[seed % len(PLACEMENTS)]
        faults = random_faults(random.Random(-seed), len(hosts))
        program = random_program(seed, len(hosts))
        endings[verify_program(program, hosts, seed, faults, transport)] += 1
    return endings


@pytest.mark.parametrize(
    "seeds", [range(50), pytest.param(range(50, 50 + 150 * ROUNDS), marks=pytest.mark.slow)]
)
def test_random_programs_deadlock_exactly_where_the_oracle_says(seeds):
    endings = verify_random_programs(seeds)
    assert min(endings["deadlock"], endings["sound"]) > len(seeds) / 4


def program_of(*ops):
    return Program([[*own, Op("all_reduce")] for own in ops], [0] * len(ops))


def verify_a_message_under_way():
    """Rank 0 hears from both ends, while their own link is slow."""
    ask = [Op("send", dest=2), Op("recv", source=2)]
    answer = [Op("recv", source=1), Op("send", dest=1)]
    verify_program(program_of([], ask, answer), "abc", faults=[Lag(1, 0, 2, 8)])


def verify_any_source_with_a_slow_one():
    master = [Op("recv_any", name="any"), Op("send", dest=1)]
    slow = [Op("work", seconds=8), Op("send", dest=0, name="any")]
    verify_program(program_of(master, [Op("recv", source=0)], slow), "aaa")


def verify_a_cycle_with_its_own_timeout():
    timed = Op("recv", source=1, timeout=OWN_TIMEOUT)
    verify_program(program_of([timed], [Op("recv", source=0)]), "aa")


def verify_a_cycle_through_three_devices():
    ops = [Op("all_reduce", "part")], [Op("recv", "twin", source=2)], [Op("recv", source=0)]
    verify_program(program_of(*ops)._replace(colors=[0, 0, 1]), "aab", transport="auto")


def verify_waits_that_a_signal_ends():
    """Ranks 1 and 2 never wait at once, but a late answer makes it seem so to rank 0."""

    def script(device, process):
        def interrupt():
            raise KeyboardInterrupt

        if device.rank == 1:
            process.later(1.3, interrupt)
            with pytest.raises(KeyboardInterrupt):
                device.recv(2)
            process.work(6)
            device.send("late", 2)
        if device.rank == 2:
            process.work(1.5)
            device.recv(1)
        device.barrier()

    def check(world):
        assert all(process.fate == "finished" for process in world.processes), "a false accusation"

    Scenario(script, check, "aaa", timeout=TIMEOUT).verify(0, [Lag(1, 0, 0, 3)])


def _ignore_counts(monkeypatch):
    monkeypatch.setattr(deadlocks, "Standing", lambda reached, sent: proof.Standing(reached, {}))


def _heed_only_the_sources_that_answer(monkeypatch):
    def knots(witnesses):
        def narrowed(said):
            arrived = said.wait.arrived
            heard = arrived and {peer: n for peer, n in arrived.items() if peer in witnesses}
            return said._replace(wait=said.wait._replace(arrived=heard))

        return proof.knots({peer: narrowed(said) for peer, said in witnesses.items()})

    monkeypatch.setattr(deadlocks, "knots", knots)


def _ignore_timeouts(monkeypatch):
    monkeypatch.setattr(deadlocks.Waits, "_is_open_ended", lambda waits, timeout: True)


def _see_only_one_device(monkeypatch):
    def knots(witnesses):
        def narrowed(said):
            return said._replace(standings={said.wait.scope: said.standings[said.wait.scope]})

        return proof.knots({peer: narrowed(said) for peer, said in witnesses.items()})

    monkeypatch.setattr(deadlocks, "knots", knots)


def _ask_only_once(monkeypatch):
    def next_round(inquiry, now, peers, real=proof.Inquiry.next_round):
        inquiry._earlier = inquiry._latest
        return real(inquiry, now, peers)

    monkeypatch.setattr(proof.Inquiry, "next_round", next_round)


@pytest.mark.parametrize(
    ("verify", "sabotage", "complaint"),
    [
        (verify_a_message_under_way, _ignore_counts, "a false accusation"),
        (verify_any_source_with_a_slow_one, _heed_only_the_sources_that_answer, "a false acc"),
        (verify_a_cycle_with_its_own_timeout, _ignore_timeouts, "a false accusation"),
        (verify_waits_that_a_signal_ends, _ask_only_once, "a false accusation"),
        (verify_a_cycle_through_three_devices, _see_only_one_device, "a missed deadlock"),
    ],
)
def test_each_rule_holds_and_is_missed_when_it_is_broken(verify, sabotage, complaint, monkeypatch):
    verify()
    sabotage(monkeypatch)
    with pytest.raises(Violation, match=f"^{complaint}"):
        verify()


def run(script, hosts, faults=(), transport="mpi"):
    def check(world):
        assert all(process.fate == "finished" for process in world.processes)

    return Scenario(script, check, hosts, timeout=TIMEOUT, transport=transport).verify(0, faults)


def deadlock_in(call, *arguments):
    with pytest.raises(paradev.DeadlineExceededError, match=r"^deadlock") as caught:
        call(*arguments)
    return caught.value


@pytest.mark.parametrize("stopped_at", [0, 1, 5, 9])
def test_a_cycle_is_proved_though_the_rank_that_asks_has_stopped(stopped_at):
    def script(device, process):
        if device.rank == 0:
            deadlock_in(device.recv, 1)
        else:
            process.note("error", deadlock_in(device.recv, 3 - device.rank), process.world.now)
        device.reset_collectives()
        assert device.all_reduce(1) == 3

    world = run(script, "abc", [Freeze(0, stopped_at, 20)])
    for process in world.processes[1:]:
        [(error, when)] = process.noted("error")
        assert error.ranks == (1, 2)
        assert when < PROMPT_SECONDS


@pytest.mark.parametrize("outsider", [0, 2])
def test_a_cycle_aborts_only_its_own_devices(outsider):
    def script(device, process):
        with three_devices(device, process, [m == outsider for m in range(3)]) as devices:
            if device.rank != outsider:
                part = devices["part"]
                assert deadlock_in(part.recv, 1 - part.rank).ranks == (0, 1)
                part.reset_collectives()
            assert device.all_reduce(1) == 3

    run(script, "aab", transport="auto")


def test_resets_in_different_orders_are_a_deadlock_too():
    def script(device, process):
        both = [device, device.split(0)]
        error = deadlock_in(both[device.rank].reset_collectives)
        assert error.message.count("reset_collectives on a device of members 0, 1 waits") == 2
        deadlock_in(both[1 - device.rank].reset_collectives)
        for each in both:
            each.reset_collectives()
            assert each.all_reduce(1) == 2

    run(script, "aa")


def test_a_rank_that_waits_to_report_a_bad_argument_is_part_of_a_cycle():
    def script(device, process):
        if device.rank:
            assert "broadcast #1 waits for rank 1" in deadlock_in(device.recv, 0).message
        else:
            with pytest.raises(paradev.InvalidArgumentError, match="root"):
                device.broadcast(1, root=5)

    assert run(script, "aa").now < PROMPT_SECONDS


@pytest.mark.parametrize("is_on_the_device", [True, False])
def test_a_deadlock_ends_a_loop_without_a_retry_or_an_eviction(is_on_the_device):
    def script(device, process):
        def loop(stuck):
            for step in device.steps(paradev.State({"x": 0}), 2):
                with step:
                    process.note("try")
                    try:
                        if device.rank < 2:
                            stuck.recv(1 - device.rank)
                    finally:
                        process.work(3 * (device.rank == 1))  # A late rank would be evicted now.

        with three_devices(device, process, [0] * 3) as devices:
            with pytest.raises(paradev.DeadlineExceededError, match="deadlock: "):
                loop(devices["world" if is_on_the_device else "twin"])
            assert len(process.noted("try")) == 1
            assert device.all_reduce(1) == 3

    run(script, "aaa")


def test_a_cycle_that_another_thread_could_end_gets_one_warning(caplog):
    def script(device, process):
        for _ in range(2):
            if device.rank:
                process.other_threads = ["feeder"]
                process.later(5, lambda: device.send("food", 0))
            device.recv(1 - device.rank)
            if not device.rank:
                device.send("thanks", 1)

    run(script, "ab")
    [warning] = caplog.messages
    assert re.match(r"paradev: possible deadlock.*\n  rank 0  recv from rank 1 waits", warning)
    assert warning.endswith('on rank 1 the thread "feeder" has used a device.')


@pytest.mark.parametrize(
    ("size", "seconds"), [(16, 6), pytest.param(64, 4, marks=pytest.mark.slow)]
)
def test_ranks_that_wait_for_a_slow_one_send_a_few_messages_each(size, seconds):
    def script(device, process):
        process.traffic.clear()
        if device.rank == size // 2:
            process.work(seconds)
            process.note("sent", [list(each.traffic) for each in process.world.processes])
            for rank in range(size):
                device.send("go", rank)
        device.recv(size // 2)

    [(sent,)] = run(script, "a" * size).processes[size // 2].noted("sent")
    receivers = [peer for peer, _ in itertools.chain(*sent)]
    assert size < len(receivers) <= 2 * size * (seconds + 1)
    assert receivers.count(size // 2) == 1
