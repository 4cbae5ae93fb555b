"""`ShardedOptimizer`, and what the ranks tell each other in its step."""

from __future__ import annotations

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paradev.checkpoints.hashes import checksum
from paradev.collectives.call import PREPARING, Call
from paradev.executor.context import Context
from paradev.parallel_device import ParallelDevice
from paradev.recovery.blocks.field import BlockField
from paradev.recovery.blocks.keys import name_keys, run_of
from paradev.recovery.state import checked_count
from paradev.status import DataLossError, InvalidArgumentError, minority, name_ranks
from paradev.torch.leaves import from_torch
from paradev.torch.sharding import devices, pieces, trial
from paradev.torch.sharding.pieces import Block, Cut, Group

inner_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
"""The plain ones that a ShardedOptimizer has made for its own use."""

_SAMPLED_GRADIENTS, _SAMPLED_ELEMENTS = 8, 256
_HOOKS = "state_dict_pre_hooks", "state_dict_post_hooks"


class ShardedOptimizer(Optimizer):  # type: ignore[misc]
    """An `optimizer_class(params, **options)` whose state is cut into `count` blocks.

    ```python
    from paradev.torch import ShardedOptimizer

    model = torch.nn.Linear(64, 64)
    optimizer = ShardedOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    state = paradev.State({"model": model, "optimizer": optimizer})
    for step in device.steps(state, count=5):
        with step:
            step.sum(lambda x: model(x).square().sum().backward(), torch.eye(64).chunk(4))
            optimizer.step()
    ```

    Each rank holds and updates only its own blocks, and then shares the new weights, which have the
    bits that the plain optimiser gives. Every rank must have the same gradients.

    The ranks are those of the loop whose State holds it, where it survives as `Blocks` do. Outside
    a State they are those of the model's `DataParallel`, or else of the `"paradev"` backend. With
    none of these, the process holds all blocks.

    It refuses an optimiser that is not elementwise. Its `state` stays empty: use `state_dict()`.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]],
        optimizer_class: Callable[..., Optimizer],
        *,
        count: int = 16,
        **options: Any,
    ) -> None:
        count = checked_count(count, "count", 1)
        plain = optimizer_class(params, **options) if callable(optimizer_class) else None
        if not isinstance(plain, Optimizer) or isinstance(plain, ShardedOptimizer):
            raise InvalidArgumentError(
                "optimizer_class must be the class of a plain optimiser, such as "
                f"torch.optim.AdamW, not {optimizer_class!r:.80}"
            )
        self._class, self._options, self._name = optimizer_class, options, type(plain).__name__
        self._tried: set[str] = set()
        self._part = Part(self, count)
        super().__init__(plain.param_groups, plain.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group as the plain optimiser does, if its options leave that elementwise."""
        super().add_param_group(param_group)
        kind = repr(pieces.options_of(param_group) | {"lr": None})
        if kind not in self._tried:
            group = self.param_groups.pop()
            trial.check_elementwise(self._make, self._name, group)
            self.param_groups.append(group)
            self._tried.add(kind)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient. It is collective."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._part.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Gives every rank a copy of the whole state, as the plain optimiser's state dict.

        It is collective, so call it on all ranks and save it on one. A State does not use it.
        """
        plain, states = self._whole(), pieces.Joined(self._part.cuts, self._part.gather())
        numbers = pieces.numbers_of(self.param_groups)
        plain.state.update({p: states[number] for p, number in numbers.items() if number in states})
        found: dict[str, Any] = plain.state_dict()
        return found

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps this rank's part of a plain optimiser's state dict, which every rank passes."""
        plain = self._whole()
        plain.load_state_dict(state_dict)
        self.param_groups = plain.param_groups
        self._part.take(plain.state)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in ("_class", "_options", "_name", "_tried")}
        return {**super().__getstate__(), **own, "_part": self._part}

    def _make(self, groups: list[Group]) -> Optimizer:
        inner_optimizers.add(optimizer := self._class(groups, **self._options))
        return optimizer

    def _whole(self) -> Optimizer:
        """Makes the plain optimiser, with this one's hooks for state dicts."""
        plain = self._make([dict(group) for group in self.param_groups])
        plain.param_groups = [dict(group) for group in self.param_groups]
        vars(plain).update({name: x for name, x in vars(self).items() if name.endswith(_HOOKS)})
        return plain


class Part:
    """One rank's part of a ShardedOptimizer.

    Its state dict has what is the same on all ranks, which a State holds as it does any object's.
    In a loop, `blocks` is the dict of one of the State's block fields.
    """

    def __init__(self, optimizer: ShardedOptimizer, count: int) -> None:
        self._optimizer, self.count = optimizer, count
        self.cuts: dict[int, Cut] = {}
        """A parameter is cut at its first update, so that frozen ones do not unbalance blocks."""
        self.blocks: dict[int, Block] = {}
        self.earlier: dict[int, Block] = {}
        """The blocks from before a State's first loop, for as long as that may deal them anew."""
        self.is_in_loop = False
        self._context: Context | None = None
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_context": None, "is_in_loop": False}

    def state_dict(self) -> dict[str, Any]:
        groups = self._optimizer.param_groups
        numbers = pieces.numbers_of(groups)
        return {
            "param_groups": [g | {"params": [numbers[p] for p in g["params"]]} for g in groups],
            "cuts": {number: tuple(cut) for number, cut in self.cuts.items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if "cuts" not in saved:
            raise ValueError(
                "it is a plain optimiser there. Take its state dict from paradev.load_checkpoint, "
                "give that to load_state_dict, and go on in another checkpoint folder."
            )
        pairs = list(zip(self._optimizer.param_groups, saved["param_groups"], strict=False))
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        if sizes != [len(group["params"]) for group in self._optimizer.param_groups]:
            raise ValueError(f"its groups have {sizes} parameters there")
        self._optimizer.param_groups = [new | {"params": old["params"]} for old, new in pairs]
        self.cuts = pieces.cuts_in(saved)

    def first_block(self, key: int) -> Block:
        return self.earlier.get(key, {})

    @contextlib.contextmanager
    def in_loop(self, context: Context, field: BlockField) -> Iterator[None]:
        """Moves into a field for good. The start of its first loop fills it by `first_block`."""
        if field.values is not self.blocks:
            if field.context:  # Another State has held the optimiser since this one's last loop.
                field.values.clear()
                field.values.update(self.blocks)
            else:
                self.earlier = self.blocks or self.earlier
        self._context, self.blocks, self.is_in_loop = context, field.values, True
        try:
            yield
        finally:
            self.is_in_loop = False

    def take(self, states: Mapping[Tensor, Any]) -> None:
        """Replaces the state by this rank's part of a plain optimiser's."""
        numbers = pieces.numbers_of(self._optimizer.param_groups)
        parameters = {number: p for p, number in numbers.items() if states.get(p)}
        keys = self._own_keys()
        self.cuts = pieces.cut_evenly(parameters, self.count)
        self.blocks.clear()
        self.blocks.update({key: {} for key in keys})
        for number, p in parameters.items():
            for key, state in pieces.split(states[p], self.cuts[number], keys).items():
                self.blocks[key][number] = state

    def gather(self) -> dict[int, Block]:
        """Gives all blocks. It is collective, once they have been cut among ranks."""
        blocks = self.blocks
        if self._context and self._has_peers():
            name = "ShardedOptimizer.state_dict"
            everyones = self._context.device.all_gather(blocks, parts=True, name=name)
            blocks = {key: block for theirs in everyones for key, block in theirs.items()}
        self._check_holds(blocks, range(self.count))
        return blocks

    def step(self) -> None:
        numbers = pieces.numbers_of(self._optimizer.param_groups)
        used = {number: p for p, number in numbers.items() if p.grad is not None}
        if not self.is_in_loop:
            self._find_ranks(numbers)

        def body(call: Call) -> None:
            cuts = self._cuts_for(used)
            _check_alike(call, self._optimizer.param_groups, self.count, used, cuts)
            call.phase = PREPARING  # The update may fail, and the peers then wait to hear of it.
            self._update(used, cuts)
            _share_weights(call, self.count, used, cuts)

        if self._context and self._has_peers():
            self._context.blocking("ShardedOptimizer.step", body)
        else:
            self._update(used, self._cuts_for(used))

    def _cuts_for(self, used: dict[int, Tensor]) -> dict[int, Cut]:
        """Gives the cuts of these parameters, or raises before anything has changed."""
        self._check_holds(self.blocks, self._own_keys())
        new = pieces.cut_evenly({n: p for n, p in used.items() if n not in self.cuts}, self.count)
        cuts = {number: self.cuts.get(number) or new[number] for number in used}
        pieces.check_can_cut(used, cuts)
        return cuts

    def _update(self, used: dict[int, Tensor], cuts: dict[int, Cut]) -> None:
        groups, numbers = self._optimizer.param_groups, {p: n for n, p in used.items()}
        own = {key: self.blocks.get(key, {}) for key in self._own_keys()}
        self.blocks.clear()
        self.blocks.update(own)
        for group in groups:
            for parameter in filter(numbers.__contains__, group["params"]):
                number = numbers[parameter]
                for block in filter(lambda block: number in block, own.values()):
                    # A loop does not copy these tensors, and needs them unchanged for a rollback.
                    state = pieces.placed(block[number], parameter, group, copies=self.is_in_loop)
                    block[number] = state
        pieces.update(self._optimizer._make, groups, cuts, own)
        self.cuts = self.cuts | cuts

    def _find_ranks(self, parameters: Iterable[Tensor]) -> None:
        trained = (parameter for parameter in parameters if parameter.requires_grad)
        device, *others = {devices.get(p) for p in trained} or {None}
        if not device and not self._context and torch.distributed.is_available():
            device = getattr(torch.distributed.group.WORLD, "device", None)
        if isinstance(device, ParallelDevice) and device._local and not others:
            self._context = device._local.context
        is_first_of_many = os.environ.get("RANK") == "0" and os.environ.get("WORLD_SIZE") != "1"
        if not self._context and is_first_of_many and not self._has_warned:
            self._has_warned = True
            logging.getLogger("paradev").warning(
                "paradev: a ShardedOptimizer keeps its whole state on each rank, since it is in no "
                'State, and neither one DataParallel nor the "paradev" backend has its parameters.'
            )

    def _has_peers(self) -> bool:
        return self._context is not None and self._context.group.size > 1

    def _own_keys(self) -> range:
        if not self._context:
            return range(self.count)
        return run_of(self.count, self._context.group.rank, self._context.group.size)

    def _check_holds(self, blocks: Mapping[int, Block], keys: range) -> None:
        lost = {
            key
            for number, cut in self.cuts.items()
            for key, _ in cut.pieces(keys)
            if number not in blocks.get(key, ())
        }
        if lost:
            raise DataLossError(
                f"a ShardedOptimizer lacks its blocks {name_keys(sorted(lost))}. The ranks have "
                "changed outside a loop of steps, or only some have loaded a state dict. Call "
                "load_state_dict on every rank. To survive lost ranks, keep it in a State."
            )


def _check_alike(
    call: Call, groups: list[Group], count: int, used: dict[int, Tensor], cuts: dict[int, Cut]
) -> None:
    """Compares what the ranks would otherwise mix unseen, since their weights cannot drift."""
    sampled = list(used)[:: -(len(used) // _SAMPLED_GRADIENTS + 1)]
    rows = [cuts[number].flat(used[number].grad) for number in sampled]
    own = {
        "count": count,
        "parameters with gradients": checksum([(n, *cuts[n], str(used[n].dtype)) for n in used]),
        "learning rates": checksum([group.get("lr") for group in groups]),
        "gradients": checksum([row[:: len(row) // _SAMPLED_ELEMENTS + 1] for row in rows]),
    }
    everyones = call.share(own)
    for name in own:
        if odd := minority({rank: theirs[name] for rank, theirs in enumerate(everyones)}):
            raise InvalidArgumentError(
                f"ranks disagree on the {name}: see {name_ranks(odd)}. Each rank updates a part of "
                "the weights for all. So all need the same optimiser, and the same gradients, as "
                "step.sum and DataParallel give.",
                odd,
            )


def _share_weights(call: Call, count: int, used: dict[int, Tensor], cuts: dict[int, Cut]) -> None:
    """Gives every rank the pieces of the others. On the CPU they land straight in the weights."""
    rank, size = call.view.rank, call.view.size
    rows = {number: cuts[number].flat(parameter) for number, parameter in used.items()}
    on_host = {number: row.cpu() for number, row in rows.items()}
    arrays = {number: from_torch(row) for number, row in on_host.items()}
    runs = [run_of(count, each, size) for each in range(size)]
    spans = [[array[cuts[n].span(run)] for n, array in arrays.items()] for run in runs]
    parts = [[span for span in theirs if span.size] for theirs in spans]
    call.meet()
    call.move([parts[rank]], parts)
    for number, row in rows.items():
        row.copy_(on_host[number])  # Autograd counts this as a write, though it may move nothing.
