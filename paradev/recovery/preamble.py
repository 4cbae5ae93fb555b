"""The collectives before the first loop, which a spare makes later and alone.

Rank 0 sends the spares its result of each. A spare takes that result where it does not depend on
the number of ranks. It keeps its own for the others, since it may go on to divide by a
`device.size` of 1, and warns if the two differ.
"""

from __future__ import annotations

import contextlib
import logging
from collections import defaultdict, deque
from typing import Any, NamedTuple

import xxhash

from paradev.collectives.call import Call
from paradev.collectives.group import Group
from paradev.collectives.pairs import copy_into
from paradev.process.frames import call_site
from paradev.status import InvalidArgumentError
from paradev.values import parcels
from paradev.values.arrays import Bytes
from paradev.values.leaves import Wrap

# These bound what a sleeping spare holds, also for a script that never begins a loop.
_MOST_CALLS = 1000
_MOST_BYTES = 64 << 20

_SPLITS = ("split", "job")


class _Result(NamedTuple):
    """Its body is the sealed value, if the spare is to take it."""

    label: str
    digest: str
    manifest_start: int


class Preamble:
    def __init__(self, group: Group, wrap: Wrap, spares: list[int]) -> None:
        self._group, self._wrap, self._spares = group, wrap, spares
        self._calls = self._bytes = 0
        self._results: defaultdict[str, deque[tuple[_Result, Bytes | None]]] = defaultdict(deque)
        self._differing: list[str] = []
        if group.hub.own in spares:
            group.handle(_Result, self._file)
            group.spectator = self._follow
        elif spares and group.rank == 0:
            group.spectator = self._forward

    def end(self) -> None:
        self._group.spectator = None
        missed = [label for label, results in self._results.items() if results]
        labels, self._differing = dict.fromkeys(self._differing + missed), []
        self._results.clear()
        if labels and self._group.hub.own == self._spares[0]:
            logging.getLogger("paradev").warning(
                "paradev: a spare runs the script alone up to its first steps, and so does not "
                "get the members' result of %s. If it joins, steps that use such a result go "
                "wrong. Put the value in the State, and split devices inside the step.",
                ", ".join(list(labels)[:5]),
            )

    def _forward(self, call: Call, value: Any) -> Any:
        if value is None:
            return None
        result, body = _describe(call, value)
        is_sent = body is not None and _is_same_on_any_size(call)
        if body is not None and is_sent:
            self._bytes += len(body)
        for peer in self._spares:
            self._group.tell(peer, result, body if is_sent and self._bytes <= _MOST_BYTES else None)
        self._calls += 1
        if self._calls == _MOST_CALLS:
            self._group.spectator = None
        return value

    def _file(self, peer: int, result: _Result, body: Bytes | None) -> None:
        self._results[result.label].append((result, body))
        self._calls += 1

    def _follow(self, call: Call, value: Any) -> Any:
        label = _label(call)
        if not self._results[label]:
            if value is not None and self._calls == _MOST_CALLS:
                self._differing.append(label)
            return value
        theirs, body = self._results[label].popleft()
        if body is None:
            if call.kind in _SPLITS or _describe(call, value)[0] != theirs:
                self._differing.append(label)
            return value
        taken = parcels.unseal(body, theirs.manifest_start, self._wrap)
        if call.kind == "all_reduce":
            with contextlib.suppress(InvalidArgumentError):  # Then the value was not `out`.
                copy_into(value, taken)
                return value
        return taken


def _label(call: Call) -> str:
    return f"{call.kind} at {call.site or call_site()}"


def _describe(call: Call, value: Any) -> tuple[_Result, Bytes | None]:
    if call.kind in _SPLITS:
        return _Result(_label(call), "", 0), None
    body, manifest_start = parcels.seal(value)
    return _Result(_label(call), xxhash.xxh3_128_hexdigest(body.data), manifest_start), body


def _is_same_on_any_size(call: Call) -> bool:
    if call.kind == "all_reduce":
        return call.op not in ("sum", "prod")
    return call.kind in ("broadcast", "mirror")
