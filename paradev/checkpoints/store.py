"""A folder of checkpoints: which file to load, and which to delete.

No name is used twice: it holds the step and a stamp that rises with each save. So a cache is
never stale, a save replaces nobody's file, and what was learned about a file stays true. A file
is deleted only in favour of whole ones that sort after it, so jobs that share a folder need no
lock to leave the newest whole checkpoint alone.

A whole file may still be *short*: saved after a member was lost, and so without its `per_rank`
values. The newest file that is not short is always kept.

A checkpoint with blocks is a manifest, which is such a file, and the parts that it names. Later
manifests may name them too, so a save that is under way must be visible to those who delete. It
therefore makes a *claim* before it looks for a manifest to build on. See also `parts.py`.

The saves of one name, such as "best", have a subfolder, which the others' pruning never enters.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple
from urllib.parse import quote

from paradev.checkpoints.codec import NewerFormatError
from paradev.checkpoints.file_format import (
    CheckpointReader,
    DamagedFileError,
    EncodedSnapshot,
    ForeignFileError,
    Snapshot,
    encode_snapshot,
    file_size,
    write_checkpoint,
)
from paradev.checkpoints.folders import Folder, folder_at, storage_errors
from paradev.checkpoints.parts import Closing, PartStore, remove_all, saves_in
from paradev.checkpoints.tables import CLAIM, DRAFT, MANIFEST, SaveId, Table, parse_name
from paradev.status import DataLossError, FailedPreconditionError, InvalidArgumentError, StatusError

_log = logging.getLogger("paradev")

_LOAD_ATTEMPTS = 100
_LONGEST_NAME = 240  # With its prefix, it fits the 255 bytes of a file's name.


class _File(NamedTuple):
    step: int
    stamp: int
    name: str
    size: int


class CheckpointStore:
    """The checkpoints at a path or an fsspec URL.

    It remembers what it learns of each file, and has no lock. Use it from one thread at a time.
    """

    def __init__(self, location: str | os.PathLike[str], keep: int = 3) -> None:
        if isinstance(keep, bool) or not isinstance(keep, int) or keep < 1:
            raise InvalidArgumentError(f"keep must be an int of 1 or more, not {keep!r}")
        self._open(folder_at(location), keep)

    def _open(self, folder: Folder, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._known_whole: dict[_File, bool] = {}
        self._known_short: dict[str, bool] = {}
        self._tables: dict[str, Table | None] = {}
        self._listing: dict[str, int] = {}
        self._earlier: set[SaveId] | None = None
        """The saves that were there at the first look, and this store's own. Others may be live."""
        self.parts = PartStore(folder, self._order)
        self.loaded = ""
        """The name of the file that was loaded last."""
        self.rejected: dict[str, str] = {}
        """The manifests that loads are to skip, each with what is wrong in its parts."""

    def named(self, name: str) -> CheckpointStore:
        """Gives the store of the saves of that name, without touching it."""
        return _NamedStore(self._folder.subfolder(folder_for(name)))

    def save(self, snapshot: Snapshot) -> None:
        """Returns once `snapshot` is durable and older checkpoints are pruned."""
        self.save_encoded(encode_snapshot(snapshot))

    def save_encoded(self, snapshot: EncodedSnapshot) -> None:
        location = self._folder.location
        with storage_errors(f"save step {snapshot.step} in {location}"):
            save = self._unused_id(snapshot.step)
            name = save.file(MANIFEST)
            with self._folder.create(name) as file:
                write_checkpoint(file, snapshot)
                size = file.tell()
        try:
            with storage_errors(f"prune the checkpoints in {location}"):
                files = self._newest_first()
                self._note_saved(_File(*save, name, size), files, snapshot, None)
                remove_all(self._folder, self._surplus(files, name))
        except StatusError as error:
            _log.warning("saved step %d, but %s", snapshot.step, error)

    def claim(self, step: int) -> tuple[SaveId, Table]:
        """Begins a save with blocks. It gives the blocks of the newest whole checkpoint too."""
        with storage_errors(f"save step {step} in {self.location}"):
            save = self._unused_id(step)
            with self._folder.create(save.file(CLAIM)):
                pass
            files = self._newest_first()
            with suppress(OSError):  # What killed saves left goes first, to make room.
                remove_all(self._folder, self._unused_files(files, self._earlier or set()))
            self._earlier = {save} | (self._earlier or set()) & saves_in(self._listing)
            for file in files:
                with suppress(FileNotFoundError):
                    if self._is_whole(file) and (table := self._tables[file.name]):
                        return save, table
        return save, Table({}, {})

    def plan(self, save: SaveId, draft: EncodedSnapshot, table: Table) -> Closing:
        """Says when the save that was just claimed is complete, and what to delete then."""
        saved = _File(*save, save.file(MANIFEST), file_size(draft))
        known, surplus = saves_in(self._listing), []
        self._listing |= table.parts
        files = sorted([saved, *self._manifests()], key=self._order, reverse=True)
        self._note_saved(saved, files, draft, table)
        running = saves_in(self._listing, CLAIM) - (self._earlier or set())
        is_ahead = all(self._order(each) < self._order(save) for each in running)
        if is_ahead and all(each.stamp <= save.stamp for each in known):
            try:
                with storage_errors(f"prune the checkpoints in {self.location}"):
                    surplus = list(self._surplus(files, saved.name))
                    kept = [file for file in files if file.name not in surplus]
                    surplus += self._unused_files(kept, known - {save})
            except StatusError as error:
                _log.warning("saving step %d, but %s", save.step, error)
        return Closing(save, {save.file(DRAFT): saved.size} | table.parts, known, surplus)

    def newest_step(self) -> int | None:
        """Gives the step of the newest file, which may yet prove damaged."""
        with storage_errors(f"list the checkpoints in {self.location}"):
            return next((file.step for file in self._newest_first()), None)

    def has(self, name: str) -> bool:
        with storage_errors(f"list the checkpoints in {self.location}"):
            self._newest_first()
        return name in self._listing

    @property
    def location(self) -> str:
        return self._folder.location

    def load_latest(self, template: object = None, *, may_be_short: bool = True) -> Snapshot | None:
        """Loads the newest whole checkpoint, passing over short ones unless `may_be_short`.

        It gives None if there is none. A namedtuple gets the class with its name and fields from
        the nest `template`.
        """
        with storage_errors(f"load a checkpoint from {self._folder.location}"):
            for _ in range(_LOAD_ATTEMPTS - 1):
                # A file that vanishes was pruned by another job, which has saved a newer one.
                with suppress(FileNotFoundError):
                    return self._load_newest_whole(template, may_be_short)
            return self._load_newest_whole(template, may_be_short)

    @staticmethod
    def _order(save: SaveId | _File) -> tuple[int, int]:
        return save.step, save.stamp

    def _newest_first(self) -> list[_File]:
        try:
            self._listing = self._folder.sizes()
        except FileNotFoundError:
            self._listing = {}
        if self._earlier is None:
            self._earlier = saves_in(self._listing)
        return sorted(self._manifests(), key=self._order, reverse=True)

    def _manifests(self) -> Iterator[_File]:
        for name, size in self._listing.items():
            if (parsed := parse_name(name)) and parsed[1] == MANIFEST:
                yield _File(*parsed[0], name, size)

    def _unused_id(self, step: int) -> SaveId:
        self._newest_first()
        # An earlier save may come from a host whose clock is ahead.
        taken = [save.stamp + 1 for save in saves_in(self._listing)]
        return SaveId(step, max([time.time_ns() // 1000, *taken]))

    def _read_header(self, file: _File, stream: BinaryIO) -> CheckpointReader:
        reader = CheckpointReader(stream, file.step)
        self._known_short[file.name] = bool(reader.short_of)
        self._tables[file.name] = reader.blocks
        return reader

    def _fault_in_parts(self, file: _File) -> str | None:
        table = self._tables[file.name]
        return self.rejected.get(file.name) or (table.fault_in(self._listing) if table else None)

    def _load_newest_whole(self, template: object, may_be_short: bool) -> Snapshot | None:
        location = self._folder.location
        skipped = ""
        for file in self._newest_first():
            try:
                with self._folder.open(file.name, cached=True) as stream:
                    reader = self._read_header(file, stream)
                    if reader.short_of and not may_be_short:
                        continue
                    if fault := self._fault_in_parts(file):
                        raise DamagedFileError(fault)
                    snapshot = reader.load(template)
            except DamagedFileError as error:
                self._known_whole[file] = False
                skipped += f"\n  {file.name}: {error}"
                continue
            except NewerFormatError as error:
                raise refusal(f"{location}/{file.name}", error) from None
            self._known_whole[file], self.loaded = True, file.name
            if skipped:
                _log.warning(
                    "falling back to step %d, the last whole checkpoint in %s; skipped:%s",
                    file.step,
                    location,
                    skipped,
                )
            return snapshot
        if skipped and may_be_short:
            raise DataLossError(
                f"no checkpoint in {location} is whole:{skipped}\n"
                "Restore one from a backup, or move these files away to start afresh."
            )
        return None

    def _note_saved(
        self, saved: _File, files: list[_File], snapshot: EncodedSnapshot, table: Table | None
    ) -> None:
        """Learns of a file without reading it, and forgets those that are not among `files`."""
        whole = self._known_whole | {saved: True}
        self._known_whole = {file: whole[file] for file in files if file in whole}
        shorts = self._known_short | {saved.name: bool(snapshot.short_of)}
        self._known_short = {file.name: shorts[file.name] for file in files if file.name in shorts}
        tables = self._tables | {saved.name: table}
        self._tables = {file.name: tables[file.name] for file in files if file.name in tables}

    def _surplus(self, files: list[_File], saved_name: str) -> Iterator[str]:
        """Names the checkpoints that are not to be kept."""
        kept_steps: set[int] = set()
        has_full = False
        for file in files:
            with suppress(FileNotFoundError):  # another job pruned it first
                if not has_full and self._is_whole(file) and not self._known_short[file.name]:
                    has_full = True
                    kept_steps.add(file.step)
                elif len(kept_steps) < self._keep and file.step not in kept_steps:
                    if self._is_whole(file):
                        kept_steps.add(file.step)
                elif file.name != saved_name and self._is_ours(file):
                    yield file.name

    def _unused_files(self, kept: list[_File], saves: set[SaveId]) -> list[str]:
        """Names the drafts, parts and claims of `saves` that none of the manifests `kept` uses."""
        used: set[str] = set()
        for file in kept:
            try:
                if file.name not in self._tables:
                    with self._folder.open(file.name, cached=False) as stream:
                        self._read_header(file, stream)
            except (FileNotFoundError, ForeignFileError):
                continue
            except (DamagedFileError, NewerFormatError):  # It may use any part from before it.
                saves = {save for save in saves if save.stamp > file.stamp}
                continue
            used.update(table.parts if (table := self._tables[file.name]) else ())
        unused = [
            name
            for name in self._listing.keys() - used
            if (parsed := parse_name(name)) and parsed[0] in saves and parsed[1] != MANIFEST
        ]
        return sorted(unused, key=lambda name: not name.endswith(DRAFT))  # Then none can count.

    def _is_whole(self, file: _File) -> bool:
        """Verifies a file, once. Of a manifest's parts, it only looks at the sizes."""
        if file not in self._known_whole:
            try:
                with self._folder.open(file.name, cached=False) as stream:
                    self._read_header(file, stream).verify()
                self._known_whole[file] = True
            except (DamagedFileError, NewerFormatError):
                self._known_whole[file] = False
        return self._known_whole[file] and not self._fault_in_parts(file)

    def _is_ours(self, file: _File) -> bool:
        """Says whether `file` is a checkpoint of a known version, or the remains of one."""
        if self._known_whole.get(file):
            return True
        try:
            with self._folder.open(file.name, cached=False) as stream:
                CheckpointReader(stream, file.step)
        except (ForeignFileError, NewerFormatError):
            return False
        except DamagedFileError:
            return True
        return True


class _NamedStore(CheckpointStore):
    """The saves of one name. Each replaces the last, even if that is of a later step."""

    def __init__(self, folder: Folder) -> None:
        self._open(folder, keep=1)

    @staticmethod
    def _order(save: SaveId | _File) -> tuple[int, int]:
        return save.stamp, save.step

    def _surplus(self, files: list[_File], saved_name: str) -> Iterator[str]:
        is_older = False
        for file in files:
            with suppress(FileNotFoundError):  # another job pruned it first
                if is_older and self._is_ours(file):
                    yield file.name
            is_older |= file.name == saved_name


def folder_for(name: object) -> str:
    """Gives the subfolder for a save's name. Any text has its own, and none leads elsewhere."""
    if not isinstance(name, str) or not name:
        raise InvalidArgumentError(f'the name of a save is text, such as "best", not {name!r:.80}')
    escaped = quote(name, safe="", errors="surrogatepass")
    if len(escaped) > _LONGEST_NAME:
        raise InvalidArgumentError(
            f"the name {name[:40]!r}... is too long for a save: it takes {len(escaped)} characters "
            f"in the name of a folder, and the limit is {_LONGEST_NAME}"
        )
    return f"named-{escaped}"


def refusal(path: str, error: NewerFormatError) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"cannot load {path}: {error}\n"
        "Upgrade to the release that wrote it, or use another checkpoint folder."
    )
