"""Random States, random steps that change them, and a description of how a State would behave.

Everything follows from a seed. As a script, it runs one such State under faults.
"""

import copy
import hashlib
import json
import signal
import sys
from collections import OrderedDict, namedtuple

import ml_dtypes
import numpy as np

import paradev
from paradev.recovery import loop

Pair = namedtuple("Pair", "left right")

DTYPES = [
    *("?", "i1", "u2", "i8", "f2", "f4", "f8", ">f8", ">i4", "c16", "g", "M8[s]", "S3", "U2"),
    *(ml_dtypes.bfloat16, [("a", "u1"), ("b", "f8")], np.dtype("u1,f4", align=True)),
]
BIT_GENERATORS = np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64
ATOMS = None, True, -7, 2**80, 0.1, -0.0, float("nan"), 1 + 2j, "é\n", b"\0", np.float32(0.3)
KEYS = "a", "b", "1", 1, 2.5, (0, "x"), None
MUTABLE = dict, OrderedDict, list
_MOST_ITEMS = 400


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_array(rng, with_views):
    shape = [pick(rng, [0, 1, 2, 3, 9, 9]) for _ in range(rng.integers(4))]
    values = np.abs(rng.normal(size=shape)) * 30
    dtype = np.dtype(pick(rng, DTYPES) if rng.random() < 0.6 else "f4")
    array = np.array(np.asarray(values).astype("i8" if dtype.kind == "M" else "f8").astype(dtype))
    array = array.transpose(rng.permutation(array.ndim))
    if not (with_views and array.ndim and rng.random() < 0.4):
        return array.copy(order="K")
    return pick(rng, [array[::-1], array[..., ::2], np.broadcast_to(array, (3, *array.shape))])


def random_value(rng, with_views, depth=3):
    kind = pick(rng, ["array", "array", "atom", "generator", *["nest"] * 2 * depth])
    if kind == "array":
        return random_array(rng, with_views)
    if kind == "atom":
        return pick(rng, ATOMS)
    if kind == "generator":
        return np.random.Generator(pick(rng, BIT_GENERATORS)(rng.integers(1000)))
    items = [random_value(rng, with_views, depth - 1) for _ in range(rng.integers(4))]
    if items and rng.random() < 0.3:
        items.append(items[0])
    kind = pick(rng, [*MUTABLE, *MUTABLE, tuple, Pair])
    if kind is Pair:
        return Pair(*[*items, 0, 0][:2])
    if kind in (list, tuple):
        return kind(items)
    return kind(zip([KEYS[i] for i in rng.permutation(len(KEYS))], items, strict=False))


def random_fields(seed, prefix, count, with_views):
    rng = np.random.default_rng(seed)
    return {
        f"{prefix}{n}": [Pair(0, 0), random_value(rng, with_views), random_value(rng, with_views)]
        for n in range(count)
    }


def torch_fields(seed):
    import torch

    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 2),
        torch.nn.BatchNorm2d(3),
        torch.nn.Dropout(0.2),
        torch.nn.Flatten(),
        torch.nn.Linear(12, 12),
        torch.nn.Linear(12, 12),
    )
    model[0].to(memory_format=torch.channels_last)
    model[5].weight = model[4].weight
    optimizer = pick(np.random.default_rng(seed), [torch.optim.AdamW, torch.optim.RMSprop])
    optimizer = optimizer(model.parameters(), 0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]),
        "noise": torch.Generator().manual_seed(seed),
        "tensors": [torch.randn(9, 5).T, torch.randn(4).bfloat16()],
    }


def contents(value):
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


def everything_in(value):
    """With repeats, so that the order does not depend on which objects are the same."""
    return [value, *(found for item in contents(value) for found in everything_in(item))]


def change(rng, state, names, with_views):
    """Makes one random change, in place or by replacement, that depends on what is there."""
    values = everything_in([getattr(state, name) for name in names])[1:]
    target = pick(rng, [value for value in values if type(value) in MUTABLE])
    kind = pick(rng, ["new", "tie", "cut", "remove", "reorder", "draw", "spawn", "sum", "field"])
    generators = [value for value in values if isinstance(value, np.random.Generator)]
    arrays = [v for v in values if isinstance(v, np.ndarray) and v.dtype.kind == "f" and v.ndim]
    if kind == "field":
        name = pick(rng, names)
        setattr(state, name, list(getattr(state, name)))
    elif kind == "reorder" or len(values) > _MOST_ITEMS * len(names):
        _reverse(target)
    elif kind == "remove" and target:
        del target[pick(rng, list(target) if isinstance(target, dict) else range(len(target)))]
    elif kind in ("tie", "cut"):
        found = pick(rng, values)
        if not any(item is target for item in everything_in(found)):
            _put(rng, target, found if kind == "tie" else copy.deepcopy(found))
    elif kind == "draw" and generators:
        # A 32-bit draw leaves half of its bits waiting in the bit generator.
        _put(rng, target, pick(rng, generators).integers(9999, size=3, dtype=np.int32))
    elif kind == "spawn" and generators:
        _put(rng, target, pick(rng, generators).spawn(2)[1])
    elif kind == "sum" and arrays:  # The order of addition follows the layout.
        array = pick(rng, arrays)
        _put(rng, target, np.cos(array + array.sum(axis=0)))
    else:
        _put(rng, target, random_value(rng, with_views, 2))


def _put(rng, target, value):
    if isinstance(target, dict):
        target[pick(rng, KEYS)] = value
    elif target and rng.random() < 0.5:
        target[rng.integers(len(target))] = value
    else:
        target.insert(rng.integers(len(target) + 1), value)


def _reverse(target):
    if isinstance(target, list):
        target.reverse()
    for key in list(target)[::-1] if isinstance(target, dict) else ():
        target[key] = target.pop(key)


def change_torch(rng, state, step):
    import torch

    def backward(shard):
        inputs = torch.tensor(np.random.default_rng(shard).normal(size=(4, 2, 3, 3))).float()
        (state.model(inputs).square().mean() * scale).backward()

    scale = torch.rand((), generator=state.noise)
    step.sum(backward, range(3))
    state.optimizer.step()
    state.schedule.step()
    layer = pick(rng, list(state.model))
    layer.train(not layer.training)
    bias = state.model[pick(rng, [0, 4])].bias
    bias.requires_grad_(not bias.requires_grad)
    state.tensors[0].add_(state.tensors[0].sum(0).sin())
    state.tensors[1] = (state.tensors[1] + scale).flip(0)
    state.tensors[0] = state.tensors[0].T


def communicate(rng, device, state, name):
    """Adds a value that has been through the device, and is the same on any number of ranks."""
    value, rank, size = random_array(rng, with_views=True), device.rank, device.size
    route = pick(rng, ["ring", "broadcast", "split"])
    if route == "ring":
        value = device.send_recv(value, dest=(rank + 1) % size, source=(rank - 1) % size)
    elif route == "broadcast":
        value = device.broadcast(value, size - 1)
    else:
        with device.split(rank % 2, -rank) as part:
            value = part.all_gather(value, parts=True)[-1]
    getattr(state, name).append(value)


def describe(value, seen):
    """All that decides how a value behaves. An object that was `seen` before is given by number."""
    kind = type(value).__name__
    if isinstance(value, tuple):
        return [kind, *(describe(item, seen) for item in value)]
    if isinstance(value, np.generic):
        return [kind, repr(value)]
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return repr(value)
    if id(value) in seen:
        return f"the same as {seen[id(value)][0]}"
    seen[id(value)] = len(seen), value
    if isinstance(value, dict):
        return [kind, *([repr(key), describe(item, seen)] for key, item in value.items())]
    if isinstance(value, list):
        return [kind, *(describe(item, seen) for item in value)]
    if isinstance(value, np.ndarray):
        return [str(value.dtype), *_layout(value.shape, value.strides), _hashed(value.tolist())]
    if isinstance(value, np.random.Generator):
        twin = copy.deepcopy(value)
        draws = twin.integers(9999, size=3, dtype=np.int32).tolist(), twin.spawn(1)[0].random()
        return [repr(value).split(" at ")[0], _hashed(draws)]
    return _describe_torch(value, seen)


def _describe_torch(value, seen):
    import torch

    if isinstance(value, torch.Tensor):
        layout = _layout(value.shape, value.stride())
        return [str(value.dtype), value.requires_grad, *layout, _hashed(value.tolist())]
    if isinstance(value, torch.Generator):
        return _hashed(value.get_state().tolist())
    if isinstance(value, torch.nn.Module):
        modes = [module.training for module in value.modules()]
        return [modes, describe(value.state_dict(keep_vars=True), seen)]
    return describe(copy.deepcopy(value.state_dict()), {})


def _layout(shape, strides):
    pairs = zip(shape, strides, strict=True)
    return [list(shape), [stride if length > 1 and all(shape) else 0 for length, stride in pairs]]


def _hashed(value):
    return hashlib.sha1(repr(value).encode()).hexdigest()[:10]


class Trial:
    """One random State and its steps. Each member also has a random nest of its own."""

    def __init__(self, seed, fields, *, member=None, with_views=True, with_torch=False):
        self.seed, self.member = seed, member
        self.with_views, self.with_torch = with_views, with_torch
        self.fields = random_fields(seed, "f", fields, with_views)
        self.nests = list(self.fields)
        self.per_rank = {} if member is None else random_fields([seed, member], "own", 1, True)
        if with_torch:
            self.fields |= torch_fields(seed)

    def make_state(self, **options):
        return paradev.State(self.fields, per_rank=self.per_rank, **options)

    def change_nests(self, state, number):
        rng = np.random.default_rng([self.seed, 1, number])
        for _ in range(3 * len(self.nests) + 5):
            change(rng, state, self.nests, self.with_views)
        rng = np.random.default_rng([self.seed, 2, number, self.member or 0])
        for _ in range(5 if self.per_rank else 0):
            change(rng, state, list(self.per_rank), self.with_views)

    def take_step(self, device, state, step):
        self.change_nests(state, step.number)
        rng = np.random.default_rng([self.seed, 3, step.number])
        communicate(rng, device, state, pick(rng, self.nests))
        if self.with_torch:
            change_torch(rng, state, step)

    def describe(self, state):
        seen = {}
        return {name: describe(getattr(state, name), seen) for name in self.fields | self.per_rank}


def main(seed, fields, with_torch, count, deaths, checkpoint):
    """Each member writes the State after each step. `deaths` gives the step of a member's."""
    loop._SPARE_SECONDS = 150  # The spare may still be importing torch.
    with paradev.ParallelDevice() as device:
        trial = Trial(seed, fields, member=device.member, with_torch=with_torch)
        state = trial.make_state(checkpoint=checkpoint, save_every=2)
        for step in device.steps(state, count):
            with step:
                trial.take_step(device, state, step)
                if deaths.get(str(device.member)) == step.number:
                    signal.raise_signal(signal.SIGKILL)
            if step.committed:
                with open(f"member-{device.member}-step-{step.number}.json", "w") as file:
                    json.dump(trial.describe(state), file)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
