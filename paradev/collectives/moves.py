"""The collectives that move values without arithmetic.

Each first shares what is coming, so that no rank has to supply counts, and then moves the arrays
straight into their results.
"""

from __future__ import annotations

import itertools
import pickle
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from paradev.collectives import targets
from paradev.collectives.call import PREPARING, Call
from paradev.collectives.catalog import collective
from paradev.native import _native
from paradev.status import InvalidArgumentError
from paradev.transport.channels import Streams
from paradev.values import parcels
from paradev.values.arrays import Array, dtype_code
from paradev.values.leaves import (
    ADAPTED_KINDS,
    ARRAY_KINDS,
    TENSOR_KINDS,
    Kind,
    Wrap,
    as_array,
    contiguous,
    is_object_array,
    kind_of,
    object_name,
    restore,
)
from paradev.values.nests import Nest, OpenNest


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
def broadcast(
    call: Call, wrap: Wrap, x: object, root: int = 0, out: object = None, *, is_checked: bool = True
) -> Any:
    """With `is_checked`, a rank that passes arrays must expect the root's dtypes and shapes."""
    view = call.view
    root, call.out = call.checked_root(root, x), out
    if x is None and out is not None and call.is_rehearsal:
        return out
    skeleton, layouts, arrays = parcels.pack(x) if view.rank == root else (None, [], [])
    is_kept_in_place = view.rank == root and out is not None and _is_same_memory(out, x)
    move = _Move(call, wrap, None if is_kept_in_place else out)
    # The root's own template is only needed if another rank has one, so it waits until then.
    template = _template(call, x, root) if is_checked and view.rank != root else None
    # The others usually share nothing, so that the messages do not grow with the ranks.
    data = pickle.dumps((skeleton, layouts), 5) if view.rank == root else b"t" * bool(template)
    shared = move.share_bytes(data)
    if shared.count(b"") < view.size - 1:
        own = _template(call, x, root) if view.rank == root else template
        _check_templates(call, root, call.share(own))
    if is_kept_in_place:
        move.send([arrays], [arrays if rank == root else [] for rank in range(view.size)])
        return out
    return move.receive_from(root, [arrays], *pickle.loads(shared[root]))


def _is_same_memory(out: object, x: object) -> bool:
    writes = targets.checked_writes(out, x)
    return all(a.__array_interface__ == b.__array_interface__ for a, b in writes)


@collective(joins=True)
def all_gather(call: Call, wrap: Wrap, x: object, parts: bool = False, out: object = None) -> Any:
    return _gather(_Move(call, wrap, out), x, None, parts)


@collective(joins=True, to_root=True)
def gather(
    call: Call, wrap: Wrap, x: object, root: int = 0, parts: bool = False, out: object = None
) -> Any:
    root = call.checked_root(root, x)
    return _gather(_Move(call, wrap, out if root == call.view.rank else None), x, root, parts)


def _gather(move: _Move, x: object, root: int | None, parts: bool) -> object:
    """Gathers to the root, or to every rank if `root` is None."""
    view = move.call.view
    if parts:
        return _swap_items(move, [x], root)
    rows = _Rows(move, x, is_gather=True)
    arrays = [array if array.ndim else array.reshape(1) for array in rows.arrays]
    counts, packed = rows.share([len(array) for array in arrays], rows.objects)
    sends = [arrays] if root is None else [arrays if r == root else [] for r in range(view.size)]
    if root not in (None, view.rank):
        move.send(sends)
        return None
    by_rank = [parcels.unpack(p[0], p[1], p[2], move.wrap) for p in packed]
    return rows.receive(sends, counts, [_join(found) for found in zip(*by_rank, strict=True)])


def _join(objects: tuple[Any, ...]) -> object:
    if is_object_array(objects[0]):
        return np.concatenate([np.atleast_1d(array) for array in objects])
    return list(objects)


@collective(splits=True, joins=True)
def all_to_all(call: Call, wrap: Wrap, x: object, parts: bool = False, out: object = None) -> Any:
    size, rank, move = call.view.size, call.view.rank, _Move(call, wrap, out)
    call.subject = x
    if parts:
        return _swap_items(move, _checked_items(x, size), None)
    _refuse_list(x)
    rows = _Rows(move, x, is_gather=False)
    objects = rows.split_objects(size)
    split = [split_rows(array, size) for array in rows.arrays]
    sends = [[pieces[to] for pieces in split] for to in range(size)]
    counts, packed = rows.share([len(piece) for pieces in split for piece in pieces], objects)
    by_rank = [parcels.unpack(p[0], p[1], p[2], wrap) for p in packed]
    kept = [tuple(pieces[rank] for pieces in found) for found in zip(*by_rank, strict=True)]
    joined = [None if k[0] is None else _join(k) for k in kept]
    return rows.receive(sends, [theirs[rank::size] for theirs in counts], joined)


@collective(splits=True, from_root=True)
def scatter(
    call: Call, wrap: Wrap, x: object, root: int = 0, parts: bool = False, out: object = None
) -> object:
    view, move = call.view, _Move(call, wrap, out)
    root = call.checked_root(root, x)
    packed: list[Any] = [(None, [], [])] * view.size
    if view.rank == root:
        items = _checked_items(x, view.size) if parts else split_nest(x, view.size, wrap)
        packed = [parcels.pack(item) for item in items]
    template = None if parts else _template(call, x, root)
    shared = move.share(([(skeleton, layouts) for skeleton, layouts, _ in packed], template))
    _check_templates(call, root, [template for _, template in shared])
    sends = [arrays for _, _, arrays in packed]
    return move.receive_from(root, sends, *shared[root][0][view.rank])


class _Move:
    """The two halves of a move, and where its data ends: in new arrays, or in the user's `out`.

    Only the first half tells whether an `out` fits. So if any rank has one, all meet between the
    halves, and a bad one fails the call everywhere before anything is written.
    """

    def __init__(self, call: Call, wrap: Wrap, out: object) -> None:
        self.call, self._out, self._has_any_out = call, out, False
        self.wrap: Wrap = wrap if out is None else np.asarray

    def share_bytes(self, data: bytes, *signature: object) -> list[bytes]:
        mark = b"o" if self._out is not None else b"-" * bool(data)
        shared = self.call.share_bytes(mark + data, *signature)
        self._has_any_out = any(theirs.startswith(b"o") for theirs in shared)
        return [theirs[1:] for theirs in shared]

    def share(self, value: object) -> list[Any]:
        return list(map(pickle.loads, self.share_bytes(pickle.dumps(value, 5))))

    def send(self, sends: Streams, receives: Streams | None = None) -> None:
        if self._has_any_out:
            self.call.meet()
        self.call.move(sends, receives or [[]] * self.call.view.size)

    def receive(
        self,
        sends: Streams,
        outputs: list[Array],
        by_sender: Callable[[list[Array]], Streams],
        result_of: Callable[[list[Array]], object],
    ) -> object:
        """Fills `outputs`, or the arrays of `out` in their place, and gives the call's result."""
        if self._out is None:
            self.send(sends, by_sender(outputs))
            return result_of(outputs)
        self.call.phase = PREPARING  # The peers cannot end the call without the meeting.
        writes = targets.checked_writes(self._out, result_of(outputs))
        target_at = {targets.address_of(array): target for target, array in writes}
        found = [(target_at.get(targets.address_of(array), array), array) for array in outputs]
        direct = [target if targets.can_stand_for(target, new) else new for target, new in found]
        # An `out` over an input is written last, so that a failure leaves the input whole.
        sent = [array for stream in sends for array in stream]
        if not (_native.overlap(sent, direct) or _may_cover_a_view(direct, self.call.subject)):
            outputs = direct
        self.send(sends, by_sender(outputs))
        targets.copy_into(self._out, result_of(outputs))
        return self._out

    def receive_from(
        self, root: int, sends: Streams, skeleton: bytes | None, layouts: list[parcels.Layout]
    ) -> object:
        """Receives one packed value."""
        ranks = range(self.call.view.size)
        return self.receive(
            sends,
            parcels.allocate(layouts),
            lambda arrays: [arrays if rank == root else [] for rank in ranks],
            lambda arrays: parcels.unpack(skeleton, layouts, arrays, self.wrap),
        )


def _may_cover_a_view(outputs: list[Array], x: object) -> bool:
    """Whether an output may lie over an input that is sent as a copy, such as a strided one."""
    try:
        leaves = OpenNest(x).leaves
    except InvalidArgumentError:  # What contains itself is no nest, and may hold anything.
        return True
    arrays = [as_array(leaf, kind) for leaf in leaves if (kind := kind_of(leaf)) in ARRAY_KINDS]
    copied = [array for array in arrays if not (array.flags.carray and array.dtype.isnative)]
    return any(np.may_share_memory(output, array) for array in copied for output in outputs)


class _Rows:
    """A nest whose arrays are to be joined along axis 0.

    A gather lists records and JAX's arrays by rank, as any object. Released programs expect that.
    """

    def __init__(self, move: _Move, x: object, *, is_gather: bool) -> None:
        move.call.subject, move.call.has_free_rows = x, True
        self._move, self._nest = move, Nest(x) if is_gather else OpenNest(x)
        move.call.facts.update(self._nest.statics)
        self._kinds = [kind_of(leaf) for leaf in self._nest.leaves]
        if is_gather and Kind.JAX in self._kinds:
            self._kinds = [Kind.OBJECT if kind is Kind.JAX else kind for kind in self._kinds]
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
        """Every rank's row counts and packed objects."""
        layout = struct.Struct(f"{len(counts)}q")
        rest = pickle.dumps(parcels.pack(objects), 5) if objects else b""
        shared = self._move.share_bytes(layout.pack(*counts) + rest, *self.signature)
        packed = [pickle.loads(theirs[layout.size :]) for theirs in shared] if objects else []
        return [layout.unpack_from(theirs) for theirs in shared], packed

    def split_objects(self, count: int) -> list[list[Any]]:
        indices = [index for index, kind in enumerate(self._kinds) if kind is Kind.OBJECT]
        return [_split_object(self._nest, index, count) for index in indices]

    def receive(self, sends: Streams, lengths: list[list[int]], objects: list[object]) -> object:
        """`lengths[r][i]` rows of array i come from rank r. `objects` are the other results."""
        bounds = [[0, *itertools.accumulate(column)] for column in zip(*lengths, strict=True)]
        outputs = [
            _native.empty((cuts[-1], *array.shape[1:]), array.dtype)
            for array, cuts in zip(self.arrays, bounds, strict=True)
        ]

        def by_sender(arrays: list[Array]) -> Streams:
            pairs = list(zip(arrays, bounds, strict=True))
            return [[a[cuts[r] : cuts[r + 1]] for a, cuts in pairs] for r in range(len(lengths))]

        return self._move.receive(sends, outputs, by_sender, partial(self._results, objects))

    def _results(self, objects: list[object], arrays: list[Array]) -> object:
        next_array, next_object = iter(arrays).__next__, iter(objects).__next__
        wrap = self._move.wrap
        return self._nest.rebuild(
            [
                next_object() if kind is Kind.OBJECT else restore(next_array(), kind, wrap, leaf)
                for leaf, kind in zip(self._nest.leaves, self._kinds, strict=True)
            ]
        )


def _form(array: Array) -> str:
    """What ranks must agree on in order to join their rows."""
    return str((dtype_code(array.dtype), array.ndim, array.shape[1:]))


def _swap_items(move: _Move, items: list[object], root: int | None) -> object:
    """Sends `items[r]` to rank r, or a lone item to all or to the root. Gives one from each."""
    size, rank = move.call.view.size, move.call.view.rank
    move.call.facts["parts"] = True
    packed = [parcels.pack(item) for item in items]
    shared = move.share([(skeleton, layouts) for skeleton, layouts, _ in packed])
    sends = [arrays for _, _, arrays in packed]
    if root is not None:
        sends = [sends[0] if to == root else [] for to in range(size)]
    if root not in (None, rank):
        move.send(sends)
        return None
    coming = [theirs[rank if len(theirs) > 1 else 0] for theirs in shared]

    def by_sender(arrays: list[Array]) -> Streams:
        remaining = iter(arrays)
        return [list(itertools.islice(remaining, len(layouts))) for _, layouts in coming]

    def result_of(arrays: list[Array]) -> list[object]:
        pairs = zip(coming, by_sender(arrays), strict=True)
        return [parcels.unpack(text, layouts, own, move.wrap) for (text, layouts), own in pairs]

    outputs = [array for _, layouts in coming for array in parcels.allocate(layouts)]
    return move.receive(sends, outputs, by_sender, result_of)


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
            if (kind := kind_of(leaf)) in TENSOR_KINDS:  # JAX's go unchecked, as objects do.
                array = as_array(leaf, kind)
                found.append((path, dtype_code(array.dtype.newbyteorder("=")), array.shape))
    if not found and call.view.rank != root:
        call.subject = None
    return found


def _check_templates(call: Call, root: int, templates: list[object]) -> None:
    call.require(all(not template or template == templates[root] for template in templates))


def split_nest(x: object, count: int, wrap: Wrap) -> list[object]:
    _refuse_list(x)
    nest, columns = OpenNest(x), []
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
