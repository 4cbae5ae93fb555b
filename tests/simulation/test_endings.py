"""Whatever strikes between the opening and the exit, every rank ends, and none is wrongly left."""

import math

import numpy as np
import pytest

from paradev import StatusError
from paradev.collectives.letters import Inbox
from paradev.process import clock
from paradev.transport import lifetime
from simulation.lives import Alarm, Shortage, Signal, Suspension, WholeLives
from simulation.network import Wire
from simulation.sweep import Scenario, Violation
from simulation.world import Freeze, Kill, Partition

pytestmark = [pytest.mark.simulation, pytest.mark.usefixtures("simulated")]

LENGTHS = 1, 9000, 2
WORK_SECONDS, FREEZE_SECONDS, ENDING_SECONDS = 8, 60, 40


@pytest.fixture(autouse=True)
def _short_grace(monkeypatch):
    monkeypatch.setenv("PARADEV_GRACE", "2")


def exchange_and_work(device, process):
    right, left = (device.rank + 1) % device.size, (device.rank - 1) % device.size
    for length in LENGTHS:
        device.send(np.arange(length) + device.rank, right)
    process.note("sent", process.sent)
    received = []
    while len(received) < len(LENGTHS):
        try:
            received.append(device.recv(left))
        except (Alarm, KeyboardInterrupt):
            process.note("caught")
        else:
            process.note("right", np.array_equal(received[-1] - left, range(len(received[-1]))))
    process.note("right", tuple(map(len, received)) == LENGTHS)
    total = device.all_reduce(np.arange(9000) * (device.rank + 1))
    process.note("right", np.array_equal(total, np.arange(9000) * 6))
    device.close()
    if device.member == 1:
        process.hold_the_gil(WORK_SECONDS)


def check(world):
    fault = world.faults[0] if world.faults else None
    is_caught = any(process.noted("caught") for process in world.processes)
    is_harmless = is_caught or isinstance(fault, Suspension | None)
    expected = StatusError | Alarm | KeyboardInterrupt | MemoryError | None
    for process in world.processes:
        who = f"member {process.member}"
        is_frozen = isinstance(fault, Freeze) and fault.member == process.member
        assert process.fate != "hung", f"{who} hung"
        assert process.ended_at < ENDING_SECONDS + is_frozen * FREEZE_SECONDS, f"{who} ended late"
        assert isinstance(process.error, expected), f"{who} crashed"
        assert all(is_right for (is_right,) in process.noted("right")), f"{who} got wrong data"
        assert process.fate == "finished" or not is_harmless, f"{who} failed for no reason"
        if not isinstance(fault, Partition) and not is_frozen:
            frozen = {fault.member} if isinstance(fault, Freeze) else set()
            assert process.hub.silent <= frozen, f"{who} gave up on a rank that was running"


SCENARIO = Scenario(exchange_and_work, check, "aab", timeout=2, world_type=WholeLives)

PLANS = {
    "kill": lambda member, message, random: Kill(member, message),
    "freeze": lambda member, message, random: Freeze(member, message, FREEZE_SECONDS),
    "cut": lambda member, message, random: Partition(member, message, (2,), math.inf),
    "suspension": lambda member, message, random: Suspension(member, message, 20),
    "shortage": lambda member, message, random: Shortage(member, message),
    "signal": lambda member, message, random: Signal(
        member, message, random.randrange(150), random.choice([Alarm, KeyboardInterrupt])
    ),
}


def sweep(kind, stride=1):
    SCENARIO.sweep(lambda scenario, *place: [PLANS[kind](*place)], stride)


@pytest.mark.parametrize("kind", PLANS)
@pytest.mark.slow
def test_every_rank_ends(kind):
    sweep(kind, stride=1 if kind == "signal" else 3)


def interrupt_receives():
    [(sent,)] = SCENARIO.verify(0).processes[0].noted("sent")
    worlds = [SCENARIO.verify(0, [Signal(0, sent - 1, calls, Alarm)]) for calls in range(0, 240, 9)]
    assert sum(bool(world.processes[0].noted("caught")) for world in worlds) > 10


def test_a_receive_can_be_interrupted_anywhere_and_repeated():
    interrupt_receives()


def test_an_interrupted_receive_that_loses_its_message_is_caught(monkeypatch):
    monkeypatch.setattr(Inbox, "put_back", lambda *message: None)
    with pytest.raises(Violation, match=r"^member \d (got wrong data|failed for no)"):
        interrupt_receives()


@pytest.mark.parametrize(
    ("owner", "name", "flaw", "kind", "complaint"),
    [
        (lifetime._Vigil, "_is_silent", lambda vigil, peer: False, "cut", "hung"),
        (Wire, "answer_pings", lambda wire, tag: None, "kill", "(gave up on|failed for no)"),
        (clock, "_LONGEST_TICK_SECONDS", math.inf, "suspension", "(gave up on|failed for no)"),
    ],
    ids=["no deadline at exit", "no pulse", "a clock that never stops"],
)
def test_sabotage_is_caught(monkeypatch, owner, name, flaw, kind, complaint):
    monkeypatch.setattr(owner, name, flaw)
    with pytest.raises(Violation, match=rf"^member \d {complaint}"):
        sweep(kind)
