"""One process's share of a checkpoint with blocks: the parts that it writes, and what it reads.

The blocks are hashed before anything is written, so the whole manifest is known from the start.
It is written as a draft, beside the parts. Whoever finishes and finds every file there gives the
draft its real name. So no process waits for another, and a save that lost one never counts.

A block counts as unchanged if its checksum is in the last manifest. That needs no memory of who
wrote it, so it holds across resumes and deals.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from paradev.checkpoints.file_format import DamagedFileError, EncodedSnapshot, write_checkpoint
from paradev.checkpoints.folders import Folder, storage_errors
from paradev.checkpoints.records import Record, Stored, is_intact, read_record
from paradev.checkpoints.tables import CLAIM, DRAFT, MANIFEST, Place, SaveId, Table, parse_name
from paradev.status import FailedPreconditionError, ResourceExhaustedError, StatusError

BlockId = tuple[str, Hashable]
"""A field's name and a key."""

T = TypeVar("T")

# A part is deleted whole, so several small ones waste less room than one large one. But each costs
# a sync or a request. This is roughly their number in a save, where there are fewer ranks.
_PARTS_IN_A_SAVE = 32
_LEAST_PART_BYTES = 2**18
# The blocks that are left in a part move out once it is this many times their size.
_MOST_WASTE = 4


class MissingPartError(DamagedFileError):
    """This process does not find a part. The message is its name."""


@dataclass(frozen=True)
class Closing:
    """What any process needs to finish a save."""

    save: SaveId
    needed: dict[str, int]
    """The draft and the parts, with their sizes."""
    known: set[SaveId]
    """The saves that had files in the folder when this one was planned."""
    surplus: list[str]
    """The files to delete afterwards, in order."""


@dataclass(frozen=True)
class Share:
    """Where this process's blocks lie in a save, and the records of each part that it writes."""

    places: dict[BlockId, Place]
    new_parts: dict[str, list[Record]]


class PartStore:
    """The parts in one folder. `write` may run on another thread, and keeps no state."""

    def __init__(self, folder: Folder, order: Callable[[SaveId], tuple[int, ...]] = tuple) -> None:
        self._folder, self._order = folder, order
        self._trusted: set[Place] = set()
        """The places that this process has lately written or verified."""

    def read(self, field: str, places: dict[Hashable, Place]) -> Iterator[tuple[Any, Stored]]:
        """Yields each key and its block, or raises DamagedFileError."""
        self._trusted.difference_update(places.values())
        with storage_errors(f"load a checkpoint from {self._folder.location}", DamagedFileError):
            for part, held in _by_part(places).items():
                try:
                    with self._folder.open(part, cached=True, follows_links=False) as file:
                        for key, place in held:
                            yield key, read_record(file, place, f"state.{field}[{key!r}]")
                except FileNotFoundError:
                    raise MissingPartError(part) from None
        self._trusted.update(places.values())

    def sees(self, save: SaveId) -> bool:
        """Says whether the claim that another process has made is in this one's folder."""
        with storage_errors(f"save step {save.step} in {self._folder.location}"):
            try:
                self._folder.make()  # NFS may remember that the folder was not there.
                self._folder.open(save.file(CLAIM), cached=False).close()
            except FileNotFoundError:
                return False
        return True

    def arrange(
        self, records: dict[BlockId, Record], last: Table, save: SaveId, rank: int, ranks: int
    ) -> Share:
        """Leaves the unchanged blocks where `last` has them, and packs the others into parts."""
        with storage_errors(f"save step {save.step} in {self._folder.location}"):
            unchanged = self._unchanged(records, last)
        used = last.used_bytes()
        places: dict[BlockId, Place] = {}
        # Blocks that last are kept apart from those that change, so that they move only once.
        groups: defaultdict[tuple[str, bool], list[BlockId]] = defaultdict(list)
        for block in records:
            old = unchanged.get(block)
            if old and last.parts[old.part] <= max(_MOST_WASTE * used[old.part], _LEAST_PART_BYTES):
                places[block] = old
            else:
                groups[block[0], old is None].append(block)
        total = sum(records[block].size for group in groups.values() for block in group)
        enough = max(total * ranks // _PARTS_IN_A_SAVE, _LEAST_PART_BYTES)
        new_parts: dict[str, list[Record]] = {}
        for group in groups.values():
            offset = enough
            for block in group:
                if offset >= enough:
                    part, offset = save.part(rank, len(new_parts)), 0
                record = records[block]
                new_parts.setdefault(part, []).append(record)
                places[block] = Place(part, offset, record.size, record.checksum)
                offset += record.size
        self._trusted = set(places.values())
        return Share(places, new_parts)

    def _unchanged(self, records: dict[BlockId, Record], last: Table) -> dict[BlockId, Place]:
        found = {}
        for (field, key), record in records.items():
            place = last.fields[field].places.get(key) if field in last.fields else None
            if place and (place.size, place.checksum) == (record.size, record.checksum):
                found[field, key] = place
        # Damage to a block that nobody has read would pass to every later checkpoint.
        doubtful = {block: place for block, place in found.items() if place not in self._trusted}
        for part, held in _by_part(doubtful).items():
            with (
                suppress(FileNotFoundError),
                self._folder.open(part, cached=False, follows_links=False) as file,
            ):
                self._trusted.update(place for _, place in held if is_intact(file, place))
        return {block: place for block, place in found.items() if place in self._trusted}

    def write(self, share: Share, draft: EncodedSnapshot | None, closing: Closing) -> None:
        """Makes this share durable, and the checkpoint too if no other share is missing."""
        folder, save = self._folder, closing.save
        try:
            with storage_errors(f"save step {save.step} in {folder.location}"):
                for name in share.new_parts:
                    with folder.create(name, tidies=False) as file:
                        for chunk in _chunks(share.new_parts[name]):
                            file.write(chunk)
                if draft:
                    with folder.create(save.file(DRAFT), tidies=False) as file:
                        write_checkpoint(file, draft)
        except ResourceExhaustedError:
            self.withdraw(save)
            raise
        if draft or share.new_parts:
            self.publish(closing)

    def withdraw(self, save: SaveId) -> None:
        """Removes what it can of a save that has failed. The next one removes the rest."""
        with suppress(OSError):
            # A write can fail after its file has appeared, and another rank may then publish.
            remove_all(self._folder, [save.file(DRAFT)])
            names = self._folder.sizes()
            if save.file(MANIFEST) not in names:
                remove_all(self._folder, [name for name in names if name.startswith(save.file(""))])

    def publish(self, closing: Closing) -> None:
        """Makes the checkpoint count if all its files are there, and then prunes."""
        folder, save = self._folder, closing.save
        with storage_errors(f"save step {save.step} in {folder.location}"):
            try:
                if not closing.needed.items() <= folder.sizes().items():
                    return
                folder.rename(save.file(DRAFT), save.file(MANIFEST))
            except FileNotFoundError:  # Another rank was quicker.
                return
        try:
            with storage_errors(f"prune the checkpoints in {folder.location}"):
                # A save that began meanwhile may be using what this one would delete. One that
                # begins from now on finds this manifest, and builds on that.
                is_alone = saves_in(folder.sizes()) <= closing.known
                remove_all(folder, [*(closing.surplus if is_alone else ()), save.file(CLAIM)])
        except StatusError as error:
            logging.getLogger("paradev").warning("saved step %d, but %s", save.step, error)

    def confirm(self, closing: Closing) -> None:
        """Once every share is written, raises unless this checkpoint or a later one counts."""
        self.publish(closing)  # On NFS, the last two ranks may each miss the other's part.
        folder, save = self._folder, closing.save
        with storage_errors(f"save step {save.step} in {folder.location}"):
            sizes = folder.sizes()
        if all(self._order(each) < self._order(save) for each in saves_in(sizes, MANIFEST)):
            missing = next((name for name in closing.needed if name not in sizes), "a file")
            raise FailedPreconditionError(
                f"cannot save step {save.step} in {folder.location}: {missing} was written, but "
                "is not there. Every host must share the folder, and no other job may use it."
            )


def saves_in(names: Iterable[str], ending: str | None = None) -> set[SaveId]:
    """Gives the saves that have a file among `names`, or one with this ending."""
    return {save for save, end in filter(None, map(parse_name, names)) if ending in (None, end)}


def remove_all(folder: Folder, names: Iterable[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError):
            folder.remove(name)


def _chunks(records: list[Record]) -> Iterator[memoryview]:
    for record in records:
        yield from record.chunks()


def _by_part(places: dict[T, Place]) -> dict[str, list[tuple[T, Place]]]:
    """Groups places by part, in the order of their bytes."""
    groups: dict[str, list[tuple[T, Place]]] = {}
    for block, place in sorted(places.items(), key=lambda item: item[1]):
        groups.setdefault(place.part, []).append((block, place))
    return groups
