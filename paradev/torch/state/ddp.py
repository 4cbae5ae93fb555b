"""Standing in for DistributedDataParallel, while a State holds the parameters that it wraps.

DDP's reducer needs the same ranks to make the same passes, and cannot go on after one has failed.
`step.sum` deals passes unequally, and a loop loses and gains ranks. So in a loop a wrapper only
calls its module. `step.sum` adds the gradients as for any model, and other passes are averaged over
the loop's device. The wrapper's process group is not used, so its backend does not matter.

A State may hold the inner module alone, which does not know its wrapper. That is why the class is
patched, and a wrapper is recognised by its parameters.
"""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Iterator

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from paradev.collectives import opening
from paradev.executor.context import Context
from paradev.status import FailedPreconditionError, UnimplementedError
from paradev.torch.batches import Dealer
from paradev.torch.gradients import Averager
from paradev.torch.state.contents import parameters_in
from paradev.torch.state.shards import shards_are_even

_NOT_HELD = "trains parameters that are not among the State's fields"

_holds = WeakIdKeyDictionary()  # by parameter, that of the last loop that held it
_substitutes: weakref.WeakKeyDictionary[Module, _Substitute] = weakref.WeakKeyDictionary()
_own_pre_forward = DistributedDataParallel._pre_forward
_own_post_forward = DistributedDataParallel._post_forward


class _Hold:
    """One loop's hold on its State's parameters."""

    def __init__(self, context: Context) -> None:
        self.context, self.is_running = context, True

    def is_whole(self) -> bool:
        """Says whether the job has the ranks that it began with, as torch's groups need."""
        root = self.context
        while root.parent:
            root = root.parent
        return root.group.peers == list(range(root.device._spares.full_size))


@contextlib.contextmanager
def standing_in(context: Context, fields: list[object]) -> Iterator[None]:
    """Takes the wrappers' passes during a loop, and after it if one of their ranks is lost."""
    DistributedDataParallel._pre_forward = torch._disable_dynamo(_pre_forward)
    DistributedDataParallel._post_forward = torch._disable_dynamo(_post_forward)
    opening.offer_spares(context.group, None)  # This loop may be using them.
    hold = _Hold(context)
    _holds.update((parameter, hold) for parameter in parameters_in(fields))
    try:
        yield
    finally:
        hold.is_running = False


def _pre_forward(wrapper: DistributedDataParallel, /, *inputs: object, **options: object) -> object:
    substitute = _substitutes.get(wrapper) or _substitutes.setdefault(wrapper, _Substitute())
    substitute.is_acting = substitute.takes_pass(wrapper)
    if not substitute.is_acting:
        return _own_pre_forward(wrapper, *inputs, **options)
    if wrapper.device_ids:
        [inputs], [options] = wrapper.to_kwargs(inputs, options, wrapper.device_ids[0])
    return inputs, options


def _post_forward(wrapper: DistributedDataParallel, output: object) -> object:
    return output if _substitutes[wrapper].is_acting else _own_post_forward(wrapper, output)


class _Substitute:
    """Takes the passes of one wrapper, where it can.

    All ranks choose alike, whichever of them have called the wrapper before.
    """

    def __init__(self) -> None:
        self.is_acting = False
        self._hold: _Hold | None = None
        self._averager: Averager | None = None
        self._handles = WeakIdKeyDictionary()
        self._needs_new_reducer = self._has_warned = False
        self._hook: str | None = None

    def takes_pass(self, wrapper: DistributedDataParallel) -> bool:
        hold = self._find_hold(wrapper)
        if (is_even := shards_are_even.get()) is not None:
            return self._takes_shard(wrapper, hold, is_even=is_even)
        if not hold:
            return False
        is_whole = hold.is_whole()
        if feature := self._hook or _own_way(wrapper):
            if not is_whole:
                raise FailedPreconditionError(
                    f"a DistributedDataParallel with {feature} needs its own process group, and "
                    "the job's ranks have changed. Make the wrapper without that."
                )
            self._warn(
                wrapper,
                f"with {feature} reduces over its own process group, so the loss of a rank will "
                "end the job. To survive that, make the wrapper without it.",
            )
        elif hold.is_running or not is_whole:
            averager = self._take_over(wrapper, hold)
            if torch.is_grad_enabled():
                averager.is_accumulating = not wrapper.require_backward_grad_sync
            return True
        if self._needs_new_reducer and not self._hook and torch.is_grad_enabled():
            self._needs_new_reducer = False
            self._stop_averaging()
            _renew_reducer(wrapper)
        return False

    def _takes_shard(
        self, wrapper: DistributedDataParallel, hold: _Hold | None, *, is_even: bool
    ) -> bool:
        if not torch.is_grad_enabled():
            return True
        if hold and hold.is_running and not (feature := _own_way(wrapper)):
            if self._hook:
                self._warn(wrapper, f"has {self._hook}, which step.sum does not call.")
            else:
                self._take_over(wrapper, hold)
            return True
        cause = f"has {feature}" if hold and hold.is_running else _NOT_HELD
        if not is_even:
            raise UnimplementedError(
                f"step.sum: a DistributedDataParallel {cause}, so it reduces for itself and needs "
                "all ranks in each pass, but the shards do not divide among them. Put its model "
                "among the State's fields, and wrap it with the default options."
            )
        self._warn(
            wrapper,
            f"{cause}, so it reduces for itself, and cannot go on after the loss of a rank. Put "
            "its model among the State's fields, and wrap it with the default options.",
        )
        return False

    def _find_hold(self, wrapper: DistributedDataParallel) -> _Hold | None:
        if self._hold and self._hold.is_running:
            return self._hold
        found = {_holds.get(p) for p in wrapper.module.parameters() if p.requires_grad}
        hold = found.pop() if len(found) == 1 else None
        # A loop over a part of the ranks cannot stand in for a wrapper that spans others.
        if hold and hold.context.parent and hold.is_whole():
            hold = hold if wrapper.process_group.size() == hold.context.group.size else None
        if hold is not self._hold:
            self._stop_averaging()
            self._hold, self._hook = hold, _hook_of(wrapper)
            self._needs_new_reducer |= bool(hold)
        return self._hold

    def _take_over(self, wrapper: DistributedDataParallel, hold: _Hold) -> Averager:
        if not self._averager:
            wrapper._remove_autograd_hooks()

            def rest() -> None:
                """As with DDP, a pass is averaged only if its forward went through the wrapper."""
                averager.is_accumulating = True

            averager = self._averager = Averager(
                wrapper.module, hold.context.device, Dealer(), self._handles, rest
            )
            rest()
        return self._averager

    def _stop_averaging(self) -> None:
        self._averager = None
        while self._handles:
            self._handles.popitem()[1].remove()

    def _warn(self, wrapper: DistributedDataParallel, message: str) -> None:
        if not self._has_warned and wrapper.process_group.rank() == 0:
            logging.getLogger("paradev").warning("paradev: a DistributedDataParallel %s", message)
        self._has_warned = True


def _hook_of(wrapper: DistributedDataParallel) -> str | None:
    has_hook = wrapper.logger and wrapper._get_ddp_logging_data().get("comm_hook")
    return "a communication hook" if has_hook or hasattr(wrapper, "buffer_hook") else None


def _own_way(wrapper: DistributedDataParallel) -> str | None:
    """Names what makes the wrapper do more than to average, so that it cannot be left out."""
    features = {
        "mixed_precision": wrapper.mixed_precision,
        "delay_all_reduce_named_params": wrapper._delay_all_reduce_params,
        "join": wrapper._join_config.enable,
        "the Python reducer": wrapper._use_python_reducer,
        "an optimiser in its backward pass": any(
            hasattr(parameter, "_in_backward_optimizers")
            for parameter in wrapper._module_parameters
        ),
    }
    return next((name for name, is_used in features.items() if is_used), None)


def _renew_reducer(wrapper: DistributedDataParallel) -> None:
    """Replaces a reducer, which has lost its hooks on the ranks that called the wrapper."""
    is_static, wrapper.static_graph = wrapper.static_graph, False
    parameters, are_sparse = wrapper._build_params_for_reducer()
    wrapper._remove_autograd_hooks()
    wrapper._ddp_init_helper(parameters, are_sparse, {}, is_static)
    if is_static:
        wrapper._set_static_graph()
