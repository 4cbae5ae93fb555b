"""The inside of a `Blocks` field on one rank."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import xxhash

from paradev.checkpoints import Encoded, encode
from paradev.checkpoints.codec import ForConstant
from paradev.collectives.call import Call
from paradev.executor.context import Context
from paradev.process.ids import Peer
from paradev.recovery.blocks import layout
from paradev.recovery.blocks.keys import Key, Keys, name_keys
from paradev.recovery.blocks.layout import Layout
from paradev.recovery.flat import Flat, Flattener, Reviver, copied_in, take_stock
from paradev.recovery.journal import Journal
from paradev.recovery.objects import TORCH, Notes, Origins
from paradev.status import DataLossError, FailedPreconditionError, InvalidArgumentError
from paradev.values import containers
from paradev.values.arrays import byte_chunks

Values = dict[Key, Any]
"""Blocks by key."""

_ROOT = "block"
"""The first part of every path in a stored block."""
_BARRED = "the function that makes a block cannot make collectives: ranks call it unequally often"
_NO_ORIGINS = Origins({})


def fingerprint(packed: Encoded) -> str:
    """Hashes all of a packed block, alike in every process. An equal hash means no change.

    Only the contents can tell: lists change in place, and old views write to read-only arrays.
    """
    hasher = xxhash.xxh3_128(packed.tree.encode())
    for array in packed.arrays.values():
        if type(array) is np.ndarray and array.flags.c_contiguous and array.nbytes:
            hasher.update(array.reshape(-1).view(np.uint8).data)
        else:
            for chunk in byte_chunks(array):
                hasher.update(chunk.data)
    return hasher.hexdigest()


class BlockField:
    """One rank's blocks of one field, with the journal that undoes a step's changes to them.

    It has no lock, and belongs to the thread that runs the loop. A method is collective only if
    it says so, or takes a `Call`.
    """

    def __init__(
        self, name: str, keys: Keys, make: Callable[[Key], object], is_constant: bool
    ) -> None:
        self.name, self.keys, self.maker, self.is_constant = name, keys, make, is_constant
        self.values: Values = {}
        """This rank's blocks, in the order of the keys. It stays one dict."""
        self.journal = Journal({name: self.values}, is_constant=is_constant)
        self.context: Context | None = None
        self.peers: list[Peer] = []
        """The device of the last deal, and its ranks at that time."""
        self.layout: Layout | None = None
        """For tiles that have been dealt, the layout on which the ranks last agreed."""
        self.is_reshaped = False
        """Whether this rank has given a tile another shape or dtype since then."""
        self.recover: Callable[[list[Key]], Values] | None = None
        """Takes the keys that were lost after a loop's end, and gives this rank's new run."""
        self._origins: dict[Key, Origins] = {}
        self._dropped_classes: list[type] = []
        """Those of the namedtuples and records in the blocks that this rank has dropped."""

    def __str__(self) -> str:
        grid, keys = self.keys.grid, self.keys.all
        found = f"Tiles({grid}" if grid else f"Blocks([{name_keys(keys, 4)}]"
        return f"{found}{', constant=True' * self.is_constant})"

    @property
    def terms(self) -> tuple[str, str]:
        """What all ranks must agree on: a description, and the hash of the keys."""
        return f"state.{self.name} = {self}", self.keys.digest

    def is_dealt_for(self, context: Context) -> bool:
        """Says whether each rank of the device, as it is now, has its run of the keys."""
        return self.context is not None and self.peers == context.group.peers

    def has_lost_blocks(self, context: Context) -> bool:
        """Says whether a rank that the device has dropped since the deal had any that change."""
        gone = (rank for rank, peer in enumerate(self.peers) if peer not in context.group.peers)
        return not self.is_constant and any(self.keys.of_rank(r, len(self.peers)) for r in gone)

    def dealt_context(self) -> Context:
        if self.context is None:
            raise FailedPreconditionError(
                f"state.{self.name} has no blocks until a loop deals them. To have them before "
                "the first step, run `for _ in device.steps(state, count=0): pass`."
            )
        return self.context

    def check_dealt_for(self, context: Context, caller: str) -> None:
        self.dealt_context()
        if not self.is_dealt_for(context):
            raise FailedPreconditionError(
                f"{caller}: the blocks of state.{self.name} were dealt among other ranks than this "
                "device has now. Only the State that a loop runs is dealt again, so put them there."
            )

    def loss_error(self, keys: list[Key]) -> DataLossError:
        return DataLossError(
            f"every copy of these blocks of state.{self.name} is gone: {name_keys(keys, 32)}"
        )

    def make(self, context: Context, keys: Iterable[Key]) -> Values:
        """Gives the first values of these blocks."""
        with contextlib.ExitStack() as stack:
            for each in context.family():
                stack.enter_context(each.group.gate.barring(_BARRED))
            return {key: self._made(key) for key in keys}

    def _made(self, key: Key) -> object:
        where = f"{self.name}[{key!r}]"
        try:
            value = self.maker(key)
        except Exception as error:
            error.add_note(f"This was raised while making the block state.{where}.")
            raise
        if self.keys.grid:
            layout.check_tile(self.name, self.keys, key, value)
        value = copied_in(value, where)
        if TORCH.if_in_use() and (objects := take_stock({_ROOT: value}).objects):
            TORCH.adapter.check_together(value)
            self._origins[key] = TORCH.adapter.origins_of(objects)
        return value

    def pack(self, key: Key) -> Encoded:
        """Gives the stored form of one of this rank's blocks, whose arrays are not copied."""
        flattener = Flattener(self._origins.get(key, _NO_ORIGINS))
        values, notes = flattener.flatten({_ROOT: self.values[key]})
        return encode((values[_ROOT], {name: note for name, note in notes.items() if note}), _ROOT)

    def unpack(self, context: Context, blocks: Iterable[tuple[Key, Encoded]]) -> Values:
        """Undoes `pack`, block by block. It copies the arrays, which may be given as flat bytes."""
        classes = functools.cache(lambda: (containers.defined_classes(), self._own_classes()))
        found: Values = {}
        for key, packed in blocks:
            has_classes = '"namedtuple"' in packed.tree or '"record"' in packed.tree
            value, notes = packed.decode(classes() if has_classes else None)
            is_plain = type(value) is np.ndarray
            found[key] = value if is_plain else self._revived(context, key, value, notes)
        return found

    def _own_classes(self) -> list[type]:
        """Lists the classes in this rank's blocks. They win over others of one name."""
        held = containers.classes_in(list(self.values.values()))
        return list(dict.fromkeys([*self._dropped_classes, *held]))

    def _revived(self, context: Context, key: Key, value: object, notes: Notes) -> object:
        old, origins = None, _NO_ORIGINS
        # A module or the like is stored as contents, to load into one, and a function by its name.
        if notes.get("origins") or ForConstant in map(type, containers.leaves(value)):
            old, origins = self.make(context, [key])[key], self._origins.get(key, _NO_ORIGINS)
        flat = Flat({_ROOT: value}, Notes(origins={}) | notes)
        return Reviver([flat], origins, context.wrap, is_fresh=True).revive({_ROOT: old})[_ROOT]

    def prepare(self, context: Context, values: Values) -> Callable[[], None]:
        """Gives what makes `values` this rank's blocks, once their transaction has committed.

        They must include its run of the keys. It is collective, and checks that tiles fit.
        """
        group, agreed = context.group, None
        own = {key: values[key] for key in self.keys.of_rank(group.rank, group.size)}
        peers = list(group.peers)
        if self.keys.grid:
            agreed = context.blocking(
                "fitting tiles", lambda call: layout.agree(call, self.name, self.keys, own.values())
            )

        def install() -> None:
            self.values.clear()
            self.values.update(own)
            self._origins = {key: each for key, each in self._origins.items() if key in own}
            self.context, self.peers, self.layout, self.is_reshaped = context, peers, agreed, False
            own.clear()  # Whoever keeps this function must not keep the blocks alive.
            self.journal.settle()

        return install

    def check_step(self, context: Context) -> None:
        """Raises if a step has left blocks that must not commit. With tiles it is collective."""
        if self.is_constant:
            if self.journal.has_changed():
                raise InvalidArgumentError(
                    f"a block of state.{self.name} was changed in place, but they are constant, so "
                    "their next owner would make them anew. Leave out constant=True."
                )
        elif self.keys.grid:
            context.blocking("fitting tiles", self.fit)

    def drop(self) -> None:
        """Frees this rank's blocks, before others are loaded in their place."""
        self._dropped_classes = self._own_classes()
        self.values.clear()
        self.context = None
        self.journal.settle()

    def fit(self, call: Call) -> Layout:
        """Gives the layout of the tiles as they are now. It takes one round if none has changed."""
        if self.layout is None or any(call.share_bytes(b"r" * self.is_reshaped, self.name)):
            self.is_reshaped = True  # If only this rank is interrupted, all must agree again.
            self.layout = layout.agree(call, self.name, self.keys, self.values.values())
            self.is_reshaped = False
        return self.layout
