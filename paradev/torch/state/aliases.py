"""Torch's tensors that share memory, so that a write to one shows in the others.

`state.row = state.table[0]` makes two, and so does `state.best = model.state_dict()`.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from paradev.recovery.objects import Objects, Overlap
from paradev.torch.state import contents


def find(objects: Objects) -> list[Overlap]:
    """Finds the overlaps of tensors that a recovery makes anew. The rest are filled in place."""
    if not any(map(contents.is_value, objects.values())):
        return []
    spans = sorted(
        (
            (tensor.data_ptr(), tensor.data_ptr() + _extent(tensor), path, name, tensor)
            for path, live in objects.items()
            for name, tensor in _tensors_of(live)
            if contents.has_memory(tensor) and tensor.numel()
        ),
        key=lambda span: span[0],
    )
    groups: list[Overlap] = []
    start = end = 0
    for first, last, path, name, _ in spans:
        if first >= end:
            groups.append([])
            start = first
        groups[-1].append((path, name, first - start))
        end = max(end, last)
    return [
        group
        for group in groups
        if len(group) > 1 and any(contents.is_value(objects[path]) for path, _, _ in group)
    ]


def join(overlap: Overlap, objects: Objects) -> None:
    """Moves the tensors that are values into one memory: that of another, if there is one."""
    movable: list[tuple[Tensor, int]] = []
    fixed: list[tuple[Tensor, int]] = []
    for path, name, offset in overlap:
        if (tensor := dict(_tensors_of(objects.get(path))).get(name)) is not None:
            is_movable = name is None and contents.is_value(tensor)
            (movable if is_movable else fixed).append((tensor, offset))
    if not movable:
        return
    end = max(offset + _extent(tensor) for tensor, offset in movable)
    if fixed:
        anchor, offset = fixed[0]
        memory = anchor.untyped_storage()
        start = anchor.storage_offset() * anchor.element_size() - offset
        if start < 0 or start + end > memory.nbytes():
            raise ValueError("it shared memory with a parameter, which here lies otherwise")
    else:
        # The widest items decide where the memory may begin.
        widest, offset = max(movable, key=lambda each: each[0].element_size())
        start = -offset % widest.element_size()
        memory = torch.empty(start + end, dtype=torch.uint8, device=widest.device).untyped_storage()
    for tensor, offset in movable:
        values = tensor.detach()
        position = (start + offset) // tensor.element_size()
        tensor.data = values.new_empty(0).set_(memory, position, values.shape, values.stride())
        if not fixed:
            contents.fill(tensor, values)


def _tensors_of(live: object) -> Iterator[tuple[str | None, Tensor]]:
    if isinstance(live, Tensor):
        yield None, live
    elif isinstance(live, torch.nn.Module):
        yield from live.named_parameters()
        yield from live.named_buffers()


def _extent(tensor: Tensor) -> int:
    items = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(items * tensor.element_size())
