"""`device.map` while real ranks are killed, frozen and interrupted."""

import textwrap

import pytest
from jobs import MPI, run_script, start_script
from ranks.launching import TESTS, assert_all_pass, over
from recovery.training import both_transports

pytestmark = pytest.mark.job
survives = pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")

PRELUDE = """
import contextlib, os, pathlib, signal, sys, time
import numpy as np
import paradev

def die_if(condition, number=signal.SIGKILL):
    if condition:
        signal.raise_signal(number)

def is_first_time(name):
    with contextlib.suppress(FileExistsError):
        pathlib.Path(name).touch(exist_ok=False)
        return True

def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.002)

device = paradev.ParallelDevice(transport=sys.argv[1], timeout=float(sys.argv[2]))
"""


def run(tmp_path, source, ranks, transport="auto", timeout=100, code=0, **options):
    source = PRELUDE + textwrap.dedent(source)
    result = run_script(tmp_path, source, ranks, args=[transport, timeout], **options)
    assert result.code == code, result
    return result


def test_the_cases_without_losses_on_two_ranks(tmp_path):
    assert_all_pass(tmp_path, 2, TESTS / "recovery" / "ranks" / "test_map.py", *over("auto"))


def test_one_rank_needs_no_mpi(tmp_path):
    source = "print(device.map(abs, [-1, 2]), device.map(abs, []), 'mpi4py.MPI' in sys.modules)"
    assert run(tmp_path, source, 1, launcher="python").stdout == "[1, 2] [] False\n"


@survives
@both_transports
def test_only_the_items_that_ranks_died_in_run_again(tmp_path, transport):
    source = """
        part, ran = device.split(0), []
        if device.member == 1:
            device.send("under way", 3)

        def function(item):
            ran.append(item)
            with open("runs", "a") as file:
                print(item, file=file)
            if len(ran) == 5:  # No rank runs ahead, so the two that are to die get this far.
                pathlib.Path(f"{device.member}").touch()
                for member in range(4):
                    await_file(f"{member}")
                die_if(device.member in (0, 2))
            return item * item

        results = device.map(function, range(60) if device.rank == 0 else None)
        print(results == [n * n for n in range(60)], part.all_gather(device.member))
        print(device.recv(0) if device.member == 3 else device.size)
    """
    result = run(tmp_path, source, 4, transport)
    assert result.lines(1) == ["True [1 3]", "2"], result
    assert result.lines(3) == ["True [1 3]", "under way"], result
    assert len((tmp_path / "runs").read_text().split()) == 62


@survives
@both_transports
def test_an_item_that_keeps_killing_ranks_is_named_and_the_device_goes_on(tmp_path, transport):
    source = """
        try:
            device.map(lambda item: die_if(item == "bad"), ["a", "b", "bad", "c"], retries=1)
        except paradev.UnavailableError as error:
            print(error.message.partition(": each")[0], device.size, device.map(str, [1]))
    """
    result = run(tmp_path, source, 3, transport)
    assert result.stdout[4:] == "map: item 2 ('bad') has used up retries=1 1 ['1']\n", result
    assert result.stderr.count("map runs item 2 ('bad') again") == 1, result


@survives
@pytest.mark.slow
def test_the_next_ranks_items_stand_in_for_those_that_rank_0_never_shared(tmp_path):
    source = """
        def items(fatal_member):
            die_if(device.member == fatal_member)
            yield -1

        print(device.map(abs, items(0)))
        try:
            device.map(abs, items(1) if device.rank == 0 else None)
        except paradev.DataLossError as error:
            print(error.message, device.size)
    """
    result = run(tmp_path, source, 3)
    loss = "map: rank 0 was lost before it had shared its items, and the next rank has passed none"
    assert result.lines(2) == ["[1]", f"{loss} 1"], result
    assert "map takes the next rank's items" in result.stderr


@survives
@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "stall"),
    [("auto", "time.sleep(3600)"), ("mpi", "die_if(True, signal.SIGSTOP)")],
    ids=["hung", "frozen"],
)
def test_a_stuck_rank_is_evicted_but_a_map_may_outlast_the_timeout(tmp_path, transport, stall):
    source = f"""
        def function(item):
            if device.member == 0:
                is_first_time("stuck")
                {stall}
            await_file("stuck")
            time.sleep(0.4)
            return item

        print(device.map(function, range(20)) == list(range(20)), device.all_gather(device.member))
    """
    result = run(tmp_path, source, 3, transport, timeout=3)
    assert result.lines(1) == result.lines(2) == ["True [1 2]"], result


@survives
@pytest.mark.slow
def test_in_a_step_a_loss_fails_the_step_and_a_spare_has_the_earlier_results(tmp_path):
    source = """
        def early(item):
            print("early", file=sys.stderr)
            return 10 * item

        def function(item):
            die_if(item == 10 and step.number == 1 and is_first_time("died"))
            return item + step.number

        tens, state = device.map(early, range(3)), paradev.State({"total": 0})
        for step in device.steps(state, 4):
            with step:
                state.total += sum(device.map(function, tens))
            if not step.committed:
                print("failed", step.number)
        print(state.total, device.size, tens)
    """
    result = run(tmp_path, source, 2, options=["--spares", 1])
    assert result.stdout.count("138 2 [0, 10, 20]") == 2, result
    assert result.stdout.count("failed 1") == result.stdout.count("failed") == 1, result
    assert result.stderr.count("early") == 3, result


@survives
@pytest.mark.slow
def test_between_two_steps_a_map_shrinks_the_device_under_the_loop(tmp_path):
    source = """
        def function(item):
            die_if(item == 1 and is_first_time("died"))
            return item

        state = paradev.State({"sizes": ()})
        for step in device.steps(state, 3):
            with step:
                state.sizes += (device.all_reduce(1),)
            assert device.map(function, range(4)) == [0, 1, 2, 3]
        print(state.sizes)
    """
    result = run(tmp_path, source, 3)
    assert result.stdout.count("(3, 2, 2)") == 2, result


@pytest.mark.slow
def test_where_ranks_cannot_be_dropped_the_deadline_names_the_item(tmp_path):
    source = """
        def function(item):
            is_first_time(item)
            await_file("a"), await_file("b")
            if item == "b":
                await_file("raised")

        try:
            device.map(function, "ab")
        except paradev.DeadlineExceededError as error:
            is_first_time("raised")
            print(error.__notes__[-1].partition(" last ")[2])
    """
    result = run(tmp_path, source, 2, timeout=3, launcher="mpirun")
    assert result.stdout.count("began item 1 ('b')") == 2, result


@pytest.mark.slow
def test_ctrl_c_ends_the_job(tmp_path):
    source = PRELUDE + "device.map(lambda _: (print('busy', flush=True), time.sleep(3600)), 'ab')"
    with start_script(tmp_path, source, 3, args=["auto", 100]) as job:
        job.wait_for("busy", 2)
        job.press_ctrl_c()
        result = job.finish()
    assert result.code == 130, result
    assert "killing" not in result.stderr, result
