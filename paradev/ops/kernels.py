"""Kernels by op and device type, and the choice among them.

A chosen kernel runs as a variant of its op: an `Op` like a user's, which stands for the original.
The eager fast path knows only the originals, so it has nothing to look up. A new kernel just drops
its op from the devices' caches, and with it the traces that may hold the op.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import numbers
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paradev.ops import journal, registry
from paradev.ops.definitions import Dtype, dtypes_of
from paradev.ops.registry import CPU, F, Kernel, Op
from paradev.status import InvalidArgumentError


@dataclass(frozen=True, eq=False)
class KernelDef:
    op: str
    device_type: str
    dtypes: Mapping[str, tuple[Dtype, ...]]
    """What each constrained input may be, by its name."""
    priority: int
    takes_context: bool
    function: Kernel

    def __str__(self) -> str:
        limits = ", ".join(f"{k}: {'|'.join(map(str, each))}" for k, each in self.dtypes.items())
        call = f"{self.op}({limits})" if limits else self.op
        return f"{call} on {self.device_type}, priority {self.priority}"

    def accepts(self, names: Sequence[str], dtypes: Sequence[Any]) -> bool:
        """A Python scalar meets any constraint."""
        return all(
            name not in self.dtypes or isinstance(dtype, type) or dtype in self.dtypes[name]
            for name, dtype in zip(names, dtypes, strict=False)
        )

    def ties_with(self, other: KernelDef) -> bool:
        if (self.device_type, self.priority) != (other.device_type, other.priority):
            return False
        shared = self.dtypes.keys() & other.dtypes.keys()
        return all(set(self.dtypes[name]) & set(other.dtypes[name]) for name in shared)


registered: dict[str, tuple[KernelDef, ...]] = {}
"""By op. An op's own kernel is not among them."""
_borrowed: dict[str, tuple[KernelDef, ...]] = {}
"""A controller's, which yield to this process's own."""
dispatchers: weakref.WeakSet[Any] = weakref.WeakSet()
version = 0
"""Rises whenever a choice may have changed."""


def register_kernel(
    op: str,
    device_type: str = CPU,
    *,
    dtypes: Any = None,
    priority: int = 1,
    takes_context: bool = False,
) -> Callable[[F], F]:
    """Registers the decorated function as a kernel of an existing op, on this rank.

    `dtypes` lists what every tensor input may be, or is a dict of such lists by the name of an
    input or a type. Of the kernels that fit, that of the highest priority runs. An op's own has 0.
    A kernel that returns `NotImplemented` passes the call on to the next.
    """
    found = registry.find(op)
    if found.is_collective:
        raise InvalidArgumentError(f"{op} is a collective, which runs on the host with no kernel")
    if isinstance(priority, bool) or not isinstance(priority, numbers.Integral):
        raise InvalidArgumentError(f"priority must be an integer, not {priority!r}")
    if not -(2**31) <= int(priority) < 2**31:
        raise InvalidArgumentError(f"priority must fit in 32 bits, and {priority} does not")
    fields = op, checked_device_type(device_type), _constraints(found, dtypes), int(priority)

    def register(function: F) -> F:
        if not callable(function):
            raise InvalidArgumentError(f"a kernel of {op} must be a function, not {function!r:.80}")
        kernel = KernelDef(*fields, bool(takes_context) or found.takes_context, function)
        for rival in (*_own(found), *registered.get(op, ())):
            if kernel.ties_with(rival):
                raise _tie(kernel, rival)
        registered[op] = (*registered.get(op, ()), kernel)
        journal.record("kernel", kernel, lambda: _remove(kernel))
        _forget_choices(op)
        return function

    return register


def checked_device_type(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)):
        raise InvalidArgumentError(f'a device type is a word such as "CPU", not {name!r:.80}')
    return name.upper()


def borrow(kernels: Sequence[KernelDef]) -> None:
    """Replaces the kernels that came from a controller."""
    # A worker that shares its controller's process has them all, and must see no change.
    new = [k for k in kernels if not any(map(k.ties_with, registered.get(k.op, ())))]
    for op in {kernel.op for kernel in new}.union(op for op in _borrowed if _borrowed[op]):
        _borrowed[op] = tuple(kernel for kernel in new if kernel.op == op)
        _forget_choices(op)


def all_of(op: Op) -> list[KernelDef]:
    """Highest priority first."""
    return sorted([*_own(op), *_added(op.name)], key=lambda kernel: -kernel.priority)


def is_open(op: Op) -> bool:
    """Whether kernels of its name serve it. A traced function's name is only a label."""
    return op.is_users or (op.is_builtin and not op.takes_context)


def has_choice(op: Op) -> bool:
    """Whether anything but a call of `op.kernel` may be needed to run it on the CPU."""
    if op.name not in registered and op.name not in _borrowed:
        return op.definition is not None
    is_served = is_open(op) and any(kernel.device_type == CPU for kernel in _added(op.name))
    return is_served or op.definition is not None


def choose(op: Op, device_type: str, dtypes: Sequence[Any]) -> tuple[Op, ...]:
    """The op, or its variants, that can take these dtypes on that type, in order of trial."""
    if not is_open(op):
        return (op,) if device_type == CPU else ()
    if op.is_builtin:  # A copy with a derivative of its own must not be kept alive by the cache.
        op = registry.find(op.name)
    return _choose(op, device_type, tuple(dtypes), version)


@functools.lru_cache(4096)
def _choose(op: Op, device_type: str, dtypes: Any, _version: int) -> tuple[Op, ...]:
    names = op.described().input_names(len(dtypes))
    fitting = [k for k in all_of(op) if k.device_type == device_type and k.accepts(names, dtypes)]
    for first, second in itertools.pairwise(fitting):
        if first.priority == second.priority:
            raise _tie(first, second)
    return tuple([_variant(op, kernel) if kernel in _added(op.name) else op for kernel in fitting])


@functools.lru_cache(4096)
def _variant(op: Op, kernel: KernelDef) -> Op:
    return dataclasses.replace(
        op,
        kernel=kernel.function,
        is_builtin=False,
        takes_context=kernel.takes_context,
        device_type=kernel.device_type,
        stands_for=op,
    )


def _own(op: Op) -> list[KernelDef]:
    if op.definition:
        return []
    return [KernelDef(op.name, CPU, {}, 0, op.takes_context, op.kernel)]


def _added(name: str) -> list[KernelDef]:
    own = registered.get(name, ())
    return [*own, *(k for k in _borrowed.get(name, ()) if not any(map(k.ties_with, own)))]


def _constraints(op: Op, dtypes: Any) -> dict[str, tuple[Dtype, ...]]:
    inputs = op.described().inputs
    if not isinstance(dtypes, Mapping):
        return {} if dtypes is None else dict.fromkeys(inputs, dtypes_of(dtypes, "dtypes"))
    found: dict[str, tuple[Dtype, ...]] = {}
    for key, each in dtypes.items():
        names = [
            name
            for name, kind in inputs.items()
            if key in (name, name.lstrip("*")) or (isinstance(kind, str) and kind == key)
        ]
        if not names:
            raise InvalidArgumentError(
                f"{op.name} has no input or input type {key!r}. Its inputs are {', '.join(inputs)}."
            )
        found |= dict.fromkeys(names, dtypes_of(each, f"dtypes[{key!r}]"))
    return {name: found[name] for name in inputs if name in found}


def _tie(first: KernelDef, second: KernelDef) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"two kernels tie: {first}, and {second}. Give one another priority, or other dtypes."
    )


def _remove(kernel: KernelDef) -> None:
    registered[kernel.op] = tuple(other for other in registered[kernel.op] if other is not kernel)
    _forget_choices(kernel.op)


def _forget_choices(name: str) -> None:
    global version
    version += 1
    for dispatcher in list(dispatchers):
        dispatcher.traces.clear()
        for key in list(dispatcher.kernels):
            if key[0].name == name:
                dispatcher.kernels.pop(key, None)
