"""Compiles the stretches of a graph between its collectives with XLA, through JAX.

numpy stays the judge of what is valid. The first run on each set of shapes goes through numpy too,
which raises whatever the shapes call for. Ops that can fail on values are not translated at all.
"""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from paradev.graph import primitives
from paradev.graph.ir import Body, Node, sources
from paradev.graph.runtime.program import Program
from paradev.ops.registry import Op
from paradev.status import FailedPreconditionError

_SHORTEST_STRETCH = 2


def check_installed() -> None:
    if importlib.util.find_spec("jax") is None:
        raise FailedPreconditionError(
            "global_jit_level asks for XLA, which needs JAX. Run `pip install 'paradev[xla]'`, or "
            "turn the level OFF."
        )


def outline(body: Body) -> Body:
    """The body with one node in place of each stretch."""
    check_installed()
    from paradev.graph.translations import can_translate

    dtypes = {n: d for node in body.nodes for n, d in zip(node.outputs, node.dtypes, strict=True)}
    given = (primitives.placeholder, primitives.constant)
    nodes = [node for node in body.nodes if node._op in given]
    runs: list[tuple[bool, list[Node]]] = []
    for node in body.nodes:
        if node._op not in given:
            is_taken = can_translate(node, dtypes)
            if not runs or runs[-1][0] != is_taken:
                runs.append((is_taken, []))
            runs[-1][1].append(node)
    last_runs = {x: at for at, (_, run) in enumerate(runs) for node in run for x in sources(node)}
    last_runs.update(dict.fromkeys(body.outputs, len(runs)))
    for at, (is_taken, run) in enumerate(runs):
        made = dict.fromkeys(name for node in run for name in node.outputs)
        outputs = tuple(name for name in made if last_runs.get(name, at) > at)
        if not is_taken or len(made) < _SHORTEST_STRETCH or not outputs:
            nodes += run
            continue
        inputs = tuple(dict.fromkeys(x for node in run for x in sources(node) if x not in made))
        stretch = Stretch(Body(run, {name: i for i, name in enumerate(inputs)}, outputs))
        op = Op("xla", stretch, None, len(outputs))
        nodes.append(Node("", op, inputs, {}, outputs, tuple(dtypes[name] for name in outputs)))
    return Body(nodes, body.inputs, body.outputs)


class Stretch:
    def __init__(self, body: Body) -> None:
        import jax

        self._body, self._in_numpy = body, Program(body)
        self._executables: dict[tuple[Any, ...], Any] = {}
        self._cpu = jax.devices("cpu")[0]
        self._jax = jax

    def __call__(self, *arrays: Any) -> Any:
        shapes = tuple([array.shape for array in arrays])
        # These settings hold for this thread and this block alone.
        with self._jax.enable_x64(True), self._jax.default_device(self._cpu):
            if shapes not in self._executables:
                self._executables[shapes] = self._compile(arrays, self._in_numpy(None, arrays))
            executable = self._executables[shapes]
            results = executable(*arrays) if executable else self._in_numpy(None, arrays)
        return results[0] if len(results) == 1 else results

    def _compile(self, arrays: Sequence[Any], expected: Sequence[Any]) -> Any:
        """None if JAX cannot take the stretch on these shapes."""
        from paradev.graph.translations import evaluate

        jax, forms = self._jax, [(array.shape, array.dtype) for array in expected]
        try:
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                lowered = jax.jit(lambda *xs: evaluate(self._body, xs)).lower(*arrays)
            if [(info.shape, np.dtype(info.dtype)) for info in lowered.out_info] != forms:
                raise ValueError("its results have other shapes than numpy's")
            return lowered.compile()
        except (TypeError, ValueError, IndexError, OverflowError, NotImplementedError) as error:
            first = self._body.nodes[0]
            message = "paradev: the stretch from %r (%s) stays in numpy: %s"
            logging.getLogger("paradev").info(message, first.name, first.site, error)
            return None
