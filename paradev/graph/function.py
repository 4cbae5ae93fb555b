"""`paradev.function`: traces a Python function once for each signature, and runs it as one op."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from paradev.core.dispatch import Device, Dispatcher, context_of
from paradev.graph.compiled import Traced
from paradev.graph.graph import Graph
from paradev.graph.tracing.recording import Arguments
from paradev.status import InvalidArgumentError

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Owner = TypeVar("Owner")


@overload
def function(
    python: Callable[P, R], /, *, name: str | None = None, device: Device | None = None
) -> Function[P, R]: ...
@overload
def function(
    *, name: str | None = None, device: Device | None = None
) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def function(
    python: Callable[P, R] | None = None,
    /,
    *,
    name: str | None = None,
    device: Device | None = None,
) -> object:
    """Has the decorated function or method run as a graph, which is one op on each rank.

    Its Python code runs only when it is traced: once for each combination of its arguments'
    nesting, dtypes and Python values, of their shapes if it reads one, and again when a variable
    that it reads has changed. So pass what changes in each call as a tensor or a numpy value.

    `name` names it in errors, statistics and exports. `device` says where it runs, which is
    otherwise the device of its tensors, or the only open one.

    ```python
    @paradev.function
    def total(x, scale):
        return device.all_reduce(np.sum(x * scale))


    x = device.tensor([1.0, 2.0])
    assert total(x, np.float64(2)).item() == 6 * device.size
    assert total(x, np.float64(3)).item() == 9 * device.size  # with no new trace
    ```
    """
    if not isinstance(name, str | None):
        raise InvalidArgumentError(f"a function's name must be a string, not {name!r}")
    context = None if device is None else context_of(device)
    if python is None:
        return functools.partial(function, name=name, device=device)
    if not callable(python):
        raise InvalidArgumentError(f"paradev.function takes a function, not {python!r:.80}")
    name = name or str(getattr(python, "__name__", type(python).__name__))
    return Function(python, name, context)


class Function(Traced, Generic[P, R]):
    """This is what `paradev.function` gives. It is called like the function, from any thread.

    Called inside another trace, it becomes part of that one's graph.

    ```python
    double = paradev.function(lambda x: x + x, name="double")
    x = device.tensor(1.0)
    assert double(x).item() == 2
    assert [node.op for node in double.graph(x).nodes] == ["placeholder", "add"]
    ```
    """

    def __init__(
        self, python: Callable[P, R], name: str, context: Dispatcher | None = None
    ) -> None:
        functools.update_wrapper(self, python, updated=())
        super().__init__(python, name)
        self._context = context

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._call(args, kwargs, self._context)
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Function[Concatenate[Owner, Rest], R], instance: Owner, owner: type | None = None
    ) -> _Method[Rest, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        return Function, (self._python, self.name)

    def __repr__(self) -> str:
        return f"<paradev.function {self.name}>"

    def graph(self, /, *args: P.args, **kwargs: P.kwargs) -> Graph:
        """Traces the function for these arguments, and gives its graph. Nothing runs."""
        return self._graph(self._python, args, kwargs)

    def _graph(
        self, python: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Graph:
        return Graph._traced(python, self.name, Arguments(self._label, args, kwargs, self._context))


class _Method(Generic[P, R]):
    """This is a `Function` that is bound to an instance."""

    def __init__(self, function: Function[..., R], instance: object) -> None:
        self._function, self._instance = function, instance
        self.__wrapped__ = types.MethodType(function._python, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(self._instance, *args, **kwargs)

    def graph(self, /, *args: P.args, **kwargs: P.kwargs) -> Graph:
        return self._function._graph(self.__wrapped__, args, kwargs)
