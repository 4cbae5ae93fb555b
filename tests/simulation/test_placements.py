"""The real channel and real shared memory, on more hosts than one machine has room for."""

import contextlib
import math
import random
from pathlib import Path

import pytest
from transport import calls

from simulation import traffic
from simulation.sweep import ROUNDS, Scenario

pytestmark = [pytest.mark.simulation, pytest.mark.usefixtures("simulated")]

transports = pytest.mark.parametrize("transport", ["auto", "mpi"], ids="over {}".format)


def check_all_finished(world):
    assert all(process.fate == "finished" for process in world.processes), "a rank failed"


@transports
@pytest.mark.parametrize("hosts", ["abc", "abba", "abbbb", "abcdcbad", "abcdefb", "abcabcabc"])
def test_collectives_give_numpys_answer_on_any_placement(hosts, transport):
    for seed in range(ROUNDS):

        def script(device, process, seed=seed):
            calls.check_all(device, hosts, f"{hosts} {transport} {seed}", rounds=2)

        Scenario(script, check_all_finished, hosts, transport=transport).verify(seed)


@transports
def test_a_split_reduces_in_the_order_of_its_own_placement(transport):
    hosts = "abcabca"

    def script(device, process):
        for color, key in (lambda r: r % 2, 1), (lambda r: hosts[r] == "a", -1):
            part = device.split(int(color(device.rank)), key * device.rank)
            with contextlib.closing(part):
                placement = [hosts[member] for member in part.all_gather(device.member)]
                calls.check_a_reduction(part, placement, random.Random(key), 100_000)

    Scenario(script, check_all_finished, hosts, transport=transport).verify(0)


@pytest.mark.parametrize(
    ("hosts", "ranks_per_host", "transport"),
    [(8, 1, "auto"), (64, 1, "auto"), (2, 4, "auto"), (16, 4, "auto"), (11, 3, "mpi")],
)
@pytest.mark.slow
def test_messages_grow_with_the_logarithm_of_the_hosts(hosts, ranks_per_host, transport):
    levels = math.ceil(math.log2(hosts))
    neighbours = ranks_per_host - 1 if transport == "mpi" else 0
    counts = traffic.count(hosts, ranks_per_host, transport)
    for name, found in counts.items():
        assert 0 < found.peers <= 2 * levels + neighbours, name
        frames = 1 if "KiB" not in name else 5  # that the whole payload fills
        assert found.messages <= (levels + 2 * neighbours) * (1 + frames), name
    assert counts["`barrier`"].nbytes <= 64 * (levels + neighbours)
    if transport == "auto":
        page = (Path(__file__).parents[2] / "docs" / "scaling.md").read_text()
        assert traffic.row(hosts, ranks_per_host, counts) in page
