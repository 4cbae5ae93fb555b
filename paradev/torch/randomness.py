"""Giving each rank random numbers of its own, where one process would draw them for each example.

Ranks that are seeded alike draw alike. A script relies on that for what the whole batch shares,
such as a split of the data or noise that is added to the weights. So generators that are shared
stay so, and a model's forward pass and the loading of a batch are given other streams.
"""

from __future__ import annotations

import contextlib
import random
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from paradev.parallel_device import ParallelDevice
from paradev.recovery.spares import unseen_by_spares

# The upper half of a seed of ours. It is part of the generator's state, so a stream is still known
# for a rank's own when activation checkpointing comes back to it.
_MARK = 0x70617261


def global_generators() -> list[torch.Generator]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch's default generators for the length of a block."""
    generators = global_generators()
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextlib.contextmanager
def all_seeded(seed: int) -> Iterator[None]:
    """Seeds torch's, numpy's and Python's global generators, on which augmentations draw."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with seeded(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class OwnStreams:
    """One device's random streams. A rank's is a function of the shared one, and of the rank."""

    def __init__(self, device: ParallelDevice) -> None:
        self._device = weakref.ref(device)
        self._seeds: list[int] = []
        """Those of the global generators, when the ranks last compared them."""
        self._alike: list[int] = []
        """The places of those that some ranks had in common."""
        self._checksum = 0
        self._has_drawn = False

    def compare_seeds(self, device: ParallelDevice, *, parts_ways: bool = False) -> None:
        """Finds the generators that ranks have seeded alike, and leaves the others. Collective.

        With `parts_ways`, rank 0 alone has drawn from the CPU's generator. The script cannot then
        rely on that being shared, so the other ranks get new seeds if they need them.
        """
        with unseen_by_spares(device._group):
            everyones = device.all_gather(_seeds(), parts=True, name="seeds")
        # A spare is alone for now, and takes it that the ranks which it will join are seeded alike.
        columns = enumerate(zip(*everyones * (1 + device._spares.is_spare), strict=False))
        self._alike = [place for place, seeds in columns if len(set(seeds)) < len(seeds)]
        if parts_ways and 0 in self._alike:
            self._alike.remove(0)
            if device.rank:
                torch.default_generator.manual_seed(_own_seed(device))
        self._seeds = _seeds()
        self.begin_batch()

    def attach(self, model: Module) -> None:
        """Wraps the model's call. Unlike a hook, that is left out of its copies and pickles."""
        if type(model).forward is not torch.nn.Module.forward:
            inner = model._compiled_call_impl or model._call_impl
            model._compiled_call_impl = _OwnStreamCall(
                self, inner.inner if type(inner) is _OwnStreamCall else inner
            )
        else:  # a container, whose parts are called one by one
            for part in model.children():
                self.attach(part)

    def begin_batch(self) -> None:
        self._checksum, self._has_drawn = self._checksum_of_alike(), False

    def has_drawn_alike(self) -> bool:
        """Says whether the script drew from a shared stream since its batch or last pass."""
        self._note_draws()
        has_drawn = self._has_drawn
        self.begin_batch()
        return has_drawn and _seeds() == self._seeds

    def is_needed(self) -> bool:
        group, seeds = (device := self._device()) and device._group, _seeds()
        if not group or group.size == 1 or group.gate.barred_because or group.closed_because:
            return False
        is_capturing = len(seeds) > 1 and torch.cuda.is_current_stream_capturing()
        if is_capturing or torch._C._are_functorch_transforms_active() or seeds[0] >> 32 == _MARK:
            return False
        return bool(self._alike) or seeds != self._seeds

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        self._note_draws()
        with seeded(_MARK << 32 | _own_seed(self._device())):
            start = _checksum()
            yield
            has_drawn = _checksum() != start
        if has_drawn:  # Or the next stream would be the same.
            torch.rand((), device="cpu")
        self._checksum = self._checksum_of_alike()

    def _note_draws(self) -> None:
        self._has_drawn |= self._checksum != self._checksum_of_alike()

    def _checksum_of_alike(self) -> int:
        generators = global_generators()
        return _checksum([generators[place] for place in self._alike])


class _OwnStreamCall:
    """Calls a model with torch's generators on this rank's own stream."""

    def __init__(self, streams: OwnStreams, inner: Callable[..., object]) -> None:
        self._streams, self.inner = streams, inner

    def __call__(self, /, *inputs: object, **options: object) -> object:
        if torch.compiler.is_compiling() or not self._streams.is_needed():
            return self.inner(*inputs, **options)
        with self._streams.drawing():
            return self.inner(*inputs, **options)


def _own_seed(device: Any) -> int:
    return zlib.crc32(b"%d" % device.rank, _checksum())


def _seeds() -> list[int]:
    return [generator.initial_seed() for generator in global_generators()]


def _checksum(generators: list[torch.Generator] | None = None) -> int:
    total = 0
    for generator in global_generators() if generators is None else generators:
        total = zlib.crc32(generator.get_state().numpy(), total)
    return total
