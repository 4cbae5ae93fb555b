"""The arguments of `Blocks` and `Tiles`, how keys are dealt, and a gather after a loss."""

import numpy as np
import pytest
from jobs import MPI, run_script

from paradev import Blocks, InvalidArgumentError, State, Tiles
from paradev.recovery.blocks.keys import owner_of, run_of
from paradev.recovery.tree_sum import own_shards


def test_blocks_are_dealt_as_numpy_splits_and_as_a_sum_deals_its_shards():
    for count in range(1, 20):
        for size in range(1, 9):
            for rank, places in enumerate(np.array_split(np.arange(count), size)):
                assert list(run_of(count, rank, size)) == list(places)
                assert run_of(count, rank, size) == own_shards(count, rank, size)
                assert all(owner_of(place, count, size) == rank for place in places)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: Blocks(0, float), "at least one key"),
        (lambda: Blocks("abc", float), "a count or a list"),
        (lambda: Blocks({"a", "b"}, float), "a count or a list"),
        (lambda: Blocks(2.0, float), "a count or a list"),
        (lambda: Blocks([1, np.int8(1)], float), "the key 1 twice"),
        (lambda: Blocks([(1, 0.5)], float), "a key is an int"),
        (lambda: Blocks([True], float), "a key is an int"),
        (lambda: Blocks(2, np.zeros(2)), "make must be a function"),
        (lambda: Tiles((2, 0), float), "tiles along each axis"),
        (lambda: Tiles((), float), "tiles along each axis"),
        (lambda: State({"a": {"u": Blocks(2, float)}}), "state.a: it holds Blocks"),
        (lambda: State({}, per_rank={"u": Tiles(2, float)}), "not in per_rank"),
        (lambda: State({"u": Blocks(2, float)}, per_rank={"u": 0}), "in both"),
        (lambda: State({}, safe_every="often"), "safe_every"),
        (lambda: State({}, safe_every=-1), "safe_every"),
    ],
)
def test_a_bad_argument_is_refused_at_once(call, text):
    with pytest.raises(InvalidArgumentError, match=text):
        call()


@pytest.mark.job
@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")
def test_after_a_loss_and_a_shrink_gather_gives_every_block_or_names_the_lost(tmp_path):
    source = """
        import signal
        import numpy as np
        import paradev

        device = paradev.ParallelDevice()

        def run(count, safe_every, constant=False):
            tiles = paradev.Tiles(count, lambda key: np.array(key), constant=constant)
            state = paradev.State({"u": tiles}, safe_every=safe_every)
            for step in device.steps(state, 3):
                with step:
                    if not constant:
                        state.u.update({key: tile + 10 for key, tile in state.u.items()})
            return state

        states = [run(4, 0, constant=True), run(1, 0), run(4, 0), run(4, None)]
        if device.member == 1:
            signal.raise_signal(signal.SIGKILL)
        try:
            states[0].u.gather()
            device.barrier()
        except paradev.UnavailableError:
            device.shrink()
        for state in states:
            try:
                print(state.u.gather())
            except paradev.DataLossError as error:
                print("lost", str(error).split(": ")[-1])
    """
    result = run_script(tmp_path, source, 3)
    assert result.code == 0, result
    assert result.lines(0) == ["[0 1 2 3]", "[30]", "lost (2,)", "[30 31 32 33]"], result
    assert result.lines(2) == ["None", "None", "lost (2,)", "None"], result
