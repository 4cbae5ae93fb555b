"""Checkpoints of blocks, between all the ranks and one of them."""

import errno
import os
import shutil
import threading
import tracemalloc
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from checkpoints.support import assert_same, flip_bit, steps_in
from recovery.alone import add_past_the_flag

import paradev
from paradev.checkpoints import folders, parts

pytestmark = pytest.mark.mpi

Pair = namedtuple("Pair", "left right")
KEYS = [3, "b", (1, "c"), -7, (0, (1, 2))]


@pytest.fixture(params=["auto"])
def transport(request):
    """One is enough for most, since no block travels."""
    return request.param


@pytest.fixture
def folder(device, tmp_path):
    return Path(device.broadcast(str(tmp_path / "run")))


def start(key):
    return np.arange(6.0) + 10 * KEYS.index(key)


def refuse(key):
    raise AssertionError("a saved block was made again")


def state_in(folder, make=start, **options):
    return paradev.State({"u": paradev.Blocks(KEYS, make), "n": 0}, checkpoint=folder, **options)


def run(device, state, count, changing=KEYS):
    """Gives the numbers of the steps that it took."""
    numbers = []
    for step in device.steps(state, count=count):
        with step:
            state.n += 1
            for key in set(state.u).intersection(changing):
                state.u[key] = state.u[key] * 1.5 + step.number
        numbers.append(step.number)
    return numbers


def assert_after(device, state, count, changing=KEYS):
    assert [key for keys in device.all_gather(list(state.u), parts=True) for key in keys] == KEYS
    assert state.n == count
    for key, block in state.u.items():
        expected = start(key)
        for number in range(count if key in changing else 0):
            expected = expected * 1.5 + number
        assert_same(block, expected)


def on_rank_0(device, action):
    device.barrier()
    return device.broadcast(None if device.rank else action())


@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_a_checkpoint_goes_from_all_ranks_to_one_and_back(device, folder):
    run(device, state_in(folder, save_every=2), 3)
    with device.split(device.rank) as alone:
        if device.rank == device.size - 1:
            assert run(alone, state_in(folder, refuse), 5) == [3, 4]
    device.barrier()
    state = state_in(folder, refuse)
    assert run(device, state, 6) == [5]
    assert_after(device, state, 6)
    assert steps_in(folder) == [3, 5, 6]


def test_a_rank_reads_only_its_own_blocks_and_writes_only_changed_ones(device, folder, monkeypatch):
    with device.split(device.rank) as alone:
        on_rank_0(device, lambda: run(alone, state_in(folder), 1, KEYS[:1]))
    [old] = folder.glob("*.part")
    read, read_record = [], parts.read_record
    monkeypatch.setattr(parts, "read_record", lambda *a: read.append(a[2]) or read_record(*a))
    state = state_in(folder, refuse, keep=1)
    run(device, state, 2, KEYS[:1])
    assert read == [f"state.u[{key!r}]" for key in state.u]
    [new] = set(folder.glob("*.part")) - {old}
    assert new.stat().st_size * len(KEYS) == old.stat().st_size
    state = state_in(folder, refuse)
    run(device, state, 2)
    assert_after(device, state, 2, KEYS[:1])


def test_blocks_of_any_kind_come_back_and_constant_ones_are_never_written(device, folder):
    def mixed(key):
        tied = [key]
        grid = np.arange(6.0).reshape(2, 3).T
        return {"a": tied, "b": tied, "rng": np.random.default_rng(key), "pair": Pair(grid, b"x")}

    def resumed(count, checkpoint):
        fields = {
            "mixed": paradev.Blocks(2, mixed),
            "tiles": paradev.Tiles((2, 2), lambda key: np.full((1 + key[0], 2), key[1] + 0.5)),
            "data": paradev.Blocks(3, lambda key: np.arange(10**5) + key, constant=True),
        }
        state = paradev.State(fields, per_rank={"own": 0}, checkpoint=checkpoint, save_every=1)
        for step in device.steps(state, count=count):
            with step:
                state.own += device.rank + 1
                for block in state.mixed.values():
                    block["a"].append(block["rng"].random())
        return state

    resumed(2, folder)
    state, expected = resumed(4, folder), resumed(4, None)
    for name in "mixed", "tiles", "data":
        assert_same(dict(getattr(state, name)), dict(getattr(expected, name)))
    assert state.own == 4 * (device.rank + 1)
    assert all(block["pair"].left.flags.f_contiguous for block in state.mixed.values())
    assert sum(path.stat().st_size for path in folder.iterdir()) < 10**5


DAMAGE = {
    "is missing": Path.unlink,
    "and should have": lambda path: os.truncate(path, 20),
    "does not match its checksum": lambda path: flip_bit(path, -1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_part_falls_back_on_every_rank(damage, device, folder, caplog):
    run(device, state_in(folder, save_every=2), 4)
    last = max(folder.glob("*.part"))
    on_rank_0(device, lambda: DAMAGE[damage](last))
    state = state_in(folder, refuse)
    assert run(device, state, 4) == [2, 3]
    assert_after(device, state, 4)
    if device.rank == 0:
        assert all(text in caplog.text for text in ("back to step 2", last.name, damage))
    assert run(device, state_in(folder, refuse), 4) == []


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_the_only_checkpoint_is_data_loss(damage, device, folder):
    run(device, state_in(folder), 1)
    on_rank_0(device, lambda: DAMAGE[damage](max(folder.glob("*.part"))))
    before = set(folder.iterdir())
    with pytest.raises(paradev.DataLossError, match=damage):
        run(device, state_in(folder), 2)
    assert set(folder.iterdir()) == before


def test_a_state_that_does_not_fit_is_refused_and_spoils_nothing(device, folder):
    run(device, state_in(folder), 1)
    before, blocks = set(folder.iterdir()), paradev.Blocks(KEYS, refuse)
    for complaint, fields in {
        "only here are 'z', and only there are 3": {"u": paradev.Blocks([*KEYS[1:], "z"], refuse)},
        "u is a plain field here": {"u": 0},
        "n is cut into blocks here": {"u": blocks, "n": blocks},
        "u is constant only here": {"u": paradev.Blocks(KEYS, start, constant=True)},
        "blocks of state.u, and this State has no such field": {},
    }.items():
        with pytest.raises(paradev.FailedPreconditionError, match=complaint):
            run(device, paradev.State({"n": 0} | fields, checkpoint=folder), 2)
    assert set(folder.iterdir()) == before


def test_blocks_may_be_added_to_a_run_of_format_1(device, folder, caplog):
    plain = paradev.State({"n": 0}, checkpoint=folder)
    for step in device.steps(plain, count=2):
        with step:
            plain.n += 1
    [file] = folder.iterdir()
    assert b'"version":"1"' in file.read_bytes()
    state = state_in(folder, keep=1)
    assert run(device, state, 3, changing=()) == [2]
    assert_after(device, state, 3, changing=())
    assert ("has no state.u" in caplog.text) == (device.rank == 0)
    assert not file.exists()


def test_a_folder_that_the_ranks_do_not_share_is_refused(device, folder):
    own = folder.with_name(f"of {device.rank}")
    complaint = "cannot see the files that rank 0 has"
    with pytest.raises(paradev.FailedPreconditionError, match=complaint):
        run(device, state_in(own, refuse), 1)
    assert not list(own.iterdir())
    run(device, state_in(folder), 1)
    on_rank_0(device, lambda: shutil.copytree(folder, own, dirs_exist_ok=True) and None)
    with pytest.raises(paradev.FailedPreconditionError, match=complaint) as caught:
        run(device, state_in(own), 2)
    assert "1" in caught.value.message.partition("cannot see")[0]


@pytest.mark.parametrize("save_every", [1, 100])
def test_a_disk_that_is_full_for_one_rank_raises_on_all(save_every, device, folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(device, state_in(folder, keep=1), 1)
    with monkeypatch.context() as patch:
        if device.rank == 1:
            patch.setattr(folders.os, "fsync", full)
        with pytest.raises(paradev.ResourceExhaustedError, match="No space left"):
            run(device, state_in(folder, save_every=save_every, keep=1), 4)
    device.barrier()
    state = state_in(folder, refuse, keep=1)
    assert run(device, state, 2) == [1]
    assert_after(device, state, 2)
    assert len(list(folder.iterdir())) == 1 + min(device.size, len(KEYS))


def test_a_rank_holds_little_more_than_its_share_in_a_save_and_a_resume(device, folder):
    def peak_of(count):
        blocks = paradev.Blocks(8 * device.size, lambda key: np.arange(2.0**16) + key)
        state = paradev.State({"u": blocks}, checkpoint=folder, save_every=1, safe_every=0)
        tracemalloc.start()
        try:
            for step in device.steps(state, count=count):
                with step:
                    pass
            return tracemalloc.get_traced_memory()[1] / 2**22
        finally:
            tracemalloc.stop()

    assert peak_of(2) < 1.5
    assert 1 < peak_of(3) < 1.25


def save_while_changing(device, folder, monkeypatch, make, change):
    """Gives a resume of the checkpoint of step 3, which is written only after step 4."""
    gate, write = threading.Event(), parts.PartStore.write
    monkeypatch.setattr(parts.PartStore, "write", lambda *a: gate.wait(60) and write(*a))
    state = state_in(folder, make, save_every=3)
    for step in device.steps(state):
        with step:
            for key in state.u:
                change(state.u[key])
        if step.number == 4:
            assert on_rank_0(device, lambda: steps_in(folder)) == []
            gate.set()
            break
    device.barrier()
    state = state_in(folder, make)
    assert run(device, state, 3) == []
    return state


def test_steps_go_on_during_a_save_which_counts_with_no_further_call(device, folder, monkeypatch):
    def change(block):
        block["list"].append(len(block["list"]))
        add_past_the_flag(block["array"], 0)

    def make(key):
        return {"list": [], "array": start(key)}

    for key, block in save_while_changing(device, folder, monkeypatch, make, change).u.items():
        assert_same(block, {"list": [0, 1, 2], "array": start(key) + 3 * np.eye(6)[0]})


def test_torch_blocks_are_saved_as_they_were_at_their_step(torch, device, folder, monkeypatch):
    def make(key):
        return torch.from_numpy(start(key))

    state = save_while_changing(device, folder, monkeypatch, make, lambda block: block.mul_(2))
    for key, block in state.u.items():
        assert_same(block.numpy(), 8 * start(key))
