"""A spare gets the members' results of the collectives before the loop, or says that it has not."""

import pytest
from jobs import run_script

pytestmark = pytest.mark.job

FLAGS = "--spares=1", "--fault=kill:rank=0,step=2"


def test_a_spare_joins_with_the_members_results(tmp_path):
    source = """
        import os
        import numpy as np
        import paradev

        with paradev.ParallelDevice() as device:
            limit = device.all_reduce([0.5, 0.1][device.rank], "min")
            means = np.zeros(3)
            for scale in 1, 10:  # The second would take the express path.
                device.all_reduce(scale * np.arange(3.0) * (device.rank + 1), "mean", out=means)
            token = device.broadcast(os.urandom(4).hex() if device.member == 0 else None)
            noise = device.mirror(np.random.default_rng().random(5000))
            count = device.all_reduce(len(range(10)[device.rank :: device.size]))
            best = device.all_reduce((device.rank + 0.5, device.rank), max)
            drawn, flags = np.zeros(2), np.array([1 << device.rank])
            device.broadcast(np.random.random(2) if device.member == 0 else None, out=drawn)
            device.all_reduce(flags, "bitwise_or", in_place=True)
            for step in device.steps(paradev.State({}), count=4):
                with step:
                    found = limit, means.tolist(), count, token, noise.numpy().sum()
                    found += best, drawn.tolist(), flags.tolist()
                    assert device.all_gather(found, parts=True) == [found] * 2
            print(*found[:3])
    """
    result = run_script(tmp_path, source, 2, options=FLAGS)
    assert result.code == 0, result
    assert result.lines(1) == result.lines(2) == ["0.1 [0.0, 15.0, 30.0] 10"], result
    assert "runs the script alone" not in result.stderr


@pytest.mark.slow
def test_a_spare_names_the_results_that_it_cannot_have(tmp_path):
    source = """\
        import paradev

        with paradev.ParallelDevice() as device:
            total = device.all_reduce(device.rank + 1)
            part = device.split(0)
            if device.size > 1:
                top = device.all_reduce(device.rank, "max")
            offset = device.scan(5, exclusive=True)
            for step in device.steps(paradev.State({}), count=4):
                with step:
                    pass
    """
    result = run_script(tmp_path, source, 2, options=FLAGS)
    assert result.code == 0, result
    [warning] = [line for line in result.stderr.splitlines() if "runs the script alone" in line]
    calls = "all_reduce at script.py:4, split at script.py:5, scan at script.py:8, all_reduce at"
    assert f"{calls} script.py:7." in warning


@pytest.mark.slow
def test_a_spare_names_the_results_that_died_with_rank_0(tmp_path):
    source = """\
        import numpy as np
        import paradev
        from paradev.collectives.messenger import Messenger

        def lose_what_spares_are_told(messenger, peer, message, body=None, tell=Messenger.tell):
            if type(message).__name__ not in ("_Result", "_WakeUp"):
                tell(messenger, peer, message, body)

        with paradev.ParallelDevice() as device:
            if device.member == 0:  # As if it died before MPI had delivered them.
                Messenger.tell = lose_what_spares_are_told
            noise = device.mirror(np.random.default_rng().random(3))
            for step in device.steps(paradev.State({}), count=4):
                with step:
                    pass
    """
    result = run_script(tmp_path, source, 2, options=FLAGS)
    assert result.code == 0, result
    assert "members' result of mirror at script.py:12." in result.stderr, result


@pytest.mark.slow
def test_a_slow_spare_gets_the_results_before_rank_0_can_die_in_the_loop(tmp_path):
    source = """
        import time
        import numpy as np
        import paradev
        from paradev.recovery.spares import Spares

        def take_nothing_in_at_first(spares, sleep=Spares.sleep_until_steps_begin):
            with spares._group.hub.lock:
                time.sleep(1)
            sleep(spares)

        Spares.sleep_until_steps_begin = take_nothing_in_at_first
        with paradev.ParallelDevice() as device:
            noise = device.mirror(np.random.default_rng().random(5000))
            for step in device.steps(paradev.State({}), count=4):
                with step:
                    pass
            print(noise.numpy().sum())
    """
    result = run_script(tmp_path, source, 2, options=FLAGS)
    assert result.code == 0, result
    assert result.lines(1) == result.lines(2) != [], result
