"""The collectives that move values without arithmetic.

Each first shares what is coming, so that no rank has to supply counts, and then moves the arrays
straight into their results.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from paradev.collectives.call import Call
from paradev.collectives.catalog import collective
from paradev.native import _native
from paradev.status import InvalidArgumentError
from paradev.transport.channels import Streams
from paradev.values import parcels
from paradev.values.arrays import Array, dtype_code
from paradev.values.leaves import (
    ADAPTED_KINDS,
    ARRAY_KINDS,
    Kind,
    Wrap,
    as_array,
    contiguous,
    is_object_array,
    kind_of,
    object_name,
    restore,
)
from paradev.values.nests import Nest


def row_bounds(rows: int, count: int) -> list[int]:
    """Where `np.array_split` cuts: the first parts get the odd rows."""
    share, odd = divmod(rows, count)
    return [part * share + min(part, odd) for part in range(count + 1)]


def split_rows(array: Array, count: int) -> list[Array]:
    if not array.ndim:
        raise InvalidArgumentError("cannot split a 0-d value among ranks: it has no axis 0")
    bounds = row_bounds(len(array), count)
    return [array[bounds[part] : bounds[part + 1]] for part in range(count)]


@collective()
def barrier(call: Call, wrap: Wrap) -> None:
    call.meet()


@collective(from_root=True)
def broadcast(call: Call, wrap: Wrap, x: object, root: int = 0, *, is_checked: bool = True) -> Any:
    """With `is_checked`, a rank that passes arrays must expect the root's dtypes and shapes."""
    view = call.view
    root = call.checked_root(root, x)
    skeleton, layouts, arrays = parcels.pack(x) if view.rank == root else (None, [], [])
    # The root's own template is only needed if another rank has one, so it waits until then.
    template = _template(call, x, root) if is_checked and view.rank != root else None
    # The others usually share nothing, so that the messages do not grow with the ranks.
    data = pickle.dumps((skeleton, layouts), 5) if view.rank == root else b"t" * bool(template)
    shared = call.share_bytes(data)
    if shared.count(b"") < view.size - 1:
        own = _template(call, x, root) if view.rank == root else template
        _check_templates(call, root, call.share(own))
    skeleton, layouts = pickle.loads(shared[root])
    outputs = parcels.allocate(layouts)
    if outputs:
        receives: Streams = [[]] * view.size
        receives[root] = outputs
        call.move([arrays], receives)
    return parcels.unpack(skeleton, layouts, outputs, wrap)


@collective(joins=True)
def all_gather(call: Call, wrap: Wrap, x: object, parts: bool = False) -> Any:
    return _gather(call, wrap, x, None, parts)


@collective(joins=True, to_root=True)
def gather(call: Call, wrap: Wrap, x: object, root: int = 0, parts: bool = False) -> Any:
    return _gather(call, wrap, x, call.checked_root(root, x), parts)


def _gather(call: Call, wrap: Wrap, x: object, root: int | None, parts: bool) -> object:
    """Gathers to the root, or to every rank if `root` is None."""
    view = call.view
    if parts:
        call.facts["parts"] = True
        return _swap_items(call, wrap, [x], root)
    rows = _Rows(call, x)
    arrays = [array if array.ndim else array.reshape(1) for array in rows.arrays]
    counts, packed = rows.share([len(array) for array in arrays], rows.objects)
    sends = [arrays] if root is None else [arrays if r == root else [] for r in range(view.size)]
    if root not in (None, view.rank):
        call.move(sends, [[]] * view.size)
        return None
    outputs = rows.receive(sends, counts)
    by_rank = [parcels.unpack(p[0], p[1], p[2], wrap) for p in packed]
    return rows.results(outputs, wrap, [_join(found) for found in zip(*by_rank, strict=True)])


def _join(objects: tuple[Any, ...]) -> object:
    if is_object_array(objects[0]):
        return np.concatenate([np.atleast_1d(array) for array in objects])
    return list(objects)


@collective(splits=True, joins=True)
def all_to_all(call: Call, wrap: Wrap, x: object, parts: bool = False) -> Any:
    size, rank = call.view.size, call.view.rank
    call.subject = x
    if parts:
        call.facts["parts"] = True
        return _swap_items(call, wrap, _checked_items(x, size), None)
    _refuse_list(x)
    rows = _Rows(call, x)
    objects = rows.split_objects(size)
    split = [split_rows(array, size) for array in rows.arrays]
    sends = [[pieces[to] for pieces in split] for to in range(size)]
    counts, packed = rows.share([len(piece) for pieces in split for piece in pieces], objects)
    outputs = rows.receive(sends, [theirs[rank::size] for theirs in counts])
    by_rank = [parcels.unpack(p[0], p[1], p[2], wrap) for p in packed]
    kept = [tuple(pieces[rank] for pieces in found) for found in zip(*by_rank, strict=True)]
    return rows.results(outputs, wrap, [None if k[0] is None else _join(k) for k in kept])


@collective(splits=True, from_root=True)
def scatter(call: Call, wrap: Wrap, x: object, root: int = 0, parts: bool = False) -> object:
    view = call.view
    root = call.checked_root(root, x)
    packed: list[Any] = [(None, [], [])] * view.size
    if view.rank == root:
        items = _checked_items(x, view.size) if parts else _split_nest(x, view.size, wrap)
        packed = [parcels.pack(item) for item in items]
    template = None if parts else _template(call, x, root)
    shared = call.share(([(skeleton, layouts) for skeleton, layouts, _ in packed], template))
    _check_templates(call, root, [template for _, template in shared])
    skeleton, layouts = shared[root][0][view.rank]
    outputs = parcels.allocate(layouts)
    receives = [outputs if rank == root else [] for rank in range(view.size)]
    call.move([arrays for _, _, arrays in packed], receives)
    return parcels.unpack(skeleton, layouts, outputs, wrap)


class _Rows:
    """A nest whose arrays are to be joined along axis 0."""

    def __init__(self, call: Call, x: object) -> None:
        call.subject, call.has_free_rows = x, True
        self._call, self._nest = call, Nest(x)
        self._kinds = [kind_of(leaf) for leaf in self._nest.leaves]
        self.arrays: list[Array] = []
        self.objects: list[object] = []
        self.signature: list[object] = []
        for key, leaf, kind in zip(self._nest.keys, self._nest.leaves, self._kinds, strict=True):
            if kind is Kind.OBJECT:
                self.objects.append(leaf)
                self.signature += key, _form(leaf) if is_object_array(leaf) else None
                continue
            array = as_array(leaf, kind)
            if not array.dtype.isnative or array.dtype.names:  # `isnative` overlooks some fields.
                array = array.astype(array.dtype.newbyteorder("="), copy=False)
            self.arrays.append(contiguous(array))
            is_plain = array.ndim and _native.has_kernel(array.dtype, "sum")
            self.signature += key, array[:0] if is_plain else _form(array)

    def share(self, counts: list[int], objects: Sequence[object]) -> tuple[list[Any], list[Any]]:
        """Every rank's row counts and packed objects, in the form that native code shares too."""
        layout = struct.Struct(f"{len(counts)}q")
        rest = pickle.dumps(parcels.pack(objects), 5) if objects else b""
        shared = self._call.share_bytes(layout.pack(*counts) + rest, *self.signature)
        packed = [pickle.loads(theirs[layout.size :]) for theirs in shared] if objects else []
        return [layout.unpack_from(theirs) for theirs in shared], packed

    def split_objects(self, count: int) -> list[list[Any]]:
        indices = [index for index, kind in enumerate(self._kinds) if kind is Kind.OBJECT]
        return [_split_object(self._nest, index, count) for index in indices]

    def receive(self, sends: Streams, lengths: list[list[int]]) -> list[Array]:
        """`lengths[r][i]` rows of array i come from rank r."""
        outputs: list[Array] = []
        receives: Streams = [[] for _ in lengths]
        for index, array in enumerate(self.arrays):
            total, start = sum([theirs[index] for theirs in lengths]), 0
            outputs.append(_native.empty((total, *array.shape[1:]), array.dtype))
            for stream, theirs in zip(receives, lengths, strict=True):
                stream.append(outputs[-1][start : start + theirs[index]])
                start += theirs[index]
        self._call.move(sends, receives)
        return outputs

    def results(self, arrays: list[Array], wrap: Wrap, objects: list[object]) -> object:
        next_array, next_object = iter(arrays).__next__, iter(objects).__next__
        return self._nest.rebuild(
            [
                next_object() if kind is Kind.OBJECT else restore(next_array(), kind, wrap, leaf)
                for leaf, kind in zip(self._nest.leaves, self._kinds, strict=True)
            ]
        )


def _form(array: Array) -> str:
    """What ranks must agree on in order to join their rows."""
    return str((dtype_code(array.dtype), array.ndim, array.shape[1:]))


def _swap_items(call: Call, wrap: Wrap, items: list[object], root: int | None) -> object:
    """Sends `items[r]` to rank r, or a lone item to all or to the root. Gives one from each."""
    size, rank = call.view.size, call.view.rank
    packed = [parcels.pack(item) for item in items]
    shared = call.share([(skeleton, layouts) for skeleton, layouts, _ in packed])
    sends = [arrays for _, _, arrays in packed]
    if root is not None:
        sends = [sends[0] if to == root else [] for to in range(size)]
    if root not in (None, rank):
        call.move(sends, [[]] * size)
        return None
    coming = [theirs[rank if len(theirs) > 1 else 0] for theirs in shared]
    receives = [parcels.allocate(layouts) for _, layouts in coming]
    call.move(sends, receives)
    return [
        parcels.unpack(skeleton, layouts, arrays, wrap)
        for (skeleton, layouts), arrays in zip(coming, receives, strict=True)
    ]


def _template(call: Call, x: object, root: int) -> list[object]:
    """The dtypes and shapes that a rank expects of the root's value, if it passed any arrays."""
    if type(x) is np.ndarray and not x.dtype.hasobject:
        return [((), dtype_code(x.dtype.newbyteorder("=")), x.shape)]
    found: list[object] = []
    if x is not None:
        try:
            nest = Nest(x)
        except InvalidArgumentError:  # What contains itself is no nest, but can be pickled.
            return []
        for path, leaf in zip(nest.paths, nest.leaves, strict=True):
            if (kind := kind_of(leaf)) in ARRAY_KINDS:
                array = as_array(leaf, kind)
                found.append((path, dtype_code(array.dtype.newbyteorder("=")), array.shape))
    if not found and call.view.rank != root:
        call.subject = None
    return found


def _check_templates(call: Call, root: int, templates: list[object]) -> None:
    call.require(all(not template or template == templates[root] for template in templates))


def _split_nest(x: object, count: int, wrap: Wrap) -> list[object]:
    _refuse_list(x)
    nest, columns = Nest(x), []
    for index, leaf in enumerate(nest.leaves):
        if (kind := kind_of(leaf)) is Kind.OBJECT:
            columns.append(_split_object(nest, index, count))
            continue
        pieces = split_rows(leaf if kind in ADAPTED_KINDS else as_array(leaf, kind), count)
        columns.append(list(map(wrap, pieces)) if kind is Kind.TENSOR else pieces)
    return [nest.rebuild([column[part] for column in columns]) for part in range(count)]


def _split_object(nest: Nest, index: int, count: int) -> list[Any]:
    leaf = nest.leaves[index]
    if leaf is None and nest.paths[index]:
        return [None] * count
    if is_object_array(leaf):
        return split_rows(leaf, count)
    raise InvalidArgumentError(
        f"cannot split {nest.name(index)}: it is {object_name(leaf)}, not a plain array. To send "
        "one item to each rank, pass a list and parts=True."
    )


def _refuse_list(x: object) -> None:
    if isinstance(x, list):
        raise InvalidArgumentError(
            "a list is ambiguous here. Pass parts=True if it holds one item per rank, or pass an "
            "array, tuple or dict to have each array split along axis 0."
        )


def _checked_items(x: object, size: int) -> list[object]:
    if not isinstance(x, list | tuple) or len(x) != size:
        found = f"{len(x)} items" if isinstance(x, list | tuple) else type(x).__name__
        raise InvalidArgumentError(f"parts=True takes a list of {size} items, not {found}")
    return list(x)
