"""Reading a checkpoint without a State or a device, as for inference or a plot."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, cast

import numpy as np

from paradev.checkpoints import CheckpointStore
from paradev.checkpoints.codec import ForStateDict, KeyPath, NewerFormatError, StandIn
from paradev.checkpoints.file_format import DamagedFileError
from paradev.checkpoints.parts import MissingPartError
from paradev.checkpoints.store import refusal
from paradev.checkpoints.tables import FieldTable, Place
from paradev.recovery import resume
from paradev.recovery.blocks import layout
from paradev.recovery.blocks.field import Values
from paradev.recovery.blocks.keys import Key, Keys
from paradev.recovery.flat import Flat, Reviver
from paradev.recovery.objects import TORCH, Notes, Origins, Restore, name_blocks_of
from paradev.status import DataLossError, FailedPreconditionError, NotFoundError
from paradev.values import containers
from paradev.values.arrays import Array, faithful_copy
from paradev.values.leaves import Kind, adapter_of


def load_checkpoint(path: str | os.PathLike[str], name: str | None = None) -> dict[str, Any]:
    """Gives the fields of the newest whole checkpoint, or of the one that `step.save(name)` kept.

    ```python
    state = paradev.State({"w": np.zeros(3)}, checkpoint="runs/trained")
    for step in device.steps(state, count=5):
        with step:
            state.w = state.w + 1
    assert paradev.load_checkpoint("runs/trained")["w"].sum() == 15
    ```

    `path` is the folder or URL that was the State's `checkpoint`. Any process may call it, also
    while the run goes on. It needs no device, starts no MPI, and verifies all that it reads.

    - A module, an optimiser or the like comes as its state dict, for `load_state_dict`, and a
      torch generator as the tensor for `set_state`. Tensors are on the CPU. Where torch is not
      installed, they are numpy arrays, as a `ParallelTensor` always is.
    - A `ShardedOptimizer` comes as the plain optimiser's state dict, whose `"state"` is read when
      it is first used. That needs torch: without it, the pieces come as blocks of their own.
    - JAX's arrays are numpy's unless JAX has been imported. A dataclass whose class is not defined
      comes as an object with its fields, and a function or the like in one as a description.
    - A `per_rank` value comes as a dict by member, without those that the run had lost.
    - `Blocks` and `Tiles` come as a read-only mapping, which reads a block each time it is asked
      for one. It has their `all_keys` and `gather()`. Constant ones are not saved, and so absent.

    It raises `NotFoundError` if there is no such checkpoint, and `DataLossError` if it is damaged.
    """
    folder = CheckpointStore(path)
    store = folder if name is None else folder.named(name)
    saved = store.load_latest(containers.defined_classes())
    if saved is None:
        wanted = "checkpoint" if name is None else f"save named {name!r}"
        raise NotFoundError(f"there is no {wanted} in {folder.location}")
    fields = _revived(saved.fields, saved.notes)
    per_rank: dict[str, dict[int, object]] = {}
    for member, values in saved.per_rank.items():
        for field, value in _revived(values, saved.member_notes.get(member, {})).items():
            per_rank.setdefault(field, {})[member] = value
    tables = saved.blocks.fields if saved.blocks else {}
    blocks = {
        field: SavedBlocks(store, field, table)
        for field, table in tables.items()
        if not table.is_constant
    }
    for at, origin in saved.notes.get("origins", {}).items():
        held = name_blocks_of(origin) if isinstance(origin, tuple) else None
        if held in blocks and importlib.util.find_spec("torch"):
            contents: Any = resume.value_at(fields, at)
            whole = TORCH.adapter.with_blocks(contents, blocks.pop(held))
            contents.clear()
            contents.update(whole)
    return fields | blocks | per_rank


class SavedBlocks(Mapping[Key, Any]):
    """The blocks of one field in a checkpoint. It holds none of them, and no open file."""

    def __init__(self, store: CheckpointStore, name: str, table: FieldTable) -> None:
        self._store, self._name, self._is_tiled = store, name, table.is_tiled
        self._places = cast(dict[Hashable, Place], table.places)

    @property
    def all_keys(self) -> list[Key]:
        """The keys, in order."""
        return list(self._places)

    def gather(self) -> Any:
        """Reads all blocks into a dict, or tiles into the whole array."""
        blocks = self._read(self._places)
        if not self._is_tiled:
            return blocks
        keys = Keys.of_grid([at + 1 for at in max(blocks)])
        forms = [(blocks[key].dtype, blocks[key].shape) for key in keys.all]
        fitted = layout.fitted(self._name, keys, forms)
        whole = np.empty(fitted.shape, fitted.dtype)
        for key in keys.all:
            whole[fitted.region(key)] = blocks.pop(key)
        return whole

    def __getitem__(self, key: Key) -> Any:
        return self._read({key: self._places[key]})[key]

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[Key]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return f"<{len(self)} blocks of state.{self._name} in {self._store.location}>"

    def _read(self, places: dict[Hashable, Place]) -> Values:
        blocks, where = dict.fromkeys(places), f"{self._store.location}/{self._store.loaded}"
        try:
            for key, stored in self._store.parts.read(self._name, places):
                has_classes = '"namedtuple"' in stored.tree
                value, notes = stored.decode(containers.defined_classes() if has_classes else None)
                blocks[key] = _revived({"block": value}, notes)["block"]
        except MissingPartError as part:
            raise NotFoundError(
                f"cannot read state.{self._name} of {where}: its part {part} is gone. If the run "
                "has saved again since, call load_checkpoint again."
            ) from None
        except DamagedFileError as error:
            raise DataLossError(f"the checkpoint {where} is damaged: {error}") from None
        except NewerFormatError as error:
            raise refusal(where, error) from None
        return blocks


class _Unloaded(Reviver):
    """Gives the contents of torch's objects, since there are none to load them into."""

    @property
    def _restore(self) -> Restore:
        return self._contents

    def _jax_array(self, old: object, array: Array, is_weak: bool) -> object:
        if sys.modules.get("jax"):
            return super()._jax_array(old, array, is_weak)
        return array[array.dtype.names[0]] if array.dtype.names else array  # A key, as its data.

    def _constant(self, old: object, text: str, path: KeyPath) -> object:
        try:
            return super()._constant(old, text, path)
        except FailedPreconditionError:
            return text

    def _contents(self, old: object, saved: StandIn, path: KeyPath) -> object:
        if isinstance(saved, ForStateDict):
            return self._visit(None, saved.content, path)
        if not importlib.util.find_spec("torch"):
            return saved.content
        array = saved.content if saved.content.flags.writeable else faithful_copy(saved.content)
        return adapter_of(Kind.TORCH).from_array(array)


def _revived(values: dict[str, object], notes: Mapping[str, Any]) -> dict[str, object]:
    flat = Flat(values, Notes(ties=notes.get("ties", {})))
    reviver = _Unloaded([flat], Origins({}), lambda array: array, is_fresh=True)
    return reviver.revive(dict.fromkeys(values))
