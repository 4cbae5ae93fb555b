"""Weights that the user says no step changes, so that a rollback needs no copy of them.

Nothing shows for free that a tensor is unchanged: a write through `.data` or a numpy view leaves
torch's count of versions alone. So the user lists them, and a hash checks the list where something
depends on it, as the journal does for read-only arrays.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from paradev.checkpoints import digest
from paradev.recovery.notices import Notices
from paradev.recovery.objects import Frozen
from paradev.status import InvalidArgumentError
from paradev.torch.leaves import copy_of, describe, from_torch
from paradev.torch.state.contents import fill, has_memory


class _Seal(NamedTuple):
    name: str
    place: Hashable
    version: int
    digest: str


class FrozenWeights(Frozen):
    """One State's list of them. It belongs to the loop's thread."""

    def __init__(self, given: Any, notices: Notices) -> None:
        is_list = isinstance(given, Iterable) and not isinstance(given, Module | Tensor | str)
        self._given: list[Any] = list(given) if is_list else [given]
        for each in self._given:
            if not isinstance(each, Module | Tensor):
                raise InvalidArgumentError(
                    f"frozen takes a list of torch's modules and tensors, not {each!r:.80}"
                )
        self._notices = notices
        self._seals: dict[Tensor, _Seal] = {}
        self._places: set[Hashable] = set()
        """Those of the sealed tensors, by which their aliases in a state dict are known."""
        self._changing: set[Tensor] = set()
        self._thawed: list[tuple[Tensor, Tensor]] = []
        """Those that an optimiser has updated since the mark, with their earlier values."""

    def tensors(self) -> list[object]:
        return [
            each for each in dict(self._listed()) if has_memory(each) and not each.requires_grad
        ]

    def spares(self, tensor: Tensor) -> bool:
        return has_memory(tensor) and _place_of(tensor) in self._places

    def protect(self, optimizer: Optimizer) -> None:
        """Copies what a step has thawed, before the optimiser updates it."""
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter in self._seals:
                    del self._seals[parameter]
                    self._thawed.append((parameter, copy_of(parameter)))

    def review(self, *, is_thorough: bool) -> None:
        earlier, self._seals, self._thawed = self._seals, {}, []
        for tensor, name in dict(self._listed()).items():
            if tensor.requires_grad or tensor in self._changing or not has_memory(tensor):
                continue
            seal, place = earlier.get(tensor), _place_of(tensor)
            version = 0 if tensor.is_inference() else tensor._version
            if seal and not is_thorough and (seal.place, seal.version) == (place, version):
                self._seals[tensor] = seal
            elif (present := _digest(tensor)) == (seal.digest if seal else present):
                self._seals[tensor] = _Seal(name, place, version, present)
            else:
                self._changing.add(tensor)
                self._notices.warn(
                    "frozen",
                    f"{name} is listed in State(frozen=...), but has changed. From now on each "
                    "step copies it, and any other that is found to change. Take them off the "
                    "list, since a rollback fails if it meets such a change first.",
                )
        self._places = {seal.place for seal in self._seals.values()}

    def forget(self) -> None:
        self._seals = {}

    def roll_back(self) -> str:
        for parameter, values in self._thawed:
            fill(parameter, values)
        for tensor, seal in self._seals.items():
            if _digest(tensor) != seal.digest:
                return (
                    f"{seal.name} is listed in State(frozen=...), so it was not copied, but it has "
                    "changed. Take it off the list."
                )
        return ""

    def _listed(self) -> Iterator[tuple[Tensor, str]]:
        for each in self._given:
            if isinstance(each, Tensor):
                yield each, f"a tensor of {describe(each)}"
            else:
                for name, parameter in each.named_parameters(type(each).__name__):
                    yield parameter, name


def _place_of(tensor: Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _digest(tensor: Tensor) -> str:
    return digest(from_torch(tensor))
