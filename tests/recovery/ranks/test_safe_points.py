"""What safe points write and hold, and how they fail, where no rank dies."""

import numpy as np
import pytest

import paradev
from paradev.process import memory, vault
from paradev.recovery.safe_points.shelf import Shelf

pytestmark = pytest.mark.skipif(not vault.connect(), reason="safe points need paradev run")

BLOCK_BYTES = 2**17


def block(key):
    return np.arange(BLOCK_BYTES // 8) + key


@pytest.fixture
def shelves(monkeypatch):
    """Has the steps, the bytes written and the bytes held, of each safe point that counts."""
    found, written = [], []

    def write(shelf, data, start, real=Shelf._write):
        written.append(len(data))
        real(shelf, data, start)

    def count(shelf, real=Shelf.count):
        real(shelf)
        step = max(sighting.point.step for sighting in shelf.sightings(""))
        found.append((step, sum(written) // BLOCK_BYTES, shelf.held_bytes // BLOCK_BYTES))
        written.clear()

    monkeypatch.setattr(Shelf, "_write", write)
    monkeypatch.setattr(Shelf, "count", count)
    return found


def test_only_changed_blocks_are_copied_and_into_the_same_memory(device, shelves):
    names = {"changing": False, "still": False, "given": True}
    fields = {n: paradev.Blocks(device.size, block, constant=c) for n, c in names.items()}
    state = paradev.State(fields, safe_every=2)
    for step in device.steps(state, 7):
        with step:
            state.changing[device.rank] = state.changing[device.rank] + 1
    assert shelves == [(0, 2, 2), (2, 1, 3), (4, 1, 3), (6, 1, 3), (7, 1, 3)]


@pytest.mark.parametrize(("safe_every", "has_blocks"), [(0, True), (None, False)])
def test_safe_points_can_be_off(device, shelves, safe_every, has_blocks):
    state = paradev.State(
        {"u": paradev.Blocks(2, block) if has_blocks else 1}, safe_every=safe_every
    )
    for step in device.steps(state, 2):
        with step:
            pass
    assert shelves == []


def test_all_ranks_take_an_automatic_safe_point_when_one_is_due(device, shelves, monkeypatch):
    def is_due(*times):
        return device.rank == device.size - 1 and state.committed_steps == 2

    monkeypatch.setattr("paradev.recovery.safe_points.protocol.is_due", is_due)
    state = paradev.State({"u": paradev.Blocks(2, block)})
    for step in device.steps(state, 6):
        with step:
            pass
    assert [step for step, _, _ in shelves] == [0, 3, 6]


def test_fields_that_have_drifted_are_no_safe_point(device, shelves):
    def drift():
        for step in device.steps(state, 9):
            with step:
                state.x += device.rank * (step.number == 3)

    if device.size == 1:
        pytest.skip("one rank cannot drift")
    state = paradev.State({"x": 0}, safe_every=2)
    with pytest.raises(paradev.DataLossError, match=r"after 4 steps, state.x on"):
        drift()
    assert [step for step, _, _ in shelves] == [0, 2]


def test_too_little_memory_on_one_rank_is_told_to_all_and_spoils_nothing(device, monkeypatch):
    def grow():
        for step in device.steps(state, 9):
            with step:
                state.u[device.rank] = np.ones(2**21)
                if device.rank == device.size - 1:
                    monkeypatch.setattr(memory, "available_bytes", lambda: 2**20)

    before = set(device.all_gather(vault.connect().names(), parts=True)[0])
    state = paradev.State({"u": paradev.Blocks(device.size, block)}, safe_every=1)
    short = rf"rank {device.size - 1} on .* too little memory for the safe point after 1 steps"
    with pytest.raises(paradev.ResourceExhaustedError, match=short):
        grow()
    [name] = [n for n in set(vault.connect().names()) - before if n.endswith(f"/{device.member}")]
    shelf = Shelf(vault.connect().open(name))
    point = shelf.sightings(name)[0].point
    held = b"".join(shelf.pieces(point.stamp)["u", device.rank].chunks())
    shelf.close()
    assert point.step == 0
    assert held.endswith(block(device.rank).tobytes())
