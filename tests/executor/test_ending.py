"""What becomes of pending ops and unseen errors when a script ends."""

import pytest
from jobs import run_script

pytestmark = pytest.mark.job

NOBODY_JOINS = """
    import paradev

    @paradev.register_op("fail", takes_context=True)
    def fail(context, x):
        if context.rank == context.device.size - 1:
            raise KeyError("nobody joined this")
        return x

    device = paradev.ParallelDevice()
    device.start_execute("fail", 1)
"""

CTRL_C = """
    import signal, threading
    import paradev

    gate = threading.Event()

    @paradev.register_op("hold")
    def hold(x):
        assert gate.wait(60)
        return x

    with paradev.ParallelDevice(timeout=60) as device:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        device.start_execute("hold", 1)
        try:
            if device.rank == 0:
                signal.setitimer(signal.ITIMER_REAL, 1.5)
            else:
                gate.set()
            device.all_reduce(1)
        except (KeyboardInterrupt, paradev.CancelledError) as error:
            print(type(error).__name__)
        gate.set()
        print(device.all_reduce(10 + device.rank))
"""


@pytest.mark.parametrize(("launcher", "ranks"), [("python", 1), ("paradev", 2)])
def test_an_error_that_nobody_collected_fails_the_job_at_exit(tmp_path, launcher, ranks):
    result = run_script(tmp_path, NOBODY_JOINS, ranks, launcher)
    assert result.code == 1, result
    assert "KeyError: 'nobody joined this'" in result.stderr


@pytest.mark.slow
def test_a_collective_interrupted_while_waiting_its_turn_keeps_ranks_in_step(tmp_path):
    result = run_script(tmp_path, CTRL_C, 2)
    assert result.code == 0, result
    assert result.lines(0) == ["KeyboardInterrupt", "21"]
    assert result.lines(1) == ["CancelledError", "21"]
