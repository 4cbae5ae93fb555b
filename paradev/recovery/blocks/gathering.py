"""Bringing all of a field's blocks to one rank. The others hold no more than they did."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from paradev.collectives.call import PREPARING, Call
from paradev.native import _native
from paradev.recovery.blocks import dealing
from paradev.recovery.blocks.field import BlockField, Values
from paradev.recovery.blocks.keys import Key
from paradev.values import parcels
from paradev.values.arrays import Array
from paradev.values.leaves import Wrap, contiguous

_ROUND_BYTES = 16 << 20  # What the root holds of tiles beside the whole, unless one is larger.


def gather(field: BlockField, root: object) -> Any:
    context = field.dealt_context()
    if not field.is_dealt_for(context):
        deal = dealing.made if field.is_constant else dealing.moved
        field.prepare(context, deal(context, field))()

    def body(call: Call) -> object:
        call.facts["field"], call.facts["keys"] = field.terms
        checked = call.checked_root(root, None)
        if field.keys.grid:
            return _gather_tiles(call, field, checked)
        return _gather_blocks(call, field, checked, context.wrap)

    return context.blocking("blocks.gather", body)


def _gather_blocks(call: Call, field: BlockField, root: int, wrap: Wrap) -> Values | None:
    is_root, size = call.view.rank == root, call.view.size
    packed = [parcels.pack(value) for value in field.values.values()]
    manifest = np.frombuffer(pickle.dumps([each[:2] for each in packed], 5), np.uint8)
    manifests = [np.empty(length * is_root, np.uint8) for length in call.share(len(manifest))]
    call.move(_only_at(root, size, [manifest]), [[each] * is_root for each in manifests])
    call.phase = PREPARING  # The root may lack the memory, and the others then wait to hear of it.
    coming = [
        [
            (skeleton, layouts, parcels.allocate(layouts))
            for skeleton, layouts in pickle.loads(each.data)
        ]
        if is_root
        else []
        for each in manifests
    ]
    call.meet()
    receives = [[array for *_, arrays in theirs for array in arrays] for theirs in coming]
    call.move(_only_at(root, size, [array for *_, arrays in packed for array in arrays]), receives)
    blocks = [parcels.unpack(*each, wrap) for theirs in coming for each in theirs]
    return dict(zip(field.keys.all, blocks, strict=True)) if is_root else None


def _gather_tiles(call: Call, field: BlockField, root: int) -> Array | None:
    rank, size = call.view.rank, call.view.size
    layout = field.fit(call)
    call.phase = PREPARING
    # The others take only sizes from theirs, which has no memory behind it.
    whole = np.empty(layout.shape if rank == root else (), layout.dtype)
    whole = whole if rank == root else np.broadcast_to(whole, layout.shape)
    call.meet()

    def rounds(sender: int) -> Iterator[list[Key]]:
        batch, nbytes = [], 0
        for key in field.keys.of_rank(sender, size):
            batch.append(key)
            if (nbytes := nbytes + whole[layout.region(key)].nbytes) >= _ROUND_BYTES:
                yield batch
                batch, nbytes = [], 0
        if batch:
            yield batch

    for sender in range(size):
        for batch in () if sender == root else rounds(sender):
            places = [whole[layout.region(key)] for key in batch if rank == root]
            tiles = [_native.empty(place.shape, place.dtype) for place in places]
            own = [contiguous(field.values[key]) for key in batch if rank == sender]
            call.move(_only_at(root, size, own), _only_at(sender, size, tiles))
            for place, tile in zip(places, tiles, strict=True):
                place[...] = tile
    if rank != root:
        return None
    for key, tile in field.values.items():
        whole[layout.region(key)] = tile
    return whole


def _only_at(rank: int, size: int, arrays: list[Array]) -> list[list[Array]]:
    return [arrays if each == rank else [] for each in range(size)]
