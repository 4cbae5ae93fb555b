"""Format 2 in one process, which plays every rank and so can stop any of them anywhere."""

import errno
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xxhash
from checkpoints.sharing import Save, assert_tidy, blocks_at, load, parts_in, save, stored_bytes
from checkpoints.support import assert_same, files_in, flip_bit, rewrite_header, steps_in
from fsspec.implementations.memory import MemoryFileSystem
from safetensors import safe_open

from paradev.checkpoints import CheckpointStore, folders
from paradev.checkpoints.file_format import DamagedFileError
from paradev.status import DataLossError, FailedPreconditionError, StatusError

SAMPLE = Path(__file__).with_name("version_2")
LARGE = 2**15 + 1  # float64s, which fill a part


@pytest.mark.parametrize("seed", range(4))
def test_any_changes_on_any_ranks_come_back_and_leave_no_other_file(seed, tmp_path):
    rng = np.random.default_rng(seed)
    keep, store, blocks = 1 + seed % 2, None, blocks_at(0, count=24, size=LARGE // 4)
    for step in range(1, 13):
        if store is None or rng.random() < 0.3:
            store = CheckpointStore(tmp_path, keep)
        for key in rng.choice(24, rng.integers(0, 24 // step + 1), replace=False):
            blocks[int(key)] = rng.random(rng.integers(LARGE // 2))
        save(store, step, blocks, ranks=int(rng.integers(1, 30)))
        assert_same(load(tmp_path), (step, blocks))
        assert_tidy(tmp_path)
    assert steps_in(tmp_path) == list(range(13 - keep, 13))


def test_only_changed_blocks_are_written_by_another_job_on_other_ranks(tmp_path):
    blocks = blocks_at(1, size=LARGE)
    save(CheckpointStore(tmp_path), 1, blocks, ranks=2)
    before = parts_in(tmp_path)
    blocks[3] = -blocks[3]
    save(CheckpointStore(tmp_path, keep=1), 2, blocks, ranks=3)
    [new] = set(parts_in(tmp_path)) - set(before)
    assert 8 * LARGE < new.stat().st_size < 8 * LARGE + 300
    assert len(parts_in(tmp_path)) == len(before)
    assert_same(load(tmp_path), (2, blocks))


def test_a_small_block_moves_once_out_of_a_dead_part(tmp_path):
    store, homes = CheckpointStore(tmp_path, keep=1), []
    for step in range(1, 7):
        blocks = {"small": np.arange(9), "large": np.full(4 * LARGE, step)}
        homes.append(save(store, step, blocks, ranks=1).fields["u"].places["small"])
    assert homes[0] == homes[1] != homes[2] == homes[-1]
    assert stored_bytes(tmp_path) < 1.1 * blocks["large"].nbytes
    assert_same(load(tmp_path), (6, blocks))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("keep", [1, 2])
def test_a_save_that_stops_at_any_change_to_the_folder_leaves_a_whole_one(
    keep, tmp_path, monkeypatch
):
    old = blocks_at(1)
    new = old | {0: -old[0], 1: -old[1], 5: -old[5]}
    save(CheckpointStore(tmp_path / "start"), 1, old)
    outcomes, left = [], 0

    def mortal(function):
        def call(*arguments, **options):
            nonlocal left
            left -= 1
            if left < 0:
                raise Killed
            return function(*arguments, **options)

        return call

    while left <= 0:
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(len(outcomes)))
        with monkeypatch.context() as patch:
            for name in "rename", "unlink":
                patch.setattr(Path, name, mortal(getattr(Path, name)))
            left = len(outcomes)
            try:
                save(CheckpointStore(folder, keep), 2, new)
            except Killed:
                left = 0
        step, blocks = load(folder)
        assert_same(blocks, {1: old, 2: new}[step])
        outcomes.append(step)
        save(CheckpointStore(folder, keep), 2, new, ranks=2)
        assert_same(load(folder), (2, new))
        assert_tidy(folder)
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(1), outcomes.count(2)) > 2


def test_what_killed_saves_left_is_gone_before_the_next_one_writes(tmp_path):
    save(CheckpointStore(tmp_path), 1, blocks_at(1))
    before = set(tmp_path.iterdir())
    for step in 90, 2:
        killed = Save(CheckpointStore(tmp_path), step, blocks_at(step))
        assert [path.suffix for path in set(tmp_path.iterdir()) - before] == [".claim"]
        killed.write(0)
        killed.write(2)
        assert load(tmp_path)[0] == 1


@pytest.mark.parametrize("old_step", [2, 3, 4])
@pytest.mark.parametrize("seed", range(8))
def test_an_old_attempt_that_wakes_at_any_moment_spoils_nothing(seed, old_step, tmp_path):
    def state(step):  # Each attempt replaces some of what the other goes on using.
        return blocks_at(1) | {key: np.full(3, step) for key in (2 * step - 4, 2 * step - 3)}

    def attempt(store, step):
        saving = Save(store, step, state(step))
        for rank in rng.permutation(3):
            yield
            saving.write(rank)

    rng = np.random.default_rng(seed)
    old, new = CheckpointStore(tmp_path, keep=1), CheckpointStore(tmp_path, keep=1)
    save(old, 1, blocks_at(1))
    new.load_latest()
    attempts = [attempt(old, old_step), attempt(new, 3)]
    for turn in rng.permutation([0, 1] * 4):
        next(attempts[turn], None)
        step, blocks = load(tmp_path)
        assert_same(blocks, state(step) if step > 1 else blocks_at(1))
    assert step == max(old_step, 3)
    save(new, 5, blocks_at(5))
    assert_tidy(tmp_path)
    assert steps_in(tmp_path) == [5]


def test_a_save_whose_part_was_taken_away_is_not_confirmed(tmp_path):
    saving = Save(CheckpointStore(tmp_path), 1, blocks_at(1))
    saving.write(1)
    parts_in(tmp_path)[0].unlink()
    saving.write(0)
    saving.write(2)
    with pytest.raises(FailedPreconditionError, match=r"1-0\.part was written, but is not there"):
        saving.store.parts.confirm(saving.closing)


def test_a_full_disk_at_the_last_sync_leaves_what_another_rank_has_published(tmp_path, monkeypatch):
    def full(path):
        monkeypatch.undo()
        saving.write(2)
        raise OSError(errno.ENOSPC, "No space left")

    store = CheckpointStore(tmp_path, keep=1)
    save(store, 1, blocks_at(1))
    saving = Save(store, 2, blocks_at(2))
    saving.write(0)
    monkeypatch.setattr(folders, "_sync_folder", full)
    with pytest.raises(StatusError, match="No space left"):
        saving.write(1)
    assert_same(load(tmp_path), (2, blocks_at(2)))


def test_damage_that_nobody_has_read_is_not_inherited(tmp_path):
    save(CheckpointStore(tmp_path), 1, blocks_at(1))
    flip_bit(parts_in(tmp_path)[1], -1)
    save(CheckpointStore(tmp_path), 2, blocks_at(1))
    assert_same(load(tmp_path), (2, blocks_at(1)))


def test_a_checkpoint_that_lacks_a_part_does_not_count_towards_keep(tmp_path):
    for step in 1, 2:
        save(CheckpointStore(tmp_path), step, blocks_at(step))
    parts_in(tmp_path)[-1].unlink()
    save(CheckpointStore(tmp_path, keep=2), 3, blocks_at(3))
    assert steps_in(tmp_path) == [1, 2, 3]


def test_the_parts_of_a_later_release_and_other_files_stay(tmp_path):
    save(CheckpointStore(tmp_path), 1, blocks_at(1))
    rewrite_header(files_in(tmp_path)[0], b'"version":"2"', b'"version":"3"')
    (tmp_path / "notes.part").write_text("mine")
    before = set(tmp_path.iterdir())
    for step in 2, 3:
        save(CheckpointStore(tmp_path, keep=1), step, blocks_at(step))
    assert before < set(tmp_path.iterdir())
    assert steps_in(tmp_path) == [1, 3]


def test_a_flip_in_any_byte_of_a_part_is_damage(tmp_path):
    save(CheckpointStore(tmp_path), 1, {0: {"a": np.arange(3), "b": b"xy"}}, ranks=1)
    [part] = parts_in(tmp_path)
    for position in range(part.stat().st_size):
        flip_bit(part, position, position % 8)
        with pytest.raises(DamagedFileError, match=r"state\.u\[0\]"):
            load(tmp_path)
        flip_bit(part, position, position % 8)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (b'[[\\"step', b'[[\\"../step', "not the name of a part"),
        (b'[[\\"step', b'[[\\"/tmp/step', "not the name of a part"),
        (b"0-0.part", b"safetensors", "not the name of a part"),
        (b"[[0,0,", b"[[0,1,", "overlap"),
        (b"[[0,0,", b"[[0,0,999999999", "beyond the end"),
        (b"[[0,0,", b"[[-1,0,", "not a count"),
        (b"[[0,0,", b"[[7,0,", "IndexError"),
        (b"[0,1,2,", b"[0,0,2,", "one key"),
        (b"[0,1,2,", b"[0,{},2,", "not a key"),
        (b"[0,1,2,", b"[0,2,", "longer"),
        (b"[0,1,2,", b"[0," + b"[" * 5000 + b"]" * 5000 + b",2,", "RecursionError"),
    ],
    ids=range(11),
)
def test_a_malformed_table_is_damage_despite_its_checksums(old, new, complaint, tmp_path):
    save(CheckpointStore(tmp_path), 1, blocks_at(1), ranks=1)
    rewrite_header(files_in(tmp_path)[0], old, new)
    with pytest.raises(DataLossError, match=complaint):
        load(tmp_path)


def test_a_part_that_is_a_link_is_not_followed(tmp_path):
    save(CheckpointStore(tmp_path / "run"), 1, blocks_at(1))
    part = parts_in(tmp_path / "run")[0]
    size, target = part.stat().st_size, part.rename(tmp_path / "outside")
    part.symlink_to(target)
    with pytest.raises(DataLossError, match=part.name):
        load(tmp_path / "run")
    part.unlink()
    part.symlink_to(str(target).rjust(size, "/"))  # A link's size is the length of its text.
    with pytest.raises(StatusError, match="symbolic links"):
        load(tmp_path / "run")


def test_saving_copies_no_array_and_loading_holds_each_once(tmp_path):
    blocks = blocks_at(1, count=2, size=2**20)
    tracemalloc.start()
    try:
        save(CheckpointStore(tmp_path), 1, blocks)
        assert tracemalloc.get_traced_memory()[1] < 2**20
        load(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 17 * 2**20
    finally:
        tracemalloc.stop()


def test_one_block_is_read_with_nothing_but_its_own_bytes(tmp_path):
    place = save(CheckpointStore(tmp_path), 1, blocks_at(1), ranks=1).fields["u"].places[2]
    part = tmp_path / place.part
    content = bytearray(part.stat().st_size)
    own = slice(place.offset, place.offset + place.size)
    content[own] = part.read_bytes()[own]
    part.write_bytes(content)
    [(_, stored)] = CheckpointStore(tmp_path).parts.read("u", {2: place})
    assert_same(stored.decode(), (blocks_at(1)[2], {}))


@pytest.mark.parametrize("can_copy", [True, False])
def test_a_store_behind_fsspec_publishes_with_or_without_copying(can_copy, tmp_path, monkeypatch):
    import fsspec

    def refuse(*_):
        raise NotImplementedError

    filesystem = fsspec.filesystem("file", skip_instance_cache=True)
    if not can_copy:
        monkeypatch.setattr(filesystem, "cp_file", refuse)
    folder = folders.RemoteFolder(filesystem, filesystem, str(tmp_path))
    monkeypatch.setattr("paradev.checkpoints.store.folder_at", lambda _: folder)
    for step in 1, 2:
        save(CheckpointStore("anywhere", keep=1), step, blocks_at(step))
    assert_same(load("anywhere"), (2, blocks_at(2)))
    assert_tidy(tmp_path)


def test_a_rank_that_publishes_second_is_not_failed_by_the_stores_word_for_it(monkeypatch):
    def copy_too_late(filesystem, source, target):
        monkeypatch.undo()
        filesystem.mv(source, target)
        raise OSError(errno.EINVAL, "Copy Source must mention the source bucket and key")

    url = "memory://publishing-twice"
    monkeypatch.setattr(MemoryFileSystem, "cp_file", copy_too_late)
    save(CheckpointStore(url), 1, blocks_at(1))
    assert_same(load(url), (1, blocks_at(1)))
    MemoryFileSystem().rm(url, recursive=True)


def sample():
    """What version_2/ holds at step 2, which kept block 7 of step 1. Neither may ever change."""
    return {7: np.arange(6, dtype=np.float32).reshape(2, 3).T, "b": [1, None], (0, "c"): b"\0\xff"}


def test_the_saved_sample_of_version_2_loads():
    assert_same(load(SAMPLE), (2, sample()))


def test_the_sample_can_be_read_by_the_manual_alone():
    with safe_open(files_in(SAMPLE)[-1], "numpy") as file:
        assert file.metadata()["version"] == "2"  # which releases that know only 1 refuse
        table = json.loads(file.metadata()["blocks"])
    field = table["fields"]["u"]
    assert field["keys"] == [7, "b", [0, "c"]]
    part, offset, size, checksum = field["places"][0]
    record = (SAMPLE / table["parts"][part][0]).read_bytes()[offset : offset + size]
    assert xxhash.xxh3_128_hexdigest(record) == checksum
    end = 8 + int.from_bytes(record[:8], "little")
    assert list(json.loads(record[8:end])["sizes"].values()) == [24]
    assert record[end:] == sample()[7].tobytes()
