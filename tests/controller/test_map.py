"""`device.map` from a controller."""

import dataclasses

import numpy as np
import pytest
from jobs import run_script
from numpy.testing import assert_array_equal

import paradev
from paradev import InvalidArgumentError

pytestmark = pytest.mark.job


def test_results_come_back_as_plain_values_in_order(device):
    @dataclasses.dataclass
    class Task:
        length: int

    tasks = [Task(length) for length in (3, 0, 600_000, *range(20))]
    found = device.map(lambda task: (task, np.arange(task.length)), iter(tasks))
    assert [task for task, _ in found] == tasks
    for task, array in found:
        assert_array_equal(array, np.arange(task.length))
    assert device.map(abs, []) == []


@pytest.mark.parametrize("count", [1, 9])
def test_an_exception_keeps_its_type_and_drops_no_message(device, count):
    class BadItemError(Exception):
        def __init__(self, what):
            super().__init__(f"too {what}")

    def check(item):
        if item == count - 1:
            raise BadItemError("late")

    device.send(device.pack([1, 10, 100]), [1, 2, 0])
    with pytest.raises(BadItemError, match=r"^too late") as caught:
        device.map(check, range(count))
    notes = "\n".join(caught.value.__notes__)
    assert (f"item {count - 1}" in notes, notes.count(", in check")) == (True, 1)
    assert device.unpack(device.recv([2, 0, 1])) == [100, 1, 10]


def test_an_exception_that_cannot_travel_keeps_its_text(device):
    def fail(item):
        raise KeyError("no such row", (each for each in ()))

    with pytest.raises(paradev.UnknownError, match="no such row"):
        device.map(fail, range(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda device: device.map(3, [1]), "a function of one item"),
        (lambda device: device.map(abs, None), "needs items"),
        (lambda device: device.map(abs, [1], retries=-1), "retries"),
        (lambda device: device.map(abs, [(each for each in ())]), "cannot be sent"),
        (lambda device: device.map(lambda n: (each for each in ()), [1]), "cannot be sent"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_device_usable(device, call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(device)
    assert device.map(abs, [-1, 2]) == [1, 2]


@pytest.mark.slow
def test_a_map_outlasts_deaths_and_a_frozen_rank_and_yields_to_ctrl_c(tmp_path):
    source = """
        import os, signal, time
        import paradev, pytest

        def once(blow):
            def square(n):
                if n == 7 and not os.path.exists(blow.name):
                    open(blow.name, "w").close()
                    os.kill(os.getpid(), blow)
                return n * n
            return square

        def interrupt(n, controller=os.getpid()):
            if n == 0:
                os.kill(controller, signal.SIGINT)
            while True:
                time.sleep(0.01)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        squares = [n * n for n in range(20)]
        with paradev.spawn(5, timeout=8) as device:
            part, x = device.split(0), device.pack([1, 2, 4, 8, 16])
            with pytest.raises(KeyboardInterrupt):
                device.map(interrupt, range(9))
            os.kill(device.unpack(device.run(lambda own: os.getpid()))[0], signal.SIGKILL)
            device.mirror(1)
            assert (device.map(lambda n: n * n, range(20)), device.size) == (squares, 4)
            assert device.all_reduce(x).item() == 30
            assert (device.map(once(signal.SIGKILL), range(20)), device.size) == (squares, 3)
            assert (device.map(once(signal.SIGSTOP), range(20)), device.size) == (squares, 2)
            assert part.all_reduce(part.mirror(1)).item() == part.size == 2
            with pytest.raises(paradev.UnavailableError, match="item 1 .* retries=0"):
                device.map(lambda n: n and os.kill(os.getpid(), 9), range(2), retries=0)
            assert (device.map(abs, [-3]), device.size) == ([3], 1)
            with pytest.raises(paradev.UnavailableError, match="No rank is left"):
                device.map(lambda n: os.kill(os.getpid(), 9), [0])
        print("done")
    """
    result = run_script(tmp_path, source, 1, "python", timeout=120)
    assert (result.code, result.stdout) == (0, "done\n"), result
