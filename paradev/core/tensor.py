"""The handle to a value that has one component on each rank."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np
from numpy.typing import DTypeLike

from paradev.ops import registry
from paradev.ops.builtin import compositions
from paradev.ops.builtin.indexing import split_key
from paradev.ops.device_types import read_only
from paradev.ops.numpy_calls import NumpyCall, write_error
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError, StatusError
from paradev.values.arrays import Array
from paradev.values.leaves import Handle
from paradev.values.nests import Nest

if TYPE_CHECKING:  # A tensor's operators call its dispatcher, whose ops make tensors.
    from paradev.core.dispatch import Dispatcher

_NO_ATTRS: dict[str, object] = {}
_PROPERTIES = (np.shape, np.ndim, np.size)
_READERS = frozenset(
    [np.save, np.savez, np.savez_compressed, np.savetxt, np.shares_memory, np.may_share_memory]
)
"""These concern the files or the memory of the calling process."""
_RARE_OPTIONS = frozenset(["out", "dtype", "casting", "order", "subok", "shape", "device", "copy"])


def _unary(name: str) -> Callable[[ParallelTensor], ParallelTensor]:
    op = registry.find(name)
    return lambda self: self._context.apply(op, (self,), _NO_ATTRS)


def _binary(name: str) -> Callable[[ParallelTensor, object], ParallelTensor]:
    op = registry.find(name)
    return lambda self, other: self._context.apply(op, (self, other), _NO_ATTRS)


def _reflected(name: str) -> Callable[[ParallelTensor, object], ParallelTensor]:
    op = registry.find(name)
    return lambda self, other: self._context.apply(op, (other, self), _NO_ATTRS)


def _method(function: Callable[..., object]) -> Callable[..., ParallelTensor]:
    def method(self: ParallelTensor, *args: object, **kwargs: object) -> ParallelTensor:
        result: ParallelTensor = self.__array_function__(function, (), (self, *args), kwargs)
        return result

    method.__doc__ = f"Calls `np.{function.__name__}` on each component."
    return method


def _array_method(name: str) -> Callable[..., ParallelTensor]:
    def method(self: ParallelTensor, *args: object, **kwargs: object) -> Any:
        return self._call_numpy(getattr(np.ndarray, name), (self, *args), kwargs)

    method.__doc__ = f"Calls `ndarray.{name}` on each component."
    return method


def _reader(name: str) -> Callable[..., Any]:
    def method(self: ParallelTensor, *args: object, **kwargs: object) -> Any:
        return getattr(self.numpy(), name)(*args, **kwargs)

    method.__doc__ = f"Calls `ndarray.{name}` on `numpy()`."
    return method


def _writer(name: str) -> Callable[..., NoReturn]:
    def method(self: ParallelTensor, *args: object, **kwargs: object) -> NoReturn:
        self._context.reject(name, write_error(f"ndarray.{name}"))

    method.__doc__ = "Raises, since a tensor is immutable."
    return method


_reshape, _transpose = _method(np.reshape), _method(np.transpose)
_astype, _astype_with_options = _method(np.astype), _array_method("astype")
_real, _imag = _method(np.real), _method(np.imag)


class Producer(Protocol):
    """The queued op that will give a tensor its value."""

    error: BaseException | None

    def wait(self) -> object: ...
    def raise_error(self) -> None: ...


class ParallelTensor(Handle):
    """An immutable value with one component on each rank. The components may differ in shape.

    Operators, numpy's functions and the methods that an array has, such as `sum` and `astype`, act
    on each component apart, and only collectives combine components.

    ```python
    x = device.shard(np.arange(6.0))
    total = device.all_reduce((2 * x).sum())
    assert total.item() == 30
    ```

    Reading a value or a shape waits for the op that makes it, and raises that op's error every
    time. On a controller, a value or a shape can be read if all components agree on it.
    """

    __slots__ = ("__weakref__", "_context", "_dtype", "_producer", "_value")

    _dtype: np.dtype | None
    _producer: Producer
    """Set on a tensor whose op went through a queue."""

    def __init__(self, context: Dispatcher, value: Array | None) -> None:
        self._context = context
        self._value = value

    def numpy(self) -> Array:
        """Gives this rank's component, read-only and not copied."""
        self._context.check_read(
            self, "reading it as an array, as numpy(), np.asarray and send do,"
        )
        return read_only(self._wait())

    def _held(self) -> object:
        """Gives what `unpack` and `run` take this rank's component to be."""
        return self.numpy()

    def _wait(self) -> Array:
        self._context.check_open()
        if self._value is None:
            self._producer.wait()
            self._producer.raise_error()
        assert self._value is not None
        return self._value

    def _stored(self) -> Any:
        """Waits for the value, and gives it where it lies, which may be in a plugin's memory."""
        return self._wait()

    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        """Gives the shape of each component that this process drives."""
        return (self.shape,)

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements. It is known at once, unless a user's op has no dtype rule."""
        if self._value is None and self._dtype is not None:
            return self._dtype
        return (self._wait() if self._value is None else self._value).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this rank's component."""
        return self._wait().shape

    @property
    def ndim(self) -> int:
        """The number of axes of this rank's component."""
        return self._wait().ndim

    @property
    def size(self) -> int:
        """The number of elements in this rank's component."""
        return self._wait().size

    @property
    def T(self) -> ParallelTensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> ParallelTensor:
        """The tensor with its last two axes swapped."""
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> ParallelTensor:
        """The real part."""
        return self if self.dtype.kind != "c" else _real(self)

    @property
    def imag(self) -> ParallelTensor:
        """The imaginary part."""
        return _imag(self)

    @property
    def flat(self) -> ParallelTensor:
        """The elements along one axis."""
        return self.ravel()

    @property
    def itemsize(self) -> int:
        """The number of bytes in an element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The number of bytes in this rank's component."""
        return self.size * self.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides of `numpy()`."""
        return self._wait().strides

    def item(self, *index: Any) -> Any:
        """Gives the one element of this rank's component, or that at an index, as a scalar."""
        self._context.check_read(self, "item()")
        return self._wait().item(*index)

    def tolist(self) -> Any:
        """Gives this rank's component as nested lists of Python scalars."""
        self._context.check_read(self, "tolist()")
        return self._wait().tolist()

    def reshape(self, *shape: int | Sequence[int], **attrs: object) -> ParallelTensor:
        """Gives each component a new shape, passed as one tuple or as several integers."""
        return _reshape(self, shape[0] if len(shape) == 1 else shape, **attrs)

    def transpose(self, *axes: int | Sequence[int] | None) -> ParallelTensor:
        """Puts the axes of each component in the given order, or else reverses them."""
        return _transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, *args: object, **kwargs: object) -> ParallelTensor:
        """Converts each component. With options other than `copy`, it has no derivative."""
        kwargs.pop("copy", None)
        if len(args) + len(kwargs) > 1:
            return _astype_with_options(self, *args, **kwargs)
        return _astype(self, *args, **kwargs)

    ravel, squeeze = _method(np.ravel), _method(np.squeeze)
    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    max, min, var, std = _method(np.max), _method(np.min), _method(np.var), _method(np.std)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    any, all, clip, dot = _method(np.any), _method(np.all), _method(np.clip), _method(np.dot)
    flatten, swapaxes, copy = _method(np.ravel), _method(np.swapaxes), _method(np.copy)
    take, repeat, cumsum = _method(np.take), _method(np.repeat), _method(np.cumsum)
    diagonal, trace, round = _method(np.diagonal), _method(np.trace), _method(np.round)
    argsort, conj = _method(np.argsort), _unary("conjugate")
    conjugate, cumprod, nonzero = conj, _method(np.cumprod), _method(np.nonzero)
    argpartition, searchsorted = _method(np.argpartition), _method(np.searchsorted)
    choose, compress = _array_method("choose"), _array_method("compress")
    view, byteswap, getfield = map(_array_method, ("view", "byteswap", "getfield"))
    tobytes, tofile, dump, dumps = map(_reader, ("tobytes", "tofile", "dump", "dumps"))
    sort, partition, fill, put = map(_writer, ("sort", "partition", "fill", "put"))
    resize, setfield, setflags = map(_writer, ("resize", "setfield", "setflags"))

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _binary("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _binary("power"), _reflected("power")
    __matmul__, __rmatmul__ = _binary("matmul"), _reflected("matmul")
    __and__, __rand__ = _binary("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _binary("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift"), _reflected("right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("absolute"), _unary("invert")
    __hash__ = None  # type: ignore[assignment]

    def __getitem__(self, key: object) -> ParallelTensor:
        try:
            parts, indices = split_key(key)
        except InvalidArgumentError as error:
            self._context.reject("getitem", error)
        part: ParallelTensor = self._context.apply_named(
            "getitem", (self, *indices), {"key": parts}
        )
        return part

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise InvalidArgumentError("a tensor is immutable. Build a new one, as with np.where.")

    def __divmod__(self, other: object) -> tuple[ParallelTensor, ParallelTensor]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple[ParallelTensor, ParallelTensor]:
        return other // self, other % self

    def __contains__(self, value: object) -> bool:
        return bool((self == value).any())

    def __len__(self) -> int:
        return len(self._wait())

    def __iter__(self) -> Iterator[ParallelTensor]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._wait())

    def __int__(self) -> int:
        return int(self._wait())

    def __float__(self) -> float:
        self._context.check_read(self, "float(), which the math module calls too,")
        return float(self._wait())

    def __complex__(self) -> complex:
        self._context.check_read(self, "complex()")
        return complex(self._wait())

    def __index__(self) -> int:
        return self._wait().__index__()

    def __format__(self, spec: str) -> str:
        return format(self._wait(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        if self._value is not None:
            shown = f"{np.array2string(self._value, separator=', ')}, dtype={self.dtype}"
            if not 0 < self._value.size <= np.get_printoptions()["threshold"]:
                shown += f", shape={self._value.shape}"  # The elements do not show it.
        else:
            shown = "pending" if self._producer.error is None else "failed"
        return f"ParallelTensor({shown}, rank={self._context.device.rank})"

    def __copy__(self) -> ParallelTensor:
        return self

    def __deepcopy__(self, memo: object) -> ParallelTensor:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ParallelTensor belongs to its device. Pickle its numpy() instead.")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **attrs: object
    ) -> Any:
        if method != "__call__":
            return self._call_numpy(getattr(ufunc, method), inputs, attrs)
        op, _ = registry.numpy_functions.get(ufunc, (None, None))
        if op is None or "out" in attrs or (attrs and not _takes(op, inputs, attrs)):
            return self._compose(ufunc, inputs, attrs)
        return self._context.apply(op, inputs, attrs)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> Any:
        if kwargs and not _RARE_OPTIONS.isdisjoint(kwargs):
            kwargs = _without_defaults(function, kwargs)
        if function not in registry.numpy_functions:
            if function in _PROPERTIES:
                return function(self._wait(), *args[1:], **kwargs)
            if function in _READERS:
                args, kwargs = Nest((args, kwargs)).map(_read)
                return function(*args, **kwargs)
            return self._compose(function, args, kwargs)
        op, bind = registry.numpy_functions[function]
        try:
            inputs, attrs = bind(*args, **kwargs)
        except TypeError:
            return self._call_numpy(function, args, kwargs)
        if not _takes(op, inputs, attrs):
            return self._call_numpy(function, args, kwargs)
        return self._context.apply(op, inputs, attrs)

    def _compose(
        self, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        if function in compositions.functions:
            with contextlib.suppress(TypeError):  # It is for numpy to take or refuse these.
                return compositions.functions[function](*args, **kwargs)
        return self._call_numpy(function, args, kwargs)

    def _call_numpy(
        self, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
    ) -> Any:
        """Runs what has no op, or none for these arguments, on each component."""
        try:
            call, tensors = NumpyCall.parse(function, args, kwargs)
        except StatusError as error:
            self._context.reject(function.__name__, error)
        owner = next((x for x in tensors if not isinstance(x, StandIn)), self)
        return owner._context.call_numpy(call, tensors)


class StandIn(ParallelTensor):
    """A plain array, while it is being differentiated. It belongs to no rank but this process."""

    __slots__ = ()

    def _readable(self) -> Array:
        """Gives the array as `numpy` does, but past the interpreters."""
        return read_only(self._wait())

    def __repr__(self) -> str:
        return f"StandIn({self._value!r})"


def _without_defaults(
    function: Callable[..., object], kwargs: dict[str, object]
) -> dict[str, object]:
    """Wrappers such as `np.row_stack` spell out defaults, also of options that an op lacks."""
    defaults = _defaults_of(function)
    return {
        name: value
        for name, value in kwargs.items()
        if not (
            name in defaults and type(value) is type(defaults[name]) and value == defaults[name]
        )
    }


@functools.cache
def _defaults_of(function: Callable[..., object]) -> dict[str, object]:
    op, _ = registry.numpy_functions.get(function, (None, None))
    if op and not op.is_builtin:  # A user's kernel may have other defaults.
        return {}
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # Older numpy gives none for its native functions.
        return {}
    return {name: parameters[name].default for name in _RARE_OPTIONS.intersection(parameters)}


def _takes(op: Op, inputs: Sequence[object], attrs: dict[str, object]) -> bool:
    """Says whether the op covers a call of its numpy function. A user's is never passed over."""
    return not op.is_builtin or _has_parameters(op, len(inputs), *attrs)


@functools.cache
def _has_parameters(op: Op, count: int, *names: str) -> bool:
    try:
        op.check_arguments([None] * count, dict.fromkeys(names))
    except InvalidArgumentError:
        return False
    return True


def _read(value: object) -> object:
    return value.numpy() if isinstance(value, ParallelTensor) else value
