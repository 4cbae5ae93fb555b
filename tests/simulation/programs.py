"""Random programs, and an oracle that says without the runtime whether each one deadlocks."""

import contextlib
import itertools
import random
from collections import Counter
from typing import NamedTuple

import numpy as np

import paradev

LONGEST_FAULT = 6.0
OWN_TIMEOUT = 20.0
"""Long enough for the longest program, so that it passes only where a call can never end."""


class Op(NamedTuple):
    """Peers are members. A `recv_any` has a name to itself, so its choice changes nothing later."""

    kind: str
    device: str = "world"
    dest: int | None = None
    source: int | None = None
    name: str | None = None
    timeout: float | None = None
    seconds: float = 0.0


class Program(NamedTuple):
    ops: list[list[Op]]
    colors: list[int]
    """Of the device "part", whose ranks are in reverse order. "twin" is opened apart."""

    def members(self, device, member):
        everyone = range(len(self.ops))
        if device != "part":
            return list(everyone)
        return [other for other in reversed(everyone) if self.colors[other] == self.colors[member]]


def random_program(seed, size):
    """Makes a sound program from one order of events for all, and then may spoil it."""
    draw = random.Random(seed)
    program = Program([[] for _ in range(size)], [draw.randrange(2) for _ in range(size)])
    devices = draw.choice([["world", "part", "twin"], ["world", "part"], ["part"]])
    for _ in range(draw.randint(2, 7)):
        _add_event(program, draw.choice(devices), draw)
    for _ in range(draw.choice([0, 1, 2, 4])):
        if ops := draw.choice(program.ops):
            moved = ops.pop(draw.randrange(len(ops)))
            if draw.random() < 0.7:
                ops.insert(draw.randint(0, len(ops)), moved)
    for _ in range(draw.choice([0, 1, 2])):
        ops = draw.choice(program.ops)
        ops.insert(draw.randint(0, len(ops)), Op("work", seconds=draw.uniform(0, 4)))
    for ops in program.ops:  # No rank leaves while another is stuck.
        ops.append(Op("all_reduce"))
    return program


def _add_event(program, device, draw):
    member = draw.randrange(len(program.ops))
    members, name = program.members(device, member), draw.choice([None, None, "x"])
    kind = draw.choice(["recv", "recv", "recv_any", "send_recv", "all_reduce"])
    other, timeout = draw.choice(members), OWN_TIMEOUT if draw.random() < 0.1 else None
    if kind == "recv":
        program.ops[other].append(Op("send", device, dest=member, name=name))
        program.ops[member].append(Op(kind, device, source=other, name=name, timeout=timeout))
    elif kind == "recv_any":
        program.ops[other].append(Op("send", device, dest=member, name="any"))
        program.ops[member].append(Op(kind, device, name="any", timeout=timeout))
    else:
        for at, each in enumerate(members):
            ring = members[(at + 1) % len(members)], members[at - 1]
            op = Op(kind, device, *ring, name) if kind == "send_recv" else Op(kind, device)
            program.ops[each].append(op)


class Oracle:
    """Runs a program as far as it goes, and looks for a deadlock by trying every set of ranks."""

    def __init__(self, program):
        self._program, self._mail, self._entered = program, Counter(), Counter()
        self.at = [-1] * len(program.ops)
        """The index of the op that each member never gets out of, or else the number of its ops."""
        while movers := [m for m in range(len(self.at)) if self._can_go_on(m)]:
            self._go_on(movers[0])
        self.blocked = [m for m, ops in enumerate(program.ops) if self.at[m] < len(ops)]
        patient = [m for m in self.blocked if self._op(m).timeout is None]
        sets = (itertools.combinations(patient, n + 1) for n in range(len(patient)))
        closed = [set(s) for s in itertools.chain(*sets) if all(self._is_held(m, s) for m in s)]
        self.stuck = set().union(*closed)

    def is_on_a_cycle(self, member):
        reached = set()
        for _ in self.at:
            reached |= {n for m in {member, *reached} for n in self._needs(m) & self.stuck}
        return member in reached

    def _op(self, member):
        return self._program.ops[member][self.at[member]]

    def _is_held(self, member, by):
        needs = self._needs(member)
        return needs.issubset(by) if self._op(member).kind == "recv_any" else needs & set(by)

    def _needs(self, member):
        op = self._op(member)
        members = self._program.members(op.device, member)
        if op.kind == "all_reduce":
            own = self._entered[op.device, member]
            return {other for other in members if self._entered[op.device, other] < own}
        return set(members) if op.kind == "recv_any" else {op.source}

    def _letter_for(self, member):
        op = self._op(member)
        keys = [(op.device, source, member, op.name) for source in self._needs(member)]
        return next((key for key in keys if self._mail[key]), None)

    def _can_go_on(self, member):
        if self.at[member] in (-1, len(self._program.ops[member])):
            return self.at[member] == -1
        kind = self._op(member).kind
        if "recv" in kind:
            return self._letter_for(member)
        return kind != "all_reduce" or not self._needs(member)

    def _go_on(self, member):
        if self.at[member] >= 0 and "recv" in self._op(member).kind:
            self._mail[self._letter_for(member)] -= 1
        self.at[member] += 1
        if self.at[member] < len(self._program.ops[member]):
            op = self._op(member)
            self._entered[op.device, member] += op.kind == "all_reduce"
            if op.dest is not None:
                self._mail[op.device, member, op.dest, op.name] += 1


@contextlib.contextmanager
def three_devices(device, process, colors):
    """Gives the devices by name. Faults wait until all are open."""
    process.hold_faults()
    part = device.split(colors[device.member], key=-device.member)
    world = process.world
    with paradev.ParallelDevice(
        process.hub, transport=world.transport, timeout=world.timeout
    ) as twin:
        yield {"world": device, "part": part, "twin": twin}


def script_of(program):
    def script(device, process):
        with three_devices(device, process, program.colors) as devices:
            for index, op in enumerate(program.ops[process.member]):
                process.note("entered", index, process.world.now)
                members = program.members(op.device, process.member)
                try:
                    _perform(op, devices[op.device], members, process)
                except paradev.DeadlineExceededError as error:
                    kind = "deadlock" if error.message.startswith("deadlock") else "deadline"
                    process.note(kind, {members[rank] for rank in error.ranks}, process.world.now)
                    raise
        process.work(LONGEST_FAULT)  # A simulated rank waits at its exit for only a second.

    return script


def _perform(op, device, members, process):
    dest, source = (None if peer is None else members.index(peer) for peer in (op.dest, op.source))
    if op.kind == "work":
        process.work(op.seconds)
    elif op.kind == "all_reduce":
        device.all_reduce(np.ones(2))
    elif op.kind == "recv_any":
        device.recv_any(name=op.name, timeout=op.timeout)
    elif op.kind == "recv":
        device.recv(source, name=op.name, timeout=op.timeout)
    elif op.kind == "send":
        device.send(np.ones(2), dest, name=op.name)
    else:
        device.send_recv(np.ones(2), dest=dest, source=source, name=op.name)
