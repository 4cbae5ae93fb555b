"""Where torch's objects stood when a State began its steps.

Every process of a job, and of its resumptions, makes these objects itself, and the user's code and
their optimisers refer to them. So saved contents go into the object that *began* in the same place,
wherever the steps have moved it since.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from paradev.recovery import foreign, traits
from paradev.recovery.notices import KeyPath


class Origins:
    def __init__(self, objects: dict[KeyPath, Any]) -> None:
        kept = {path: live for path, live in objects.items() if foreign.has_identity(live)}
        parts = {(*at, "<part>", name): x for at, live in kept.items() for name, x in _parts(live)}
        self.objects = kept | parts
        self._paths = {id(live): path for path, live in reversed(self.objects.items())}
        self._hashes = {id(live): traits.hashes(traits.of(live)) for live in kept.values()}

    def path_of(self, live: Any) -> KeyPath | None:
        """None for one that a step made."""
        return self._paths.get(id(live))

    def changes_of(self, live: Any) -> traits.Changes:
        if id(live) in self._paths and id(live) not in self._hashes:
            return {}  # Its module has them.
        return traits.changes(self._hashes.get(id(live), {}), traits.of(live))


def _parts(live: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(live, sys.modules["torch"].nn.Module):
        yield from live.named_modules()
        yield from live.named_parameters()
