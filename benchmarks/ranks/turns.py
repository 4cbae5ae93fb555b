"""Times several ways to do the same work by turns, within a budget."""

import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
FEWEST_TURNS, MOST_TURNS = 3, 9

Loop = Callable[[int], object]
"""Does the work that many times."""


def _turn(loop: Loop, repeats: int) -> float:
    """Seconds from the first rank's start to the last one's end, so that a rank which runs ahead
    gains only what its peers gain too. All ranks are on one machine, and share its clock."""
    WORLD.Barrier()
    start = time.perf_counter()
    loop(repeats)
    ends = np.array([-start, time.perf_counter()])
    WORLD.Allreduce(MPI.IN_PLACE, ends, MPI.MAX)
    return float(ends.sum())


def by_turns(loops: Mapping[str, Loop], seconds: float) -> dict[str, float]:
    """Gives each way's median seconds for one repeat, spending about `seconds` on each way."""
    share = seconds / MOST_TURNS
    repeats, times = {}, {}
    for name, loop in loops.items():
        count = 1
        while (taken := _turn(loop, count)) < share / 4:
            count *= 4
        repeats[name] = max(1, round(count * share / taken))
        # Work that fills a turn by itself is too dear to throw a turn away.
        times[name] = [taken] if count == repeats[name] == 1 else []
    longest = max((found[0] for found in times.values() if found), default=0)
    turns = FEWEST_TURNS if longest > 4 * share else MOST_TURNS
    for turn in range(turns):
        for name in reversed(list(loops)) if turn % 2 else loops:
            if len(times[name]) < turns:
                times[name].append(_turn(loops[name], repeats[name]) / repeats[name])
    return {name: statistics.median(found) for name, found in times.items()}
