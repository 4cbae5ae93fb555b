"""Cutting parameters into pieces, and running an optimiser on some of them. It does no I/O.

A piece is a run of a parameter's elements in the order of their memory. A block has the state of at
most one piece of each parameter. The cuts do not depend on the number of ranks, and neighbouring
blocks have neighbouring pieces.
"""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from paradev.status import InvalidArgumentError
from paradev.torch.leaves import copy_of, describe

Group = dict[str, Any]
Make = Callable[[list[Group]], Optimizer]
Block = dict[int, Any]
"""The state of each piece, by its parameter's number."""

# Torch's loops take up to 64 elements at once, and round those that are left over in another way.
_UNIT = 64
# It divides larger tensors evenly among its threads. With this unit, their parts are aligned too.
_MOST_FOR_ONE_THREAD, _UNIT_FOR_THREADS = 2**15, 48 * _UNIT
_LISTS = "params", "param_names"


class Cut(NamedTuple):
    """How one parameter is cut."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    """Its axes, from the longest stride to the shortest."""
    bounds: tuple[int, ...]
    """Where each block's piece begins, and where the last one ends."""

    def flat(self, tensor: Tensor) -> Tensor:
        """Gives the elements in a row, which for the parameter itself is a view."""
        return tensor.detach().permute(self.axes).reshape(-1)

    def span(self, keys: range) -> slice:
        return slice(self.bounds[keys.start], self.bounds[keys.stop])

    def pieces(self, keys: Iterable[int]) -> Iterator[tuple[int, slice]]:
        """Yields those of the blocks that have a piece, each with its span."""
        for key in keys:
            if self.bounds[key] < self.bounds[key + 1]:
                yield key, slice(self.bounds[key], self.bounds[key + 1])

    def fits(self, parameter: Tensor) -> bool:
        return bool(parameter.shape == self.shape and parameter.permute(self.axes).is_contiguous())


def cuts_in(saved: Mapping[str, Any]) -> dict[int, Cut]:
    """Reads the cuts of a stored optimiser, which are plain tuples there."""
    return {number: Cut(*cut) for number, cut in saved["cuts"].items()}


def numbers_of(groups: list[Group]) -> dict[Tensor, int]:
    """Numbers the parameters as an optimiser's state dict does."""
    parameters = itertools.chain.from_iterable(group["params"] for group in groups)
    return {parameter: number for number, parameter in enumerate(parameters)}


def options_of(group: Group) -> Group:
    return {name: value for name, value in group.items() if name not in _LISTS}


def cut_evenly(parameters: Mapping[int, Tensor], count: int) -> dict[int, Cut]:
    """Lays the parameters end to end, and gives each block an equal run of them."""
    total, start, cuts = sum(p.numel() for p in parameters.values()), 0, {}
    for number, parameter in parameters.items():
        size = parameter.numel()
        unit = _UNIT if size <= _MOST_FOR_ONE_THREAD else _UNIT_FOR_THREADS
        ideals = (max(0, total * key // count - start) for key in range(count + 1))
        bounds = tuple(size if at >= size else at - at % unit for at in ideals)
        axes = tuple(sorted(range(parameter.ndim), key=parameter.stride, reverse=True))
        cuts[number], start = Cut(tuple(parameter.shape), axes, bounds), start + size
    return cuts


def check_can_cut(parameters: Mapping[int, Tensor], cuts: Mapping[int, Cut]) -> None:
    """Refuses parameters whose pieces would not be updated as the whole is."""

    def refusal(number: int, why: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"ShardedOptimizer cannot cut parameter {number}, {describe(parameters[number])}: it "
            f"{why}. Give it to a plain optimiser."
        )

    for number, parameter in parameters.items():
        if type(parameter.detach()) is not Tensor or parameter.layout is not torch.strided:
            raise refusal(number, "is not an ordinary dense tensor")
        if parameter.grad is not None and parameter.grad.is_sparse:
            raise refusal(number, "has a sparse gradient")
        if not cuts[number].fits(parameter):
            raise refusal(number, "has gaps in memory, or has changed its shape or layout")
    spans = sorted((p.data_ptr(), p.nbytes, n) for n, p in parameters.items() if p.numel())
    for (start, length, first), (next_start, _, second) in itertools.pairwise(spans):
        if next_start < start + length:
            raise refusal(second, f"shares memory with parameter {first}, but is another object")


def update(
    make: Make, groups: list[Group], cuts: Mapping[int, Cut], blocks: Mapping[int, Block]
) -> None:
    """Takes one step on the blocks' pieces of the parameters that have `cuts`."""
    numbers = numbers_of(groups)
    pieces: dict[tuple[int, int], Tensor] = {}
    views: list[tuple[Tensor, Tensor]] = []
    for parameter, number in numbers.items():
        if (cut := cuts.get(number)) and (spans := list(cut.pieces(blocks))):
            weights, gradient = cut.flat(parameter), cut.flat(parameter.grad)
            for key, span in spans:
                piece = pieces[number, key] = torch.nn.Parameter(view := weights[span])
                piece.grad = gradient[span]
                vars(piece).update(vars(parameter))
                views.append((piece, view))

    def groups_of(chosen: Collection[tuple[int, int]]) -> list[Group]:
        found = []
        for group in groups:
            owners = [numbers[parameter] for parameter in group["params"]]
            places = [(at, k) for at, n in enumerate(owners) for k in blocks if (n, k) in chosen]
            found.append(group | {"params": [pieces[owners[at], key] for at, key in places]})
            if "param_names" in group:
                found[-1]["param_names"] = [group["param_names"][at] for at, _ in places]
        return found

    # Some optimisers begin their state when they are made.
    optimizer = make(groups_of({(n, key) for n, key in pieces if n not in blocks[key]}))
    optimizer.param_groups = groups_of(pieces)
    for (number, key), piece in pieces.items():
        if number in blocks[key]:
            optimizer.state[piece] = blocks[key][number]
    optimizer.step()
    for (number, key), piece in pieces.items():
        blocks[key][number] = optimizer.state[piece]
    for piece, view in views:
        if piece.data_ptr() != view.data_ptr():  # The optimiser has assigned to `.data`.
            view.copy_(piece.detach())
    for group, used in zip(groups, optimizer.param_groups, strict=True):
        group.update(options_of(used))


def placed(state: object, parameter: Tensor, group: Group, *, copies: bool) -> Any:
    """Gives a piece's state on its parameter's device, since a recovery leaves it on the CPU."""
    # Torch's optimisers otherwise keep their counts on the CPU.
    moves_counts = group.get("fused") or group.get("capturable")

    def place(value: Any) -> object:
        if not isinstance(value, Tensor):
            return value
        value = copy_of(value) if copies else value
        return value.to(parameter.device) if value.ndim or moves_counts else value

    return tree_map(place, state)


def split(state: object, cut: Cut, keys: Iterable[int]) -> dict[int, Any]:
    """Gives those blocks' copies of their parts of a whole parameter's state."""

    def part(value: object, span: slice) -> object:
        if not isinstance(value, Tensor):
            return value
        # A count has the shape of a parameter with no axes, and must stay as it is.
        is_elementwise = value.shape == cut.shape and value is not count
        return (cut.flat(value)[span] if is_elementwise else value).clone()

    count = state.get("step") if isinstance(state, dict) else None
    return {
        key: tree_map(lambda value, span=span: part(value, span), state)
        for key, span in cut.pieces(keys)
    }


class Joined(Mapping[int, Any]):
    """The whole state of each parameter that has any. It reads the blocks when it is first used."""

    def __init__(self, cuts: Mapping[int, Cut], blocks: Mapping[int, Block]) -> None:
        self._cuts, self._blocks = cuts, blocks

    @functools.cached_property
    def _states(self) -> dict[int, Any]:
        blocks, states = dict(self._blocks), {}
        for number, cut in sorted(self._cuts.items()):
            parts = [blocks[key][number] for key, _ in cut.pieces(sorted(blocks))]
            if parts and parts[0]:
                states[number] = tree_map(functools.partial(_joined, cut), *parts)
        return states

    def __getitem__(self, number: int) -> Any:
        return self._states[number]

    def __iter__(self) -> Iterator[int]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it as a dict, in a form that `torch.load` takes by default."""
        return OrderedDict, (), None, None, iter(self.items())


def _joined(cut: Cut, first: object, *rest: Any) -> object:
    if not isinstance(first, Tensor):
        return first
    if first.shape != (min(filter(None, cut.bounds)),):
        return first.clone()
    row = torch.cat([first, *(part.to(first.device) for part in rest)])
    in_memory = row.view([cut.shape[axis] for axis in cut.axes])
    return in_memory.permute([cut.axes.index(axis) for axis in range(len(cut.axes))])
