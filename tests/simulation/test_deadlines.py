import numpy as np
import pytest

import paradev
from simulation.sweep import Scenario
from simulation.world import Freeze

pytestmark = [pytest.mark.simulation, pytest.mark.usefixtures("simulated")]


@pytest.mark.parametrize("transport", ["auto", "mpi"], ids="over {}".format)
def test_a_deadline_names_only_the_rank_that_stopped_inside_a_call(transport):
    """Ranks that wait for it may be a call apart, and some may have finished."""
    hosts = "aabbc"

    def script(device, process):
        try:
            for _ in range(3):
                device.all_reduce(np.ones(2))
                process.work(1e-3)
            device.barrier()
        except paradev.DeadlineExceededError as error:
            process.note("late", error.ranks)

    scenario = Scenario(script, lambda world: None, hosts, timeout=1, transport=transport)
    for member, message in (0, 0), (0, 1), (0, 2), (0, 3), (2, 1), (3, 0), (4, 1):
        world = scenario.verify(message, [Freeze(member, message, 4)])
        named = {ranks for process in world.processes for (ranks,) in process.noted("late")}
        assert named == {(member,)}, (member, message)
