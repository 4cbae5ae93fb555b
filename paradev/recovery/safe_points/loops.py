"""Which files of the vault are a loop's, and how long those of a finished loop stay.

A restart runs the script from its top. Each loop that had finished then resumes from its last safe
point and takes no step, so the code between the loops sees what it saw before.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter, deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

from paradev.checkpoints import digest
from paradev.collectives.membership.agenda import Stamp
from paradev.executor.context import Context
from paradev.process import launch, memory
from paradev.process.ids import Member
from paradev.process.vault import Vault
from paradev.recovery.safe_points.protocol import Sighting
from paradev.recovery.safe_points.shelf import Shelf
from paradev.recovery.state import StateStore

# The finished loops of a host take no more than this. The oldest beyond it are run again.
_MOST_FILES, _MOST_MEMORY = 512, 0.1


class _Finished(NamedTuple):
    loop: str
    file: str
    held_bytes: int


class _History:
    """The loops of one process."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        """How many have begun, by device."""
        self.finished: deque[_Finished] = deque()


_histories: weakref.WeakKeyDictionary[Vault, _History] = weakref.WeakKeyDictionary()


class LoopFiles:
    """One loop's files on this rank's host, of which this rank writes one."""

    def __init__(self, context: Context, store: StateStore, vault: Vault) -> None:
        self._vault, self._history = vault, _histories.setdefault(vault, _History())
        device = _name_of(context)
        self._history.counts[device] += 1
        self._folder = f"loop {self._history.counts[device]} of {device}/"
        self._file = f"{self._folder}{context.device.member}"
        self._own: Shelf | None = None
        folder = store.checkpoints and store.checkpoints.location
        blocks = [field.terms for field in store.blocks.values()]
        facts = folder, store.seed, sorted(store.fields), sorted(store.per_rank), blocks
        self.loop = self._folder + digest(facts)
        """Names the loop in every launch. Another that takes its place in the script differs."""

    @property
    def is_forgotten(self) -> bool:
        """Whether it finished in an earlier launch, and its files had to make room."""
        return bool(self._vault.progress(f"{self.loop} forgotten").reached)

    def own(self) -> Shelf:
        if self._own is None:
            descriptor = self._vault.open(self._file, create=True)
            assert descriptor is not None
            self._own = Shelf(descriptor)
        return self._own

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Shelf]:
        descriptor = self._vault.open(name)
        assert descriptor is not None, "a file goes only when a later safe point counts"
        with contextlib.closing(Shelf(descriptor)) as shelf:
            yield shelf

    def sightings(self) -> list[Sighting]:
        found = []
        for name in self.others_than(()):
            with self.reading(name) as shelf:
                found += shelf.sightings(name)
        return found

    def others_than(self, members: Collection[Member]) -> list[str]:
        """Lists the loop's files on this host, but for those that these members write."""
        theirs = {f"{self._folder}{member}" for member in members}
        names = self._vault.names()
        return [name for name in names if name.startswith(self._folder) and name not in theirs]

    def remove_outdated(self, names: list[str], ranks_on_host: int) -> None:
        """Removes these files, and this rank's of the finished loops that must make room."""
        vault, finished = self._vault, self._history.finished
        may_restart = vault.is_elastic or launch.restarts() > 0
        most_bytes = _MOST_MEMORY * memory.total_bytes() / ranks_on_host if finished else 0
        with contextlib.suppress(OSError):  # Without the vault's holder, the job is being ended.
            for name in names:
                vault.remove(name)
            while finished and not (
                may_restart
                and len(finished) * ranks_on_host <= _MOST_FILES
                and sum(each.held_bytes for each in finished) <= most_bytes
            ):
                oldest = finished.popleft()
                vault.progress(f"{oldest.loop} forgotten").note(1)
                vault.remove(oldest.file)

    def close(self, last: Stamp | None) -> None:
        """Ends the loop's writing. If it is known to have a `last` safe point, only that stays."""
        if shelf := self._own:
            self._own = None
            with contextlib.closing(shelf):
                if last:
                    shelf.trim(last)
                self._history.finished.append(_Finished(self.loop, self._file, shelf.held_bytes))


def _name_of(context: Context) -> str:
    """Names a device alike in every launch. One that has only some ranks is known by those."""
    hub, messenger = context.group.hub, context.group.messenger
    if context.parent is None and (not hub.wire or hub.wire.is_world):
        return "the job"
    return digest(sorted(map(messenger.member_of, messenger.addresses)))
