"""Warns when a variable has changed of which the workers' kernel has an older copy.

Sending the kernel again would be no cure: it would wipe what the kernel keeps on the workers.
"""

from __future__ import annotations

import logging
import weakref

from paradev.graph.runtime.kernel import GraphKernel
from paradev.graph.tracing.captures import guards_of_copies
from paradev.graph.tracing.guards import Guards
from paradev.ops import kernels
from paradev.ops.registry import Op

_DEAREST_GUARD = 2000  # About 1 MiB. Each use of the op pays for it.


class SentKernels:
    def __init__(self) -> None:
        self._guards: weakref.WeakKeyDictionary[Op, Guards] = weakref.WeakKeyDictionary()

    def check(self, op: Op) -> None:
        if op not in self._guards:
            ops = op.kernel.ops() if isinstance(op.kernel, GraphKernel) else {op}
            own = [k.function for each in ops if each.is_users for k in kernels.all_of(each)]
            found = guards_of_copies(own)
            self._guards[op] = Guards(guard for guard in found if guard.cost < _DEAREST_GUARD)
        elif not self._guards[op].hold() and (broken := self._guards[op].first_broken()):
            self._guards[op] = Guards([])
            logging.getLogger("paradev").warning(
                "paradev: %s has changed since the op %s was sent to the workers, which go on with "
                "the old value. Pass it as an input or an attribute.",
                *(broken.name, op.name),
            )
