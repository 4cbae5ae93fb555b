"""No batch is skipped or repeated in silence, and nor is anything else that a step draws on."""

import contextlib
import itertools
import os
import random
import signal

import pytest
import torch
from jobs import MPI, run_script
from pytorch.sources import Cursor, Loader, Numbers, Shuffled
from torch.utils.data import DataLoader

import paradev
from paradev.torch import StepLoader, StepStream

pytestmark = pytest.mark.torch


class Noisy:
    def __iter__(self):
        return (torch.rand(()).item() + random.random() for _ in range(20))


class Rewinding(Cursor):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.fixture
def device():
    with paradev.ParallelDevice() as device:
        yield device


def read(device, state, count, take, fail_at=None):
    """Appends to `state.seen`. The step `fail_at` reads, is undone, and ends the loop."""
    with contextlib.suppress(ZeroDivisionError):
        for step in device.steps(state, count):
            with step:
                state.seen += take(step)
                1 / (step.number != fail_at)


def streaming(device, source, count, fail_at=(), **options):
    state = paradev.State({"stream": StepStream(source), "seen": []}, **options)
    for number in *fail_at, None:
        read(device, state, count, lambda step: state.stream.take(step, 2), number)
    return state.seen


@pytest.mark.parametrize(
    ("make", "is_read_again"),
    [
        (lambda: Numbers(15), False),
        (Loader, False),
        (lambda: Rewinding(0), False),
        (lambda: Shuffled(15), True),
        (lambda: range(15), True),
    ],
)
def test_a_step_stream_gives_each_item_once(device, tmp_path, caplog, make, is_read_again):
    streaming(device, make(), 3, fail_at=[0, 2], checkpoint=tmp_path)
    found = streaming(device, make(), 9, fail_at=[3, 7, 8], checkpoint=tmp_path)
    assert found == list(itertools.islice(make(), 18))
    assert ("read again from its start" in caplog.text) == is_read_again


def test_a_resume_rereads_one_item_and_augmentations_repeat(device, tmp_path):
    streaming(device, Numbers(99), 20, checkpoint=tmp_path)
    streaming(device, source := Numbers(99), 21, checkpoint=tmp_path)
    assert source.reads == 3
    clean = streaming(device, Noisy(), 5)
    assert len(set(clean)) == 10
    assert streaming(device, Noisy(), 5, fail_at=[2]) == clean


def test_a_stream_that_cannot_be_brought_back_is_refused(device, tmp_path):
    streaming(device, range(9), 2, checkpoint=tmp_path)
    with pytest.raises(paradev.DataLossError, match="gave another item 3"):
        streaming(device, range(1, 9), 3, checkpoint=tmp_path)
    with pytest.raises(paradev.InvalidArgumentError, match="can be read again"):
        StepStream(iter(range(9)))
    stream = StepStream(range(9))
    with pytest.raises(paradev.FailedPreconditionError, match="not in the loop's State"):
        read(device, paradev.State({"seen": []}), 1, stream.take)
    state = paradev.State({"stream": stream, "seen": []})
    with pytest.raises(paradev.FailedPreconditionError, match="not within step"):
        read(device, state, 1, lambda step: step.sum(lambda _: stream.take(step), [0]))
    with pytest.raises(paradev.FailedPreconditionError, match="inside `with step:`"):
        stream.take(next(device.steps(state, 1)))


class Signalled:
    def __len__(self):
        return 9

    def __getitem__(self, row):
        os.kill(os.getpid(), signal.SIGTERM)
        return row


@pytest.mark.filterwarnings("ignore:This (DataLoader will create|process)")
def test_a_loaders_worker_outlasts_a_sigterm_that_is_not_its_ranks(device):
    loader, state = (
        StepLoader(Signalled(), 3, 1, collate_fn=list, num_workers=1),
        paradev.State({"seen": []}),
    )
    read(device, state, 3, lambda step: loader.shards(step)[0])
    assert sorted(state.seen) == list(range(9))


class AsDataset(Numbers, torch.utils.data.IterableDataset):
    pass


class Mapped(Numbers):
    def __iter__(self):
        return map(self.note, range(self.start, self.length))

    def note(self, number):
        self.position = number + 1
        return number


BARE = [
    (lambda: Numbers(9), iter),
    (Loader, iter),
    (lambda: Mapped(9), iter),
    (
        lambda: AsDataset(9),
        lambda source: iter(DataLoader(source, None, generator=torch.Generator())),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("make", "open_"), BARE)
@pytest.mark.parametrize("recovery", ["rollback", "resume"])
def test_a_bare_source_may_be_opened_anew_but_not_read_on(
    device, tmp_path, caplog, make, open_, recovery
):
    def make_state():
        return paradev.State({"source": make(), "seen": []}, checkpoint=tmp_path)

    def take(step):
        opened[:] = opened or [open_(state.source)]
        return [next(opened[0])]

    state, opened = make_state(), []
    read(device, state, 2 if recovery == "resume" else 5, take, fail_at=2)
    assert caplog.text.count("StepStream") == 1
    if recovery == "resume":
        state, opened = make_state(), []
        take(None)  # a look at the first batch
    with pytest.raises(paradev.FailedPreconditionError, match=r"state.source .* open.*StepStream"):
        read(device, state, 5, take)
    opened.clear()
    read(device, state, 5, take)
    assert state.seen == [0, 1, 2, 3, 4]


class Lagging(Numbers):
    def load_state_dict(self, state):
        self.start = state["position"]


def test_a_state_dict_that_lags_behind_a_rollback_is_not_trusted(device):
    state = paradev.State({"source": Lagging(9), "seen": []})
    read(device, state, 3, lambda _: [next(iter(state.source))], fail_at=0)
    with pytest.raises(paradev.FailedPreconditionError, match="does not show a position"):
        read(device, state, 3, lambda _: [next(iter(state.source))])


GIVES_UP = """
import signal, torch, paradev

class Lagging:
    position = 0
    def __iter__(self): return self
    def __next__(self): self.position += 1
    def state_dict(self): return {"position": self.position}
    def load_state_dict(self, state): pass

state = paradev.State({"source": Lagging()}, checkpoint="saved")
with paradev.ParallelDevice() as device:
    for step in device.steps(state, 5, min_ranks=2):
        with step:
            next(state.source)
            if (device.member, step.number) == (1, 2):
                signal.raise_signal(signal.SIGKILL)
"""


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI survives a kill")
def test_a_state_dict_that_lags_is_not_saved(tmp_path):
    result = run_script(tmp_path, GIVES_UP, 2)
    assert "does not show a position" in result.stderr, result
    assert not list(tmp_path.glob("saved/step-*"))


def test_a_generator_that_has_not_begun_and_a_source_that_rewinds_are_let_be(device, tmp_path):
    for count in 2, 4:
        state = paradev.State({"a": Numbers(9), "b": Rewinding(0), "seen": []}, checkpoint=tmp_path)
        both = zip(state.a, state.b, strict=False)
        read(device, state, count, lambda step, both=both: next(both))
    assert state.seen == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_batch_that_was_read_outside_an_undone_step_is_not_skipped(device):
    state = paradev.State({"source": Rewinding(0)})

    def run():
        for step, number in zip(device.steps(state, 3), state.source, strict=False):
            with step:
                1 / (number != 1)

    with pytest.raises(ZeroDivisionError):
        run()
    with pytest.raises(paradev.FailedPreconditionError, match="moved outside `with step:`"):
        run()


@pytest.mark.parametrize("is_held", [False, True])
def test_the_global_generator_is_rolled_back_and_asked_for(device, caplog, is_held):
    torch.manual_seed(0)
    expected = [torch.rand(()).item() for _ in range(3)]
    rng = torch.manual_seed(0)
    state = paradev.State({"rng": rng if is_held else None, "seen": []})
    for fail_at in 1, None:
        read(device, state, 3, lambda step: [torch.rand(()).item()], fail_at)
    assert caplog.text.count("Add `torch.default_generator`") == (not is_held)
    assert state.seen == expected


@pytest.mark.parametrize(
    ("momentum", "is_held", "count"), [(0.9, False, 1), (0.9, True, 0), (0, False, 0)]
)
def test_an_optimiser_that_the_state_lacks_is_asked_for(device, caplog, momentum, is_held, count):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum)
    state = paradev.State({"model": model, "optimizer": optimizer if is_held else None, "seen": []})
    read(device, state, 2, lambda _: [model(torch.ones(1)).backward(), optimizer.step()])
    assert caplog.text.count("SGD, that the State does not hold") == count


def test_an_attribute_that_counts_shards_is_warned_of(device, caplog):
    model = torch.nn.Linear(1, 1)
    model.calls = 0

    def count(shard):
        model.calls += shard

    state = paradev.State({"model": model, "seen": []})
    read(device, state, 1, lambda step: [step.sum(count, [0]), count(1)])
    assert not caplog.text
    read(device, state, 3, lambda step: [step.sum(count, [1])])
    assert caplog.text.count("changed Linear.calls") == 1
