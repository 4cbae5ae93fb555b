"""`paradev.function`: traces a Python function once for each signature, and runs it as one op."""

from __future__ import annotations

import functools
import logging
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, overload

from paradev.collectives.call import Call
from paradev.core.dispatch import Dispatcher
from paradev.core.interpreters import active
from paradev.executor.context import Context
from paradev.graph.graph import Graph, context_of
from paradev.graph.traces import Trace, Traces, record
from paradev.graph.tracing.recording import Arguments
from paradev.graph.tracing.tracer import Tracer
from paradev.ops.registry import Op
from paradev.status import InvalidArgumentError

if TYPE_CHECKING:
    from paradev.parallel_device import ParallelDevice

_SUSPICIOUS_COUNT = 32
_SUSPICIOUS_COST = 50_000  # A few milliseconds.


@overload
def function(
    python: Callable[..., Any], /, *, name: str | None = None, device: ParallelDevice | None = None
) -> Function: ...


@overload
def function(
    *, name: str | None = None, device: ParallelDevice | None = None
) -> Callable[[Callable[..., Any]], Function]: ...


def function(python: Any = None, /, *, name: Any = None, device: Any = None) -> Any:
    """Has the decorated function run as a graph, which is one op on each rank.

    Its Python code runs only when it is traced: once for each combination of its arguments'
    nesting, dtypes and Python values, and of their shapes if it reads one. `device` says where it
    runs when no argument is a tensor.
    """
    if not isinstance(name, str | None):
        raise InvalidArgumentError(f"a function's name must be a string, not {name!r}")
    context = None if device is None else context_of(device)
    if python is None:
        return functools.partial(function, name=name, device=device)
    if not callable(python):
        raise InvalidArgumentError(f"paradev.function takes a function, not {python!r:.80}")
    return Function(python, name or getattr(python, "__name__", type(python).__name__), context)


class Function:
    """What `paradev.function` gives."""

    def __init__(
        self, python: Callable[..., Any], name: str, context: Dispatcher | None = None
    ) -> None:
        functools.update_wrapper(self, python, updated=())
        self.name = name
        self._python, self._context = python, context
        self._label = Op(name, python, None)
        self._has_collectives = False
        self._warnings: set[str] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, self._context)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        return Function, (self._python, self.name)

    def __repr__(self) -> str:
        return f"<paradev.function {self.name}>"

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        """Traces for these arguments, and runs nothing."""
        return self._graph(self._python, args, kwargs)

    def _graph(self, python: Callable[..., Any], args: Any, kwargs: Any) -> Graph:
        arguments = Arguments(self._label, args, kwargs, self._context)
        tracer = Tracer(arguments.context, self.name, list(arguments.tensors))
        return Graph._of_call(tracer, arguments, record(python, arguments, tracer))

    def _call(self, args: Any, kwargs: Any, context: Dispatcher | None) -> Any:
        if active.tracer:
            return self._python(*args, **kwargs)
        arguments = Arguments(self._label, args, kwargs, context)
        context = arguments.context
        traces = context.traces.get(self)
        if traces is None:
            context.check_open()
            traces = context.traces.setdefault(self, Traces())
        try:
            trace = traces.find(arguments) or self._trace(arguments, traces)
        except Exception as error:
            self._fail(context, error)
        return trace.call(arguments.tensors)

    def _trace(self, arguments: Arguments, traces: Traces) -> Trace:
        changed = traces.what_changed(arguments) if traces.made + 1 == _SUSPICIOUS_COUNT else ""
        trace = traces.add(arguments, Trace(self._python, self.name, arguments))
        self._has_collectives |= trace.compiled.communicates
        if trace.unknowable:
            self._warn_once(
                f"reads {trace.unknowable}, so it is traced again at every call. Read that "
                "outside, and pass the value as a tensor or a numpy value."
            )
        elif traces.made == _SUSPICIOUS_COUNT:
            self._warn_once(
                f"has been traced {traces.made} times{changed and f', now since {changed} changed'}"
                ". Each new Python value among its arguments, and each change of a variable that "
                "it reads, costs a trace. Pass what changes as a tensor or a numpy value."
            )
        if trace.guards.cost > _SUSPICIOUS_COST:
            self._warn_once(
                "reads large values from outside, which every call checks for changes. The largest "
                f"is {trace.guards.costliest().name}. Make it a tensor, a tuple or a "
                "read-only array."
            )
        return trace

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            logging.getLogger("paradev").warning("paradev: %s %s", self.name, text)

    def _fail(self, context: Dispatcher, error: Exception) -> NoReturn:
        """Peers that needed no new trace may already be waiting inside the op."""

        def body(call: Call) -> NoReturn:
            raise error

        if self._has_collectives and isinstance(context, Context):
            context.blocking(self.name, body)
        cause = error.__cause__, error.__suppress_context__
        try:
            context.reject(self.name, error)
        finally:
            error.__cause__, error.__suppress_context__ = cause


class _Method:
    def __init__(self, function: Function, instance: Any) -> None:
        self._function, self._instance = function, instance
        self.__wrapped__ = types.MethodType(function._python, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        return self._function._graph(self.__wrapped__, args, kwargs)
