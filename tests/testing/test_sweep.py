import numpy as np
import pytest
from jobs import mpi_environment

import paradev
from paradev.testing import Fault, sweep

pytestmark = [pytest.mark.job, pytest.mark.slow]


@pytest.fixture(autouse=True)
def chosen_mpi(tmp_path, monkeypatch):
    for name, value in mpi_environment(tmp_path).items():
        monkeypatch.setenv(name, value)


def add_up(device, data):
    try:
        return device.all_reduce(data[device.rank :: device.size].sum())
    except paradev.UnavailableError:
        return data.sum()


def test_a_sweep_passes_a_function_that_recovers():
    data = np.arange(7)
    tried = sweep(lambda device: add_up(device, data), 2)
    assert tried == [Fault("kill", rank=rank, collective=1) for rank in (0, 1)]


def test_a_sweep_kills_before_each_pair_call_and_in_its_middle():
    def trusting(device):
        try:
            return device.recv(0) if device.rank else device.send("news", 1)
        except paradev.UnavailableError:
            return None

    with pytest.raises(AssertionError, match="of 4 kills changed the outcome") as caught:
        sweep(trusting, 2)
    assert "kill:rank=0,pair=1: rank 1 returned None instead of 'news'" in str(caught.value)
    assert "kill:rank=1" not in str(caught.value)


def test_a_sweep_names_each_kill_that_changes_the_outcome():
    def careless(device):
        total = add_up(device, np.arange(7))
        try:
            return int(total + device.all_reduce(device.rank))
        except paradev.UnavailableError:
            assert device.rank == 1 or total < 0, "rank 0 cannot cope"
            return int(total)

    with pytest.raises(AssertionError, match="4 of 4 kills changed the outcome") as caught:
        sweep(careless, 2)
    assert "kill:rank=0,collective=2: rank 1 returned 21 instead of 22" in str(caught.value)
    assert "kill:rank=1,collective=1: rank 0 failed:\nTraceback" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda device: 1 / 0, r"(?s)the run with no fault failed.*ZeroDivisionError"),
        (lambda device: 1, "nothing to sweep"),
    ],
)
def test_a_sweep_that_could_prove_nothing_fails(function, cause):
    with pytest.raises(AssertionError, match=cause):
        sweep(function, 2)
