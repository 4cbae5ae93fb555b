"""Runs a scenario with a fault at each message in turn."""

import os
import random
import traceback
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from simulation.world import Kill, World

ROUNDS = int(os.environ.get("PARADEV_SIMULATION_ROUNDS", 1))
_REPLAYED = os.environ.get("PARADEV_SIMULATION_SEED")
_SEEDS_PER_ROUND = 100_000

runs = Counter()


class Violation(AssertionError):
    pass


class Scenario(NamedTuple):
    script: Callable
    check: Callable
    hosts: str
    spares: int = 0
    timeout: float = 30.0
    transport: str = "mpi"
    world_type: type = World

    def run(self, seed, faults=()):
        runs["runs of the runtime"] += 1
        world = self.world_type(self.hosts, self.spares, self.timeout, seed, faults, self.transport)
        world.run(self.script)
        return world

    def verify(self, seed, faults=()):
        world = self.run(seed, faults)
        try:
            self.check(world)
        except AssertionError as error:
            replay = f"PARADEV_SIMULATION_SEED={seed} replays it, with {list(faults)}"
            raise Violation("\n".join([str(error), replay, *_story(world)])) from None
        return world

    def sweep(self, plan, stride=1):
        """`plan(scenario, member, message, random)` gives the faults of one run.

        With a stride, a round takes only every nth message, and n rounds take them all.
        """
        for round_ in [int(_REPLAYED) // _SEEDS_PER_ROUND] if _REPLAYED else range(ROUNDS):
            base = round_ * _SEEDS_PER_ROUND
            for process in self.verify(base).processes:
                # Other delays can make a rank send a little more than it did in the clean run.
                for message in range((round_ + process.member) % stride, process.sent + 2, stride):
                    seed = base + 1000 * (process.member + 1) + message
                    if not _REPLAYED or seed == int(_REPLAYED):
                        self.verify(seed, plan(self, process.member, message, random.Random(seed)))


def one_death(scenario, member, message, random):
    return [Kill(member, message)]


def two_deaths(scenario, member, message, random):
    """The second comes during the recovery from the first, or soon after."""
    other = random.choice([m for m in range(len(scenario.hosts)) if m != member])
    return [Kill(member, message), Kill(other, random.randrange(24), after_a_death=True)]


def _story(world):
    for process in world.processes:
        yield f"member {process.member} {process.fate} after {process.sent} messages"
        yield from (f"  {note}" for note in process.notes[-8:])
        if process.error:
            yield "".join(traceback.format_exception(process.error, limit=-4))
