"""Finding out whether an optimiser is elementwise, by running it on whole tensors and on pieces."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from paradev.checkpoints.hashes import checksum
from paradev.status import InvalidArgumentError
from paradev.torch.sharding import pieces
from paradev.torch.sharding.pieces import Block, Group, Make

# Some optimisers treat vectors apart, or factor only matrices of 128 by 128 and more.
_SHAPES = (130, 136), (300,), (8, 4, 3, 3)
# One for each step, so that a norm falls on both sides of any usual threshold.
_SCALES = 1.0, 30.0, 0.001, 3.0, 0.03, 1.0, 0.3
# The blocks of three ranks.
_RUNS = (0,), (1, 2), ()


def check_elementwise(make: Make, name: str, group: Group) -> None:
    """Raises InvalidArgumentError unless this group's options give the same bits on pieces."""
    remedy = "Give these parameters to a plain optimiser."
    try:
        with torch.random.fork_rng([]):
            is_alike = _is_alike_on_pieces(make, group)
    except Exception as error:
        raise InvalidArgumentError(
            f"ShardedOptimizer needs an elementwise optimiser, and {name} failed in a trial on "
            f"dense tensors and on flat pieces of them, with {error!r}. {remedy}"
        ) from error
    if not is_alike:
        raise InvalidArgumentError(
            f"ShardedOptimizer needs an elementwise optimiser, and {name} gives other results on "
            "pieces of a tensor than on the whole. It may use norms or shapes, draw random "
            f"numbers, or keep values outside its state and its groups. {remedy}"
        )


def _is_alike_on_pieces(make: Make, group: Group) -> bool:
    generator = torch.Generator().manual_seed(0)
    floats = (p for p in group["params"] if p.is_floating_point() and not p.is_meta)
    like = next(floats, torch.empty(0))

    def drawn(shape: tuple[int, ...], scale: float) -> Tensor:
        return (torch.randn(shape, generator=generator, device="cpu") * scale).to(like)

    def groups_of(parameters: list[Tensor]) -> list[Group]:
        options = copy.deepcopy(pieces.options_of(group))
        if options.get("lr") is not None:  # A tiny one would hide a difference.
            options["lr"] = options["lr"] * 0 + 0.01
        return [options | {"params": list(parameters)}]

    whole = [torch.nn.Parameter(drawn(shape, 0.1)) for shape in _SHAPES]
    cut_up = copy.deepcopy(whole)
    count = sum(map(len, _RUNS))
    cuts = {n: pieces.cut_evenly({n: p}, count)[n] for n, p in enumerate(cut_up)}
    blocks: dict[int, Block] = {key: {} for key in range(count)}
    plain, ranks = make(groups_of(whole)), [(groups_of(cut_up), run) for run in _RUNS]
    for step, scale in enumerate(_SCALES):
        used = {number: cut for number, cut in cuts.items() if number != step}
        for number, (one, other) in enumerate(zip(whole, cut_up, strict=True)):
            one.grad = drawn(one.shape, scale) if number in used else None
            other.grad = copy.deepcopy(one.grad)
        plain.step()
        for groups, run in ranks:
            pieces.update(make, groups, used, {key: blocks[key] for key in run})
    if checksum(whole) != checksum(cut_up):
        return False
    options = pieces.options_of(plain.param_groups[0])
    states = dict(pieces.Joined(cuts, blocks))
    expected = {number: plain.state[p] for number, p in enumerate(whole) if plain.state[p]}
    are_options_alike = all(repr(pieces.options_of(g)) == repr(options) for [g], _ in ranks)
    return are_options_alike and checksum(states) == checksum(expected)
