"""Live objects: the modules, optimisers, tensors and generators of torch that a State holds.

They change in place, and refer to each other. So a State holds the user's own objects, and a
recovery gives them their earlier contents back. This module says what that takes, and
`torch/state/objects.py` does it. A process that has not imported torch has no live objects.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

from paradev.checkpoints.codec import KeyPath, StandIn
from paradev.recovery.notices import Notices, name_path
from paradev.values import containers
from paradev.values.adapters import Slot

Undo = Callable[[], None]

Objects = Mapping[KeyPath, object]
"""Live objects, each at the first path that leads to it."""

Overlap = list[tuple[KeyPath, str | None, int]]
"""Tensors in one memory: for each a path, its name if a module stands there, and its first byte."""

Restore = Callable[[object, StandIn, KeyPath], object]
"""Takes the present value at a path and the saved one, and gives the object that is to be there."""


class Notes(TypedDict, total=False):
    """What a tree of values cannot show. Checkpoints store these keys, and early ones lack some."""

    ties: dict[KeyPath, KeyPath]
    """For an object that stands in several places, its first path."""
    origins: dict[KeyPath, KeyPath | str]
    """For each live object, its path when the steps began, or its type if a step made it."""
    traits: dict[KeyPath, Any]
    """What has changed in each live object beyond its state dict."""
    overlaps: list[Overlap]
    forms: dict[KeyPath, str]
    """The dtypes and shapes with which the run began."""
    shardings: list[tuple[int, int, int]]
    """The arguments that `step.shards` has had."""
    unreceived: list[str | None]
    """The names of the pair messages that were under way."""
    final_loops: int
    """How many of the State's first loops take no more steps."""
    ended: bool
    is_resumed: bool


class Origins:
    """Where the live objects stood when a State began its steps.

    Every process of a job, and of its resumptions, makes these objects itself, and the user's code
    and their optimisers refer to them. So saved contents go into the object that *began* in the
    same place, wherever the steps have moved it since.
    """

    def __init__(self, objects: dict[KeyPath, object]) -> None:
        self.objects = objects
        self.hashes: dict[int, dict[tuple[str, str, str], str]] = {}
        """By an object's id, the hashes of its attributes at that time."""
        self.resets: list[Undo] = []
        """What gives them those attributes back, to which stored `traits` are changes."""
        self.group_counts: dict[int, int] = {}
        """By an optimiser's id, how many parameter groups it had."""
        self._paths = {id(live): path for path, live in reversed(objects.items())}

    def path_of(self, live: object) -> KeyPath | None:
        """Gives None for an object that a step made."""
        return self._paths.get(id(live))


class Frozen(ABC):
    """The tensors that a State was told no step changes, and that it therefore does not copy."""

    @abstractmethod
    def tensors(self) -> list[object]:
        """Lists those that need no gradient at present, in an order that all ranks share."""

    @abstractmethod
    def review(self, *, is_thorough: bool) -> None:
        """Settles which the next step spares. If it `is_thorough`, it reads them all."""

    @abstractmethod
    def spares(self, tensor: Any, /) -> bool:
        """Says whether it is one of them, or another object for the same elements."""

    @abstractmethod
    def protect(self, optimizer: Any, /) -> None:
        """Copies those that an optimiser is about to update, since the step has thawed them."""

    @abstractmethod
    def forget(self) -> None:
        """Takes whatever they hold at the next review for their right values."""

    @abstractmethod
    def roll_back(self) -> str:
        """Undoes what it can. If one has changed beyond that, it says so."""


class ObjectAdapter(ABC):
    """What a State must know of a library's objects."""

    @abstractmethod
    def is_live(self, value: object, /) -> bool:
        """Says whether it is an object that this adapter can hold."""

    @abstractmethod
    def has_identity(self, live: object, /) -> bool:
        """Says whether others may refer to it, as an optimiser does to a parameter."""

    @abstractmethod
    def check_field(self, value: object, where: str) -> None:
        """Raises InvalidArgumentError if a State could not recover this field."""

    @abstractmethod
    def check_together(self, fields: object) -> None:
        """Raises InvalidArgumentError if an object changes others that are not among the fields."""

    @abstractmethod
    def blocks_of(self, live: object, /) -> tuple[int, Callable[[int], object]] | None:
        """Gives the arguments of `Blocks`, for an object that keeps its contents in some.

        It must replace the tensors there, and never write to them, since no step copies them.
        """

    @abstractmethod
    def with_blocks(self, saved: Any, blocks: Mapping[Any, Any]) -> object:
        """Makes the whole state dict of such an object, from what a checkpoint has."""

    @abstractmethod
    def frozen(self, given: object, notices: Notices) -> Frozen:
        """Checks the argument `frozen` of a State."""

    @abstractmethod
    def capture(self, objects: list[object], frozen: Frozen | None) -> list[Undo]:
        """Gives the calls that, in order, return these objects to their present contents."""

    @abstractmethod
    def stand_in(self, live: object, /, *, copies: bool) -> StandIn:
        """Gives an object's contents as plain values, which without `copies` are views."""

    @abstractmethod
    def origins_of(self, objects: Objects) -> Origins:
        """Takes these for the objects with which the steps begin."""

    @abstractmethod
    def notes_on(self, objects: Objects, origins: Origins, fields: Container[Hashable]) -> Notes:
        """Gives the `origins`, `traits` and `overlaps` of the objects in the named fields."""

    @abstractmethod
    def restorer(self, notes: Sequence[Notes], origins: Origins, *, is_fresh: bool) -> Restore:
        """Gives what undoes `stand_in`. Only a State that `is_fresh` takes the saved `traits`."""

    @abstractmethod
    def join(self, overlap: Overlap, objects: Objects, /) -> None:
        """Makes restored tensors share memory as the saved ones did."""


TORCH = Slot[ObjectAdapter]("torch", "state.objects")


def is_live(value: object) -> bool:
    adapter = TORCH.if_in_use()
    return adapter is not None and adapter.is_live(value)


def keeps_identity(value: object) -> bool:
    """Says whether it is a live object that a State holds as it is. Other values are copied."""
    return is_live(value) and TORCH.adapter.has_identity(value)


def name_blocks_of(path: KeyPath) -> str:
    """Names the blocks of the object that began there. No field of the user's has such a name."""
    return name_path(path).removeprefix("state.") + ".state"


def live_objects(nest: object) -> Iterator[object]:
    """Yields those in a nest of a State's containers, as often as each stands there."""
    if TORCH.if_in_use():
        yield from filter(is_live, containers.leaves(nest))
