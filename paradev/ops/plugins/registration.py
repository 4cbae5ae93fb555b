"""The calls by which users add ops, kernels and device types.

Each checks its arguments, changes a table of this process, and notes in `journal` how to undo that,
so that a library which fails to load leaves nothing behind.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike

from paradev.ops import device_types, kernels, registry
from paradev.ops.definitions import Attr, OpDef, ShapeRule, checked_definition, dtypes_of
from paradev.ops.derivatives import from_gradient
from paradev.ops.device_types import DeviceType
from paradev.ops.kernels import HostKernel, KernelDef, checked_device_type
from paradev.ops.registry import CPU, DTypeRule, F, NumpyFunction, Op, Trait
from paradev.status import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError
from paradev.values.arrays import DType

Gradient = Callable[..., object]
DTypeLimits = Iterable[DTypeLike] | Mapping[str, Iterable[DTypeLike]] | None

_MAJOR, _MINOR = 1, 0
"""The version of the interface for device types."""
_REQUIRED_HOOKS = ("allocate", "copy_to_device", "copy_to_host", "describe")
_OPTIONAL_HOOKS = ("start", "supports", "free")


def register_op(
    name: str,
    *,
    outputs: int = 1,
    dtype: DTypeRule | None = None,
    takes_context: bool = False,
    numpy: NumpyFunction | None = None,
    gradient: Gradient | None = None,
) -> Callable[[F], F]:
    """Registers the decorated function as the kernel of a new op, on this rank.

    The kernel gets each input as a read-only array, except that an `int`, `float` or `complex`
    stays as it is, and then the attributes by keyword. Its results are copied. Register an op on
    every rank that uses it. A name or numpy function that is taken raises `AlreadyExistsError`, and
    a kernel that gives the wrong number of outputs or the wrong dtype raises `InternalError`.

    - `outputs` is how many arrays the kernel returns. With 0, the op gives `None`.
    - `dtype(*dtypes, **attrs)` gives the output's dtype, or a tuple of them, from each input's
      dtype or a Python scalar's type. It may raise `TypeError` or `ValueError` to refuse the call.
      Without it, reading the output's `dtype` waits for the op.
    - `takes_context` gives the kernel a `KernelContext` as its first argument.
    - `numpy` is a numpy function that then calls this op when it is given a tensor. Its positional
      arguments become inputs, so pass attributes by keyword.
    - `gradient(g, y, *inputs, **attrs)` is written in ops. It gives the input's gradient, or a
      tuple with one for each, from the gradient `g` of the output `y`. With several outputs, `g`
      and `y` are tuples.

    ```python
    @paradev.register_op("cube", dtype=lambda dtype: dtype, gradient=lambda g, y, x: 3 * g * x * x)
    def cube(x):
        return x**3


    assert device.execute("cube", np.array([1.0, 2.0])).tolist() == [1, 8]
    ```
    """
    _check_new_op(name, numpy, gradient)
    if not isinstance(outputs, int) or outputs < 0:
        raise InvalidArgumentError(f"outputs must be a count, not {outputs!r}")

    def register(kernel: F) -> F:
        if not callable(kernel) or not (dtype is None or callable(dtype)):
            raise InvalidArgumentError(
                f"the kernel and the dtype rule of {name!r} must be functions"
            )
        signature = None
        if inspect.isfunction(kernel):
            parameters = list(inspect.signature(kernel).parameters.values())
            is_named = bool(parameters) and parameters[0].kind is not parameters[0].VAR_POSITIONAL
            signature = inspect.Signature(parameters[takes_context and is_named :])
        op = Op(name, kernel, dtype, outputs, signature, takes_context=takes_context)
        _add_op(op, numpy, gradient)
        return kernel

    return register


def define_op(
    name: str,
    *,
    inputs: Mapping[str, DTypeLike],
    outputs: Mapping[str, DTypeLike],
    types: Mapping[str, Iterable[DTypeLike] | None] | None = None,
    attrs: Mapping[str, Attr | type | str] | None = None,
    shape: ShapeRule | None = None,
    gradient: Gradient | None = None,
    takes_context: bool = False,
    numpy: NumpyFunction | None = None,
) -> OpDef:
    """Defines an op with typed arguments on this rank. `register_kernel` then gives it kernels.

    A bad definition, or a call that breaks it, raises `InvalidArgumentError`. A kernel whose output
    has another dtype or shape than the definition says raises `InternalError`.

    - `inputs` and `outputs` give each name a dtype, a key of `types`, or the name of a `"dtype"`
      attribute. A last input named like `"*xs"` takes any number. A Python scalar becomes an array
      of its input's type.
    - `types` lists the dtypes that each named type may be, or has `None` for any. Inputs of one
      type must have one dtype.
    - `attrs` gives each attribute an `Attr`, or a bare type. Kernels and rules get every attribute.
    - `shape(*input_shapes, **attrs)` gives the output's shape, or a list with each output's. `None`
      is a length or a shape that only the kernel can tell. It runs before the kernel, may raise
      `ValueError` to refuse the call, and tells a traced function the output's `shape`.
    - `gradient`, `takes_context` and `numpy` are as in `register_op`.

    ```python
    paradev.define_op(
        "shift",
        inputs={"x": "T"},
        outputs={"y": "T"},
        types={"T": ["float32", "float64"]},
        attrs={"by": paradev.Attr(float, default=1.0)},
        shape=lambda x, by: x,
    )
    paradev.register_kernel("shift")(lambda x, by: x + by)
    assert device.execute("shift", np.zeros(2)).tolist() == [1, 1]
    ```
    """
    _check_new_op(name, numpy, gradient)
    try:
        definition = checked_definition(name, inputs, outputs, attrs or {}, types or {}, shape)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"the definition of {name}: {error.message}") from None

    def with_defaults(*tensors: object, **given: object) -> object:
        assert gradient
        return gradient(*tensors, **definition.completed(given))

    op = Op(
        name,
        HostKernel(name),
        definition.output_dtypes,
        len(definition.outputs),
        definition.signature(),
        takes_context=takes_context,
        definition=definition,
    )
    _add_op(op, numpy, gradient and with_defaults)
    return definition


def _check_new_op(name: object, numpy: object, gradient: object) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise InvalidArgumentError(f'an op needs a name, as in @register_op("scale"), not {name!r}')
    if numpy is not None and not callable(numpy):
        raise InvalidArgumentError(f"numpy must be a function, such as np.cbrt, not {numpy!r}")
    if gradient is not None and not callable(gradient):
        raise InvalidArgumentError(f"gradient must be a function, not {gradient!r}")


def _add_op(op: Op, numpy: NumpyFunction | None, gradient: Gradient | None) -> None:
    derivative = None if gradient is None else from_gradient(op.name, gradient, op.takes_context)
    op = dataclasses.replace(op, is_builtin=False, is_users=True, derivative=derivative)
    _record(registry.add(op, numpy), lambda: registry.remove(op, numpy))


def register_kernel(
    op: str,
    device_type: str = CPU,
    *,
    dtypes: DTypeLimits = None,
    priority: int = 1,
    takes_context: bool = False,
) -> Callable[[F], F]:
    """Registers the decorated function as a kernel of an existing op, on this rank.

    Any op but a collective can have more kernels, built-in ops included. A new kernel applies at
    once, so traced functions trace again. One that returns `NotImplemented` passes the call on to
    the next. A CPU kernel gets read-only arrays, and its results are copied. Unless the op came
    from `define_op`, Python scalars stay as they are, and only the call's attributes are passed.

    - `dtypes` lists what every tensor input may be, or is a dict of such lists by the name of an
      input or a type.
    - `priority` orders the kernels that fit, highest first. An op's own kernel has 0. A kernel that
      would tie with another raises `InvalidArgumentError`.
    - `takes_context` gives the kernel a `KernelContext` as its first argument. It may communicate
      only if its op has `takes_context` too.

    ```python
    @paradev.register_kernel("exp2", dtypes=["float16"])
    def wide_exp2(x, **attrs):
        return NotImplemented if attrs else np.exp2(x, dtype=np.float32).astype(x.dtype)


    assert np.exp2(device.tensor([3], np.float16)).tolist() == [8]
    ```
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
        kernels.add(kernel)
        _record(kernel, lambda: kernels.remove(kernel))
        return function

    return register


def _constraints(op: Op, dtypes: object) -> dict[str, tuple[DType, ...]]:
    inputs = op.described().inputs
    if not isinstance(dtypes, Mapping):
        return {} if dtypes is None else dict.fromkeys(inputs, dtypes_of(dtypes, "dtypes"))
    found: dict[str, tuple[DType, ...]] = {}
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


def register_device(device_type: str, plugin: object, *, version: tuple[int, int]) -> None:
    """Adds a device type on this rank, whose tensors keep their values in the plugin's memory.

    `plugin` is any object that has the hooks below as attributes, of which the first four are
    required. Its `memory` is any object but a Python number. Hooks may be called from any thread.

    - `allocate(shape, dtype)` gives new memory.
    - `copy_to_device(array, memory)` fills that from a contiguous array, which it must not change
      or keep.
    - `copy_to_host(memory, array)` fills the array, and returns when that is done.
    - `describe(memory)` gives the shape and the numpy dtype.
    - `supports(dtype)` says whether the device can hold the dtype. Without it, all can be held.
    - `free(memory)` is called once for all memory that was allocated for paradev or returned by a
      kernel, when no tensor has it any more.
    - `start(index)` is called once in a process, when its first device of the type opens. `index`
      counts that device's ranks on the same host from 0.

    `version` is that of the interface for which the plugin was written, which is (1, 0). Another
    major version, or a missing hook, raises `FailedPreconditionError`. Another minor version works.

    A kernel for the type gets its inputs' memory, and returns new memory or one of its inputs. Give
    it priority 0, so that a user's wins. paradev supplies the kernels of `copy`, `stop_gradient`
    and `custom_gradient`.

    ```python
    class Memory:
        allocate = staticmethod(np.empty)
        copy_to_device = staticmethod(lambda array, memory: np.copyto(memory, array))
        copy_to_host = staticmethod(lambda memory, array: np.copyto(array, memory))
        describe = staticmethod(lambda memory: (memory.shape, memory.dtype))


    paradev.register_device("PLAIN", Memory(), version=(1, 0))
    paradev.register_kernel("add", "PLAIN", priority=0)(np.add)
    ```
    """
    name = checked_device_type(device_type)
    is_pair = isinstance(version, tuple | list) and len(version) == 2
    if not (is_pair and all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in version)):
        raise FailedPreconditionError(
            f"the plugin for {name} must declare a version such as ({_MAJOR}, {_MINOR}), not "
            f"{version!r:.80}"
        )
    if version[0] != _MAJOR:
        raise FailedPreconditionError(
            f"the plugin for {name} was built for version {version[0]}.{version[1]} of the device "
            f"interface, and this paradev has {_MAJOR}.{_MINOR}. Upgrade the older of the two."
        )
    found: dict[str, Any] = {
        hook: getattr(plugin, hook, None) for hook in (*_REQUIRED_HOOKS, *_OPTIONAL_HOOKS)
    }
    hooks = {hook: f for hook, f in found.items() if f is not None or hook in _REQUIRED_HOOKS}
    if missing := [hook for hook, function in hooks.items() if not callable(function)]:
        raise FailedPreconditionError(
            f"the plugin for {name} has no function for the hook {', '.join(missing)}"
        )
    if name == CPU or name in device_types.registered:
        raise AlreadyExistsError(f"there is already a device type {name}")
    added = DeviceType(name, (int(version[0]), int(version[1])), hooks)
    device_types.registered[name] = added
    _record(added, lambda: device_types.registered.pop(name))
    for op in registry.all_ops():
        if Trait.IDENTITY in op.traits:
            register_kernel(op.name, name, priority=-1)(_first_input)


def _first_input(x: object, *others: object) -> object:
    """Values never change, so on any device these ops can share their input's memory."""
    return NotImplemented if type(x) in (int, float, complex) else x


@dataclass(frozen=True, eq=False)
class Entry:
    """Something that a user has registered."""

    subject: Op | KernelDef | DeviceType
    modules: tuple[str, ...]
    """Those that were being imported at the time, innermost first."""
    remove: Callable[[], object]

    def undo(self) -> None:
        journal.remove(self)
        self.remove()


class _Capture(threading.local):
    entries: list[Entry] | None = None


journal: list[Entry] = []
"""All that users have registered in this process, oldest first."""
_capture = _Capture()


def _record(subject: Op | KernelDef | DeviceType, remove: Callable[[], object]) -> None:
    modules, frame = [], inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "<module>":
            modules.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    entry = Entry(subject, tuple(modules), remove)
    journal.append(entry)
    if _capture.entries is not None:
        _capture.entries.append(entry)


@contextlib.contextmanager
def capturing(captured: list[Entry]) -> Iterator[None]:
    """Collects what this thread registers, but for what an inner block does."""
    outer, _capture.entries = _capture.entries, captured
    try:
        yield
    finally:
        _capture.entries = outer
