"""Letters over MPI keep their place among a sender's aborts, departure and death."""

import numpy as np
import pytest

import paradev
from simulation.sweep import Scenario, one_death

pytestmark = [pytest.mark.simulation, pytest.mark.usefixtures("simulated")]

# The longest takes several envelopes. A name that is no UTF-8 makes Python mail its letter.
LETTERS = [(1, None), (20_000, None), (3, "\ud800"), (300, None), (9000, "\ud800"), (2, None)]

ENDINGS = {
    "departure": lambda device: device.close(),
    "abort": lambda device: device.abort_collectives(paradev.Code.DATA_LOSS, "bad shard"),
}


def content(index):
    return np.arange(LETTERS[index][0]) + index


def check(world):
    sender, receiver = world.processes
    assert world.now < world.timeout, "a rank waited for a deadline"
    assert all(process.fate in ("finished", "killed") for process in world.processes)
    assert all(is_right for (is_right,) in receiver.noted("got")), "a letter is wrong"
    if receiver.fate == "finished":
        assert receiver.noted("stopped") == [((0,),)], "the sender was not named"
    if sender.fate == receiver.fate == "finished":
        assert len(receiver.noted("got")) == len(LETTERS), "a letter was overtaken"


@pytest.mark.parametrize("ending", ENDINGS)
def test_what_was_sent_arrives_before_the_news_of_its_senders_end(ending):
    def script(device, process):
        try:
            device.send_recv(None, dest=device.rank, source=device.rank)  # opens the express path
            device.barrier()
            if device.rank == 0:
                for index, (_, name) in enumerate(LETTERS):
                    device.send(content(index), 1, name=name)
                return ENDINGS[ending](device)
            process.work(process.world.random.choice([0, 1e-4, 0.1]))
            for index, (length, name) in enumerate(LETTERS):
                out = np.zeros(length, int) if process.world.random.random() < 0.5 else None
                got = device.recv(0, name=name, out=out)
                process.note("got", np.array_equal(got, content(index)))
            device.recv(0)
        except paradev.StatusError as error:
            process.note("stopped", error.ranks)

    scenario = Scenario(script, check, "ab")
    for seed in range(30):
        scenario.verify(seed)
    scenario.sweep(one_death)
