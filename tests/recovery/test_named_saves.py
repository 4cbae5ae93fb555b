"""`step.save`, `step.stop(final=True)` and `load_checkpoint`, on a device of one."""

import contextlib
import errno
import os
import random
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from checkpoints import test_file_format, test_parts
from checkpoints.sharing import assert_tidy, parts_in
from checkpoints.support import DEADLINE, assert_same, files_in, flip_bit, steps_in
from recovery.alone import take_steps, undo_a_step

import paradev
from paradev import Blocks, ParallelDevice, State, Tiles, load_checkpoint
from paradev.checkpoints import folders

SAMPLES = Path(__file__).parents[1] / "checkpoints"

both_formats = pytest.mark.parametrize("has_blocks", [False, True], ids=["plain", "blocks"])


@pytest.fixture(params=["local", "object store"])
def location(request, tmp_path):
    url = f"memory://{uuid.uuid4().hex}"
    yield tmp_path if request.param == "local" else url
    with contextlib.suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(url, recursive=True)


def counter(location, has_blocks=False, **options):
    blocks = {"u": Blocks(3, lambda key: np.arange(key + 1))} if has_blocks else {}
    return State({"n": 0} | blocks, per_rank={"own": []}, checkpoint=location, **options)


def counting(names=None, stops=None):
    """Gives a step that saves under `names[step.number]`, and stops as `stops` says."""

    def work(state, step):
        for name in (names or {}).get(step.number, ()):
            step.save(name)  # before the changes, which it must hold all the same
        state.n += 1
        state.own.append(step.number)
        if hasattr(state, "u"):
            state.u[1] = state.u[1] + 1
        if step.number in (stops or {}):
            step.stop(final=stops[step.number])

    return work


def assert_after(loaded, steps):
    assert (loaded["n"], loaded["own"]) == (steps, {0: list(range(steps))})
    if "u" in loaded:
        assert_same(dict(loaded["u"]), {0: np.arange(1), 1: np.arange(2) + steps, 2: np.arange(3)})


@both_formats
@pytest.mark.parametrize("seed", range(2))
def test_each_name_keeps_its_last_save_through_pruning_and_resumes(location, has_blocks, seed):
    draw = random.Random(seed)
    names = {number: draw.sample("abc", draw.randrange(3)) for number in range(6)}
    for count in 3, 8:
        take_steps(counter(location, has_blocks, save_every=1, keep=1), count, counting(names))
        assert_after(load_checkpoint(location), count)
        last = {name: number for number in names if number < count for name in names[number]}
        for name, number in last.items():
            assert_after(load_checkpoint(location, name), number + 1)
    assert last


@both_formats
def test_a_save_replaces_one_of_a_later_step_and_leaves_nothing_of_it(tmp_path, has_blocks):
    take_steps(counter(tmp_path, has_blocks), 5, counting({4: ["best"]}))
    for path in files_in(tmp_path):
        path.unlink()
    take_steps(counter(tmp_path, has_blocks), 2, counting({1: ["best"]}))
    assert_after(load_checkpoint(tmp_path, "best"), 2)
    assert steps_in(tmp_path / "named-best") == [2]
    if has_blocks:
        assert_tidy(tmp_path / "named-best")


def test_a_save_is_there_when_its_block_ends_and_never_if_that_fails(tmp_path):
    state = counter(tmp_path)
    undo_a_step(state, counting({0: ["best"]}))
    with ParallelDevice() as device:
        for step in device.steps(state):
            with step:
                counting({1: ["good"]})(state, step)
            if step.number == 1:
                break
    assert_after(load_checkpoint(tmp_path, "good"), 2)
    assert os.listdir(tmp_path) == ["named-good"]


@both_formats
def test_a_save_that_fails_keeps_the_last_and_holds_up_all_else(tmp_path, has_blocks, monkeypatch):
    def refuse(folder, name, create=folders.LocalFolder.create, **options):
        if "named" in folder.location and name.startswith("step-0000000002"):
            raise OSError(errno.ENOSPC, "full")
        return create(folder, name, **options)

    def ignore_errors():
        for step in device.steps(state, 3):
            with contextlib.suppress(paradev.ResourceExhaustedError), step:
                counting({0: ["best"], 1: ["best"]})(state, step)

    monkeypatch.setattr(folders.LocalFolder, "create", refuse)
    state = counter(tmp_path, has_blocks, save_every=1)
    with ParallelDevice() as device, pytest.raises(paradev.ResourceExhaustedError, match="best"):
        ignore_errors()
    assert (state.n, steps_in(tmp_path)) == (2, [1])
    assert_after(load_checkpoint(tmp_path, "best"), 1)


def test_any_text_is_a_name_of_its_own(location):
    names = [".", "..", "../up", "/", "a/b", "a%2Fb", "a b\n", "\0", "*", "[a]?#", "a::b", "~"]
    names += ["é", "e\u0301", "\ud83d\ude00", "\U0001f600", "A", "a", "x" * 240, np.str_("numpy")]
    saves = {number: [name] for number, name in enumerate(names)}
    take_steps(counter(f"{location}/run"), len(names), counting(saves))
    for number, name in enumerate(names):
        assert_after(load_checkpoint(f"{location}/run", name), number + 1)
    if isinstance(location, Path):
        assert len(list(location.glob("run/named-*/step-*"))) == len(names)
        assert os.listdir(location) == ["run"]


@pytest.mark.parametrize("name", ["", 3, b"best", Path("best"), ["best"], "x" * 241, "é" * 41])
def test_other_names_are_refused_and_the_step_is_undone(tmp_path, name):
    state, reason = counter(tmp_path), r"name of a save is text|too long for a save"
    with pytest.raises(paradev.InvalidArgumentError, match=reason):
        take_steps(state, 1, counting({0: [name]}))
    with pytest.raises(paradev.InvalidArgumentError, match=reason):
        load_checkpoint(tmp_path, name)
    assert (state.committed_steps, os.listdir(tmp_path)) == (0, [])


def test_a_save_needs_a_folder_and_an_open_block(tmp_path):
    with pytest.raises(paradev.FailedPreconditionError, match=r"nowhere to save.*checkpoint="):
        take_steps(counter(None), 1, counting({0: ["best"]}))
    steps = []
    take_steps(counter(tmp_path), 1, lambda state, step: steps.append(step))
    with pytest.raises(paradev.FailedPreconditionError, match="inside `with step:`"):
        steps[0].save("best")


@both_formats
def test_only_a_final_stop_holds_for_later_runs(tmp_path, has_blocks):
    work = counting(stops={1: False, 3: True})
    counts = [take_steps(counter(tmp_path, has_blocks), count, work).n for count in (9, 9, None, 9)]
    assert counts == [2, 4, 4, 4]
    loaded_first = take_steps(counter(tmp_path, has_blocks), 0)
    assert take_steps(loaded_first, 9, work).n == 4
    assert steps_in(tmp_path) == [2, 4]


def test_a_final_stop_ends_its_own_loop_and_not_the_next(tmp_path):
    def run(count):
        state, work = counter(tmp_path), counting(stops={1: True, 5: True})
        return [take_steps(state, each, work).n for each in (None, count)]

    assert [run(2), run(4), run(9), run(9)] == [[2, 2], [2, 4], [4, 6], [6, 6]]


def test_a_loop_that_is_begun_again_after_an_error_is_the_same_loop(tmp_path):
    state, work = counter(tmp_path), counting(stops={1: True})
    undo_a_step(state, work)
    take_steps(state, 9, work)
    state = counter(tmp_path)
    assert [take_steps(state, count, work).n for count in (9, 3)] == [2, 3]


def test_the_stored_samples_load_whole(tmp_path):
    for step, sample in (1, "version_1_with_notes"), (40, "version_1"):
        (tmp_path / sample).mkdir()
        name = f"step-{step:010}-0000000000000001.safetensors"
        shutil.copy(SAMPLES / f"{sample}.safetensors", tmp_path / sample / name)
    first = test_file_format.sample()
    expected = first.fields | {"random": {2: first.per_rank[2]["random"]}}
    loaded = load_checkpoint(tmp_path / "version_1")
    assert type(loaded["moments"])._fields == ("mean", "variance")
    assert_same(*(each | {"moments": tuple(each["moments"])} for each in (loaded, expected)))
    noted = load_checkpoint(tmp_path / "version_1_with_notes")
    assert noted["w"].tolist() == np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0).tolist()
    assert noted["own"] == {0: noted["nest"][0]} == {0: [n / 2 for n in range(1024)]}
    assert_same(load_checkpoint(SAMPLES / "version_2")["u"].gather(), test_parts.sample())


def test_the_stored_sample_with_a_name_and_a_final_stop_loads_and_resumes():
    """It is a `counter` with blocks, saved as "a/b" after one step and stopped after two."""
    assert_after(load_checkpoint(SAMPLES / "version_2_named", "a/b"), 1)
    state = counter(SAMPLES / "version_2_named", has_blocks=True)
    assert take_steps(state, 9, lambda *_: pytest.fail("it took a step")).n == 2


def test_loading_needs_no_mpi_no_torch_and_none_of_the_users_classes(tmp_path):
    take_steps(State({"m": test_file_format.Moments(1, 2)}, checkpoint=tmp_path), 1)
    script = f"""if True:
        import sys, paradev
        assert paradev.load_checkpoint({str(tmp_path)!r})["m"].variance == 2
        assert "mpi4py.MPI" not in sys.modules and "torch" not in sys.modules
        sys.modules["torch"] = None
        loaded = paradev.load_checkpoint({str(SAMPLES.parent / "pytorch/version_1")!r})
        assert loaded["model"]["weight"].tolist() == [[-1, -2]]
        assert (loaded["half"].dtype.name, loaded["w"].tolist()) == ("bfloat16", [3, 4])
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=DEADLINE)


def test_tiles_are_put_together_and_ties_are_kept(location):
    whole = np.arange(70.0).reshape(5, 7, 2)
    rows, columns = [slice(2), slice(2, 5)], [slice(1), slice(1, 4), slice(4, 7)]
    fields = {"u": Tiles((2, 3), lambda key: whole[rows[key[0]], columns[key[1]]])}
    fields |= {"given": Blocks(2, int, constant=True), "a": [1], "b": None}
    take_steps(State(fields, checkpoint=location), 1, lambda state, _: setattr(state, "b", state.a))
    loaded = load_checkpoint(location)
    assert loaded.keys() == {"u", "a", "b"}
    assert loaded["a"] is loaded["b"]
    assert loaded["u"].all_keys == list(np.ndindex(2, 3))
    assert_same(loaded["u"].gather(), whole)
    assert_same(loaded["u"][1, 2], whole[2:, 4:])
    assert loaded["u"].get((2, 0)) is None


def test_blocks_are_read_and_verified_when_they_are_asked_for(tmp_path):
    take_steps(counter(tmp_path, has_blocks=True), 1, counting())
    [part] = parts_in(tmp_path)
    flip_bit(part, -1)
    blocks = load_checkpoint(tmp_path)["u"]
    assert (2 in blocks, len(blocks), blocks[1].tolist()) == (True, 3, [1, 2])
    with pytest.raises(paradev.DataLossError, match=r"state.u\[2\].*checksum"):
        blocks[2]
    part.unlink()
    with pytest.raises(paradev.NotFoundError, match="call load_checkpoint again"):
        blocks[0]


def test_a_missing_or_damaged_checkpoint_is_named(tmp_path):
    with pytest.raises(paradev.NotFoundError, match=r"no checkpoint in .*nowhere"):
        load_checkpoint(tmp_path / "nowhere")
    take_steps(counter(tmp_path, save_every=1), 2, counting({1: ["best"]}))
    with pytest.raises(paradev.NotFoundError, match="no save named 'Best'"):
        load_checkpoint(tmp_path, "Best")
    for folder in tmp_path, tmp_path / "named-best":
        flip_bit(files_in(folder)[-1], -1)
    assert_after(load_checkpoint(tmp_path), 1)
    with pytest.raises(paradev.DataLossError, match="named-best"):
        load_checkpoint(tmp_path, "best")
    assert not (tmp_path / "nowhere").exists()
