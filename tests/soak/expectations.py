"""Every fault that the soak makes, and how the manual says that the job then ends.

A fault strikes at the *start*, until every rank has committed a step; in the *loop*; or at the
*end*, once the job has been told to finish. One at the start or the end may take effect in the
loop, so the loop's exit codes are true there too.
"""

import signal
from typing import NamedTuple

PHASES = START, LOOP, END = "start", "loop", "end"
INT, HUP, KILL, TERM = (
    128 + signal.Signals[f"SIG{name}"] for name in ("INT", "HUP", "KILL", "TERM")
)
CANNOT_START = 2

# "agent's mpirun" starts a host agent, and a "daemon" is that of any mpirun on another host.
FOR_ONE_HOST = ("agent launcher parent", "agent's mpirun", "host agent")
NEED_HOSTS = (*FOR_ONE_HOST, "daemon", "host", "spare's host")
HELPERS = ("launcher parent", "mpirun", "rank parent", *FOR_ONE_HOST, "daemon")


class Expectation(NamedTuple):
    codes: set[int]
    """The true exit codes after a fault in the loop."""
    at_start: set[int] = frozenset()
    at_end: set[int] = frozenset({0})
    """Further ones in those phases."""
    waits: int = 0
    """How many deadlines may pass, one after the other, before the job ends or goes on."""
    loses: bool = False
    """Whether the job may succeed without the members that were struck."""
    saves: bool = False
    """Whether every committed step must be in a checkpoint, after a fault in the loop."""
    phases: tuple[str, ...] = PHASES

    def codes_in(self, phase):
        return {*self.codes, *{START: self.at_start, END: self.at_end}.get(phase, ())}


class Fault(NamedTuple):
    kind: str
    target: str
    phase: str

    def __str__(self):
        return f"{self.kind} to {self.target} at {self.phase}"

    @property
    def expectation(self):
        return EXPECTATIONS[self.kind][self.target]

    @property
    def codes(self):
        return self.expectation.codes_in(self.phase)


UNHARMED = Expectation({0})
WOKEN = Expectation({0}, waits=1)
# At the start, the job is launched again without the spare.
SPARE_LOST = Expectation({0}, waits=3, loses=True)
# The others have the grace period in which to go on without the host.
HOST_LOST = Expectation({0, 1}, {CANNOT_START}, waits=4, loses=True)
# Ranks whose status never arrives give the launcher's code, or 1.
LAUNCHER_LOST = Expectation({1, KILL}, {CANNOT_START}, waits=2)


def _request_to_stop(own_code):
    """TERM and HUP end a loop with a save. Elsewhere a process may die of the signal itself."""
    code, saves = (INT, False) if own_code == INT else (TERM, True)
    stops = Expectation({code}, {own_code}, {0, own_code}, waits=1, saves=saves)
    # A helper that has not yet set its handlers dies, and the job cannot start.
    deaf = Expectation({0}, {CANNOT_START})
    return {
        **dict.fromkeys(HELPERS, deaf),
        **dict.fromkeys(["supervisor", "every rank", "every process"], stops),
        "rank": stops._replace(at_start={0, own_code}, loses=True),
        "spare": SPARE_LOST,
        "mpirun": Expectation({TERM}, {CANNOT_START}, waits=1, saves=True),
    }


EXPECTATIONS = {
    "TERM": _request_to_stop(TERM),
    "HUP": _request_to_stop(HUP),
    "INT": _request_to_stop(INT),
    "KILL": {
        "rank": Expectation({0}, {KILL}, {KILL}, waits=1, loses=True),
        "spare": SPARE_LOST,
        "rank parent": Expectation({0}, {1, CANNOT_START}, {1}, waits=2, loses=True),
        "every rank": Expectation({KILL}, {0}, waits=1, loses=True),
        **dict.fromkeys(["supervisor", "every process"], Expectation({KILL})),
        **dict.fromkeys(["launcher parent", "mpirun"], LAUNCHER_LOST),
        **dict.fromkeys([*FOR_ONE_HOST, "host"], HOST_LOST),
        "daemon": HOST_LOST._replace(codes={0, 1, KILL}),
    },
    # The job is told to stop while it recovers.
    "KILL and TERM": {"rank": Expectation({TERM}, waits=1, saves=True, phases=(LOOP,))},
    "brief freeze": dict.fromkeys(["rank", "spare", "supervisor", *HELPERS], UNHARMED),
    "freeze": {
        "rank": Expectation({0}, {1}, {1}, waits=4, loses=True),
        "spare": SPARE_LOST,
        **dict.fromkeys(HELPERS, WOKEN),
    },
    # For longer than every deadline. Ctrl-Z stops the supervisor alone.
    "suspension": dict.fromkeys(["every process", "supervisor"], UNHARMED),
    "brief cut": {"host": UNHARMED},
    "cut": {"host": HOST_LOST, "spare's host": SPARE_LOST._replace(at_start={CANNOT_START})},
    # The supervisor still reaches the host, whose rank is a minority.
    "partition": {"host": Expectation({0}, {1}, {1}, waits=4, loses=True)},
    # A signal's handler raises while a message is handled. After the comma is what the script does.
    "exception": {"rank": Expectation({1}, waits=2), "spare": SPARE_LOST},
    "exception, leaves": {"rank": Expectation({0, 1}, waits=2, loses=True)},
    "exception, goes on": {"rank": Expectation({0, 1}, waits=4, loses=True)},
    # A message comes for which the rank has no room.
    "no memory": {"rank": Expectation({1}, waits=1, phases=(LOOP,))},
    "no memory, goes on": {"rank": Expectation({0}, phases=(LOOP,))},
}

FAULTS = [
    Fault(kind, target, phase)
    for kind, targets in EXPECTATIONS.items()
    for target, expectation in targets.items()
    for phase in expectation.phases
]
