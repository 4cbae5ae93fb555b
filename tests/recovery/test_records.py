"""Dataclasses and JAX's arrays in a State."""

import dataclasses
import pathlib
import random

import numpy as np
import pytest
from jobs import MPI, run_script
from recovery.alone import disturbed, take_steps, undo_a_step, warnings_in
from values.records import Layer, Pair, Phase, Totals, totals

import paradev
from paradev.checkpoints import encode
from paradev.values import records


def closure(factor):
    return lambda x: factor * x


def test_undone_and_resumed_steps_end_as_plain_python_does(tmp_path, caplog):
    def fields():
        own = Pair(np.random.default_rng(1), [])
        return {"t": totals(1), "own": own, "f": Pair(closure(2), closure(3)), "best": None}

    def work(state, step):
        t, own = state.t, state.own
        t.loss = t.squared % 7 + state.f.left(1) - state.f.right(own.left.random())
        del t.squared
        t.count, t.phase = t.count + 1, Phase(3 - t.phase)
        t.layers[0] = dataclasses.replace(t.layers[0], w=np.arange(6.0)[::2] + t.layers[0].w)
        setattr(t, f"made_{t.count}", t.layers)
        own.right.append(Pair(t.loss))
        own.right[0].left += 1
        state.best = Layer(w=t.loss)

    state = disturbed(lambda folder: paradev.State(fields(), checkpoint=folder), work, 3, tmp_path)
    plain = type("Plain", (), fields())
    for _ in range(3):
        work(plain, None)
    for name in "t", "own", "best":
        assert records._spelled(getattr(state, name)) == records._spelled(getattr(plain, name))
    assert (type(state.t), state.best, state.t.phase) == (Totals, plain.best, Phase.TEST)
    assert state.t.made_2 is state.t.layers
    assert not warnings_in(caplog)


@pytest.mark.parametrize("seed", range(20))
def test_random_changes_are_undone_in_the_same_objects(seed):
    rng, made = random.Random(seed), []

    def value(depth):
        kind = rng.choice([Pair, Layer, list, tuple, None] if depth else [None])
        if kind is None:
            return rng.choice([rng.random(), np.arange(4)[::2] + depth, "text"])
        item = value(depth - 1)
        return Layer(w=item) if kind is Layer else Pair(item) if kind is Pair else kind([item])

    def change(state, step):
        for pair in rng.sample(made, 3):
            setattr(pair, rng.choice(["left", "right", "new"]), value(3))

    state = paradev.State({"pairs": [Pair(value(3)) for _ in range(5)]})
    made += state.pairs
    for count in 1, 2, 3:
        before = records._spelled(state.pairs)
        undo_a_step(state, change)
        assert records._spelled(state.pairs) == before
        assert list(map(id, state.pairs)) == list(map(id, made))
        take_steps(state, count, change)


def test_its_arrays_are_read_only_and_its_caches_go_with_the_step():
    state = paradev.State({"t": totals(1)})
    with pytest.raises(ValueError, match="read-only"):
        state.t.layers[0].w += 1

    def work(state, step):
        state.t.loss = 10
        assert state.t.squared == 100

    undo_a_step(state, work)
    assert state.t.squared == 9


def test_what_could_not_come_back_is_refused(tmp_path):
    with pytest.raises(paradev.InvalidArgumentError, match=r"state.p\['left'\].*builtins.set"):
        paradev.State({"p": Pair({1})})

    def work(state, step):
        state.p.left = pathlib.PurePath(f"made in step {step.number}")

    with pytest.raises(paradev.InvalidArgumentError, match=r"p\['left'\].*resume would lack it"):
        take_steps(paradev.State({"p": Pair(None)}), 2, work)
    take_steps(paradev.State({"p": Pair(np.sin)}, checkpoint=tmp_path), 1)
    with pytest.raises(paradev.FailedPreconditionError, match=r"p\['left'\] is sin .* none"):
        take_steps(paradev.State({"p": Pair(np.cos)}, checkpoint=tmp_path), 2)


def test_blocks_hold_dataclasses(tmp_path):
    def make(folder):
        blocks = paradev.Blocks(3, lambda key: Pair(np.full(2, key), closure(key)))
        return paradev.State({"u": blocks}, checkpoint=folder)

    def work(state, step):
        for block in state.u.values():
            block.left = block.right(block.left) + 1

    state = disturbed(make, work, 2, tmp_path)
    assert [block.left[0] for block in state.u.values()] == [1, 3, 11]


def test_a_class_that_is_absent_or_has_changed():
    stored = encode(Pair(1, "a"), "value")
    absent = dataclasses.replace(stored, tree=stored.tree.replace("Pair", "Absent")).decode()
    assert repr(absent) == "Absent(left=1, right='a')"
    with pytest.raises(paradev.FailedPreconditionError, match="does not fit its class"):
        dataclasses.replace(stored, tree=stored.tree.replace("Pair", "Layer")).decode()


def test_a_file_cannot_call_a_setter_or_a_finaliser_or_take_a_namesake():
    calls = []

    class Plain:
        def __del__(self):
            calls.append("plain")

    @dataclasses.dataclass
    class Cleaner:
        def __del__(self):
            calls.append("cleaner")

    @dataclasses.dataclass
    class Namesake:
        other: int

    @dataclasses.dataclass
    class Setter:
        left = property(fset=lambda self, value: calls.append("setter"))

    stored = encode(Pair(1), "value")
    for cls in Plain, Cleaner, Namesake, Setter:
        tree = stored.tree.replace("Pair", cls.__qualname__)
        found = dataclasses.replace(stored, tree=tree).decode()
        assert isinstance(found, Setter if cls is Setter else records.Unknown)
        assert vars(found) == {"left": 1, "right": None}
    assert calls == []


@pytest.mark.torch
def test_a_dataclass_may_hold_a_torch_dtype_and_lie_in_a_state_dict(tmp_path):
    import torch

    class Meter:
        def __init__(self):
            self.sums = Pair(torch.zeros(2))

        def state_dict(self):
            return {"sums": self.sums}

        def load_state_dict(self, saved):
            self.sums = saved["sums"]

    def make(folder):
        return paradev.State({"meter": Meter(), "options": Pair(torch.half)}, checkpoint=folder)

    def work(state, step):
        state.meter.sums.left += torch.tensor([1, step.number])

    state = disturbed(make, work, 2, tmp_path)
    assert (state.meter.sums.left.tolist(), state.options) == ([2, 1], Pair(torch.half))


JAX_JOB = """
    import sys, zlib
    sys.path.insert(0, {tests!r})
    import jax, jax.numpy as jnp, numpy as np
    from values.trees import assert_same, training
    import paradev

    donating = jax.jit(lambda t, g: jax.tree.map(lambda a, b: a + b, t, g), donate_argnums=0)
    next_key = jax.jit(lambda key: jax.random.split(key)[0], donate_argnums=0)

    def advance(state, total):
        state.t, state.key = donating(state.t, training(1)), next_key(state.key)
        for key in state.u:
            state.u[key] = donating(state.u[key], training(key))
        state.t = donating(state.t, total(lambda key: state.u[key], state.u))

    class Plain:
        t, key, u = training(0), jax.random.key(3), {{key: training(key) for key in range(2)}}

    def plain_total(function, keys):
        return jax.tree.map(lambda a, b: a + b, *map(function, keys))

    def fields():
        return {{"t": training(0), "key": jax.random.key(3), "u": paradev.Blocks(2, training)}}

    with paradev.ParallelDevice() as device:
        for count in 3, 5:  # The second loop resumes from the first one's checkpoint.
            state = paradev.State(fields(), checkpoint={folder!r}, safe_every=1)
            for step in device.steps(state, count):
                with step:
                    advance(state, step.sum)
        for _ in range(5):
            advance(Plain, plain_total)
        assert_same((state.t, state.key), (Plain.t, Plain.key))
        assert_same(dict(state.u), {{key: Plain.u[key] for key in state.u}})
        assert_same(paradev.load_checkpoint({folder!r})["key"], Plain.key)
        print("same")
"""


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")
def test_jax_trees_that_steps_donate_survive_a_kill_and_a_resume(tmp_path):
    tests = str(pathlib.Path(__file__).parents[1])
    script = JAX_JOB.format(tests=tests, folder=str(tmp_path / "run"))
    options = "--spares=1", "--fault=kill:rank=0,step=1"
    result = run_script(tmp_path, script, 2, options=options)
    assert (result.code, result.stdout.count("same")) == (0, 2), result


@pytest.mark.slow
def test_a_step_that_donates_or_deletes_is_undone_and_a_deleted_value_is_reported():
    import jax
    from values.trees import assert_same, training

    double = jax.jit(lambda tree: jax.tree.map(lambda x: x + x, tree), donate_argnums=0)
    next_key = jax.jit(lambda key: jax.random.split(key)[0], donate_argnums=0)
    state = paradev.State({"t": training(1), "key": jax.random.key(1)})

    def work(state, step):
        state.t, state.key = double(state.t), next_key(state.key)

    undo_a_step(state, work)
    assert_same((state.t, state.key), (training(1), jax.random.key(1)))

    def delete_all(state, step):
        for leaf in jax.tree.leaves((state.t, state.key)):
            leaf.delete()

    for _ in range(2):
        undo_a_step(state, delete_all)
        assert_same((state.t, state.key), (training(1), jax.random.key(1)))
    state.key = jax.numpy.arange(3)
    state.key.delete()
    with pytest.raises(paradev.DataLossError, match="JAX array of the State has been deleted"):
        take_steps(state, 1)


@pytest.mark.job
@pytest.mark.slow
def test_a_script_without_jax_or_the_constants_loads_the_contents(tmp_path):
    import jax
    from values.trees import training

    fields = {"t": training(2), "key": jax.random.key(5)}
    take_steps(paradev.State(fields, checkpoint=tmp_path / "run"), 1)
    script = """
        import sys, paradev
        found = paradev.load_checkpoint("run")
        print(found["t"].params.values.tolist(), found["key"].tolist(), "jax" in sys.modules)
        print("tanh" in found["t"].apply)
    """
    result = run_script(tmp_path, script, 1, "python")
    assert result.stdout.splitlines() == ["[0.0, 2.0, 4.0] [0, 5] False", "True"], result


@pytest.mark.job
@pytest.mark.slow
def test_a_controller_reduces_and_keeps_jax_trees(tmp_path):
    script = f"""
        import sys
        sys.path.insert(0, {str(pathlib.Path(__file__).parents[1])!r})
        import jax, paradev
        from values.trees import assert_same, training

        def train(device, first):
            state = paradev.State(dict(t=first))
            for step in device.steps(state, 1):
                with step:
                    state.t = step.sum(lambda _: state.t, range(2))
            return state.t

        def drive(device):
            held = device.run(lambda own: training(own.rank + 1))
            total = jax.tree.map(lambda a, b: a + b, training(1), training(2))
            doubled = jax.tree.map(lambda a: a + a, total)
            assert_same(device.unpack(device.run(train, device.all_reduce(held))), [doubled] * 2)
            held = device.run(lambda own: training(own.rank + 1).moments)
            assert_same(device.unpack(device.all_reduce(held)), [total.moments] * 2)
            found = device.unpack(device.all_reduce(device.pack([training(1), training(2)])))[0]
            assert (found.params.values.tolist(), found.params.unit) == ([0, 3, 6], 7)
            print("same")

        paradev.control(drive, timeout=60)
    """
    result = run_script(tmp_path, script, 2)
    assert (result.code, result.stdout.count("same")) == (0, 1), result
