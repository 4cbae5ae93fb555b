"""When a minority may go on without the dead. The ranks and the clock are simulated."""

import pytest
from simulation import world

import paradev

pytestmark = pytest.mark.simulation


@pytest.mark.parametrize(
    ("hosts", "victims", "seconds", "survives"),
    [
        ("abc", 2, 1, True),
        ("abc", 2, 40, False),
        ("aabb", 2, 40, True),
        ("aaa", 2, 40, True),
    ],
)
def test_only_a_late_death_of_the_majority_on_several_hosts_stops_the_rest(
    monkeypatch, hosts, victims, seconds, survives
):
    def script(device, process):
        device.agree(True)
        process.work(seconds)
        if device.member < victims:
            process.die("killed")
        process.note("lost", device.shrink())

    world.install(monkeypatch)
    job = world.World(hosts, 0, 100, 1, ())
    job.run(script)
    for process in job.processes[victims:]:
        if survives:
            assert process.noted("lost") == [([0, 1],)], process.error
        else:
            assert isinstance(process.error, paradev.UnavailableError)
            assert "ranks 0, 1 on a, b died" in process.error.message
