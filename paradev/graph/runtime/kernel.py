"""The kernel of a graph's op: all that travels to a worker, and what it does there."""

from __future__ import annotations

import importlib.util
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paradev.executor.context import Context
from paradev.executor.invocation import KernelContext
from paradev.graph import passes
from paradev.graph.ir import Body, ValueType
from paradev.graph.runtime.program import Program
from paradev.ops import kernels
from paradev.ops.device_types import DeviceType
from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError


class GraphKernel:
    """This kernel runs a rank's body, and makes its program when that is first needed.

    There is one body, or one for each rank. `is_common` says that all ranks are known to run the
    same. It has no lock: two threads may make the same program, and either will do.
    """

    takes_buffers = True

    def __init__(self, bodies: Sequence[Body], fuses: bool, is_common: bool, jit: bool) -> None:
        self._bodies, self._fuses, self._is_common, self._jit = bodies, fuses, is_common, jit
        self._programs: dict[tuple[int, bool, int], Program] = {}
        self._plans: dict[int, bytes] = {}
        self._may_fuse = passes.may_fuse(bodies[0])

    def __reduce__(self) -> tuple[object, ...]:
        return GraphKernel, (self._bodies, self._fuses, self._is_common, self._jit)

    def __call__(self, *given: Any) -> object:
        """Runs the graph. The first argument is a `KernelContext`, if the graph needs one."""
        context, place, is_fused = None, 0, False
        if given and type(given[0]) is KernelContext:
            context, place = given[0].device._context, given[0].rank % len(self._bodies)
            given, is_fused = given[1:], self._may_fuse and self._fuse_alike(context, place)
        program = self.program(place, is_fused, context.target.plugin if context else None)
        results = program(context, given)
        return results[0] if len(results) == 1 else results

    def ops(self) -> set[Op]:
        return {node._op for body in self._bodies for node in body.nodes}

    def program(
        self, place: int = 0, is_fused: bool = False, plugin: DeviceType | None = None
    ) -> Program:
        if (key := (place, is_fused, kernels.version)) not in self._programs:
            body = self._body(place, is_fused)
            if self._jit and not plugin and _keeps_numpys_kernels(body):
                check_jax_installed()
                from paradev.graph.runtime import xla  # It imports JAX.

                body = xla.outline(body)
            self._programs[key] = Program(body, plugin)
        return self._programs[key]

    def _body(self, place: int, is_fused: bool) -> Body:
        return passes.fuse_all_reduces(self._bodies[place]) if is_fused else self._bodies[place]

    def _fuse_alike(self, context: Context, place: int) -> bool:
        """Says whether all ranks would fuse the same all-reduces, which takes an exchange.

        Ranks issue the same collectives, but the ops between them may differ, and with those what
        can be fused.
        """
        if self._is_common:
            return self._fuses
        if place not in self._plans:
            self._plans[place] = pickle.dumps(passes.fusion_plan(self._body(place, self._fuses)))
        plans = context.blocking("fusion", lambda call: call.share_bytes(self._plans[place]))
        return self._fuses and all(plan == plans[0] for plan in plans)


@dataclass(frozen=True, eq=False)
class DtypeRule:
    """This gives the dtypes of a graph's outputs. Unlike a closure, it can be pickled."""

    dtypes: list[ValueType]

    def __call__(self, *inputs: object) -> list[ValueType]:
        return self.dtypes


def _keeps_numpys_kernels(body: Body) -> bool:
    return not any(node._op.is_builtin and kernels.has_choice(node._op) for node in body.nodes)


def check_jax_installed() -> None:
    if importlib.util.find_spec("jax") is None:
        raise FailedPreconditionError(
            "global_jit_level asks for XLA, which needs JAX. Run `pip install 'paradev[xla]'`, or "
            "turn the level OFF."
        )
