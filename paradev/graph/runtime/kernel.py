"""The kernel of a graph's op: all that travels to a worker, and what it does there."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from paradev.executor.context import Context
from paradev.executor.tasks import KernelContext
from paradev.graph import fusion
from paradev.graph.dispatched import DispatchedProgram, keeps_numpys_kernels
from paradev.graph.ir import Body
from paradev.graph.runtime import xla
from paradev.graph.runtime.program import Program
from paradev.ops import kernels
from paradev.ops.device_types import DeviceType
from paradev.ops.registry import Op


class GraphKernel:
    takes_buffers = True

    def __init__(self, bodies: Sequence[Body], fuses: bool, is_common: bool, jit: bool) -> None:
        """There is one body, or one for each rank. `is_common` if all are known to run the same."""
        self._arguments = bodies, fuses, is_common, jit
        self._bodies, self._fuses, self._is_common, self._jit = self._arguments
        self._programs: dict[tuple[int, bool, int], Program] = {}
        self._plans: dict[int, bytes] = {}
        self._has_candidates = fusion.has_candidates(bodies[0])

    def __reduce__(self) -> Any:
        return GraphKernel, self._arguments

    def __call__(self, *given: Any) -> Any:
        """The first argument is a `KernelContext`, if the graph needs one."""
        context, place, is_fused = None, 0, False
        if given and type(given[0]) is KernelContext:
            context, place = given[0].device._context, given[0].rank % len(self._bodies)
            given, is_fused = given[1:], self._has_candidates and self._fuse_alike(context, place)
        results = self.program(place, is_fused, context.target.plugin if context else None)(
            context, given
        )
        return results[0] if len(results) == 1 else results

    def ops(self) -> set[Op]:
        return {node._op for body in self._bodies for node in body.nodes}

    def program(
        self, place: int = 0, is_fused: bool = False, plugin: DeviceType | None = None
    ) -> Program:
        if (key := (place, is_fused, kernels.version)) not in self._programs:
            body = self._body(place, is_fused)
            jit = self._jit and not plugin and keeps_numpys_kernels(body)
            self._programs[key] = DispatchedProgram(xla.outline(body) if jit else body, plugin)
        return self._programs[key]

    def _body(self, place: int, is_fused: bool) -> Body:
        return fusion.fuse_all_reduces(self._bodies[place]) if is_fused else self._bodies[place]

    def _fuse_alike(self, context: Context, place: int) -> bool:
        if self._is_common:
            return self._fuses
        if place not in self._plans:
            self._plans[place] = pickle.dumps(fusion.plan(self._body(place, self._fuses)))
        plans = context.blocking("fusion", lambda call: call.share_bytes(self._plans[place]))
        return self._fuses and all(plan == plans[0] for plan in plans)


class DtypeRule:
    def __init__(self, dtypes: Sequence[Any]) -> None:
        self._dtypes = list(dtypes)

    def __call__(self, *inputs: Any) -> list[Any]:
        return self._dtypes
