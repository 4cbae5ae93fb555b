"""Dataclasses of every sort, at the top of a module so that pickle finds them."""

import dataclasses
import enum
import functools
from dataclasses import InitVar, dataclass, field

import numpy as np


class Phase(enum.IntEnum):
    TRAIN = 1
    TEST = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    w: object
    name: str = "dense"
    activation: object = np.tanh
    width: int = field(default=3, metadata={"static": True})


@dataclass
class Totals:
    """Its `__post_init__` must run once only."""

    layers: list
    loss: float
    scale: InitVar[float]
    phase: Phase = Phase.TRAIN
    tags: tuple = ("a", frozenset(["b", "c", "d"]))
    missing: object = None
    count: int = field(default=1, init=False)

    def __post_init__(self, scale):
        self.loss *= scale
        self.extra = {"twice": 2 * self.loss}

    @functools.cached_property
    def squared(self):
        return self.loss**2


@dataclass
class Pair:
    left: object
    right: object = None


@dataclass
class OtherPair:
    left: object
    right: object = None


def totals(n):
    return Totals([Layer(w=np.arange(3.0) + n), Layer(w=np.int16(n), name="last")], n + 0.5, 2.0)


def assert_sum_of_totals(found, numbers):
    count, total = len(numbers), sum(numbers)
    first, last = found.layers
    assert (type(found), type(first), type(last.w)) == (Totals, Layer, np.int16)
    assert first.w.tolist() == [total, total + count, total + 2 * count]
    assert last == Layer(w=total, name="last")
    assert (found.loss, found.extra) == (2 * total + count, {"twice": 4 * total + 2 * count})
    assert (found.count, found.missing, found.tags) == (count, None, totals(0).tags)
    assert found.phase is Phase.TRAIN
    assert found.squared == found.loss**2
    assert dataclasses.is_dataclass(found)
