import math
import threading
import weakref

import numpy as np
import pytest
from checkpoints.support import DEADLINE, assert_same, snapshot_at, steps_in

from paradev.checkpoints import BackgroundWriter, CheckpointStore, Snapshot
from paradev.status import DeadlineExceededError, FailedPreconditionError, InvalidArgumentError


class GatedStore(CheckpointStore):
    """Saves only once the test opens the gate."""

    def __init__(self, location):
        super().__init__(location)
        self.gate = threading.Event()

    def save_encoded(self, snapshot):
        assert self.gate.wait(DEADLINE)
        self.arrays = snapshot.arrays
        super().save_encoded(snapshot)


@pytest.fixture
def store(tmp_path):
    store = GatedStore(tmp_path)
    yield store
    store.gate.set()


@pytest.fixture
def blocker(tmp_path):
    """A file where a store wants its folder."""
    (tmp_path / "blocker").touch()
    return tmp_path / "blocker"


def test_submit_returns_at_once_and_a_second_waits_for_the_first(store, tmp_path):
    writer = BackgroundWriter(store)
    writer.submit(snapshot_at(1), timeout=0)
    assert (writer.saved_step, writer.take_error()) == (None, None)
    with pytest.raises(DeadlineExceededError, match="step 1 is still being saved"):
        writer.submit(snapshot_at(2), timeout=0.01)
    store.gate.set()
    writer.submit(snapshot_at(3), timeout=DEADLINE)
    writer.close(DEADLINE)
    assert (writer.saved_step, steps_in(tmp_path)) == (3, [1, 3])


def test_all_but_the_arrays_is_captured_at_submit(store):
    def fields():
        return {"w": np.ones(3), "losses": [1.0], "random": np.random.default_rng(0)}

    live = fields()
    writer = BackgroundWriter(store)
    writer.submit(Snapshot(1, 0, live, {}))
    live["losses"].append(2.0)
    live["random"].random()
    store.gate.set()
    writer.wait(DEADLINE)
    assert_same(store.load_latest().fields, fields())
    assert store.arrays["fields/w"] is live["w"]


def test_a_failure_is_given_once_and_later_saves_go_on(blocker):
    writer = BackgroundWriter(CheckpointStore(blocker))
    for step in (1, 2):
        writer.submit(snapshot_at(step), DEADLINE)
    assert "step 1" in writer.take_error().message
    with pytest.raises(FailedPreconditionError, match="step 2"):
        writer.wait(DEADLINE)
    assert (writer.take_error(), writer.saved_step) == (None, None)
    blocker.unlink()
    writer.submit(snapshot_at(3), math.inf)
    writer.wait(DEADLINE)
    assert writer.saved_step == 3


def test_an_uncollected_failure_holds_no_arrays_and_is_raised_at_close(blocker):
    writer = BackgroundWriter(CheckpointStore(blocker))
    snapshot = snapshot_at(1)
    freed = threading.Event()
    weakref.finalize(snapshot.fields["weights"], freed.set)
    writer.submit(snapshot)
    del snapshot
    assert freed.wait(DEADLINE)
    with pytest.raises(FailedPreconditionError, match="step 1"):
        writer.close(DEADLINE)
    writer.close(DEADLINE)
    with pytest.raises(FailedPreconditionError, match="closed"):
        writer.submit(snapshot_at(2))


def test_an_unstorable_value_is_refused_at_submit(store):
    with pytest.raises(InvalidArgumentError, match=r"per_rank\[4\]\['file'\]"):
        BackgroundWriter(store).submit(Snapshot(1, 0, {}, {4: {"file": object()}}))
