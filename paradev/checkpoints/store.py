"""A folder of checkpoints: which file to load, and which to delete.

No name is used twice: it holds the step and a stamp that rises with each save. So a cache is
never stale, a save replaces nobody's file, and what was learned about a file stays true. A file
is deleted only in favour of whole ones that sort after it, so jobs that share a folder need no
lock to leave the newest whole checkpoint alone.

A whole file may still be *short*: saved after a member was lost, and so without its `per_rank`
values. The newest file that is not short is always kept.
"""

import logging
import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

from paradev.checkpoints.codec import NewerFormatError
from paradev.checkpoints.file_format import (
    CheckpointReader,
    DamagedFileError,
    EncodedSnapshot,
    ForeignFileError,
    Snapshot,
    encode_snapshot,
    write_checkpoint,
)
from paradev.checkpoints.folders import folder_at, storage_errors
from paradev.status import DataLossError, FailedPreconditionError, InvalidArgumentError, StatusError

_log = logging.getLogger("paradev")

_FILE_NAME = re.compile(r"step-([0-9]{10,})-([0-9]{16,})\.safetensors")
_LOAD_ATTEMPTS = 100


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
        self._folder = folder_at(location)
        self._keep = keep
        self._known_whole: dict[_File, bool] = {}
        self._known_short: dict[str, bool] = {}

    def save(self, snapshot: Snapshot) -> None:
        """Returns once `snapshot` is durable and older checkpoints are pruned."""
        self.save_encoded(encode_snapshot(snapshot))

    def save_encoded(self, snapshot: EncodedSnapshot) -> None:
        location = self._folder.location
        with storage_errors(f"save step {snapshot.step} in {location}"):
            name = self._unused_name(snapshot.step)
            with self._folder.create(name) as file:
                write_checkpoint(file, snapshot)
                size = file.tell()
        try:
            with storage_errors(f"prune the checkpoints in {location}"):
                self._prune(name, size, bool(snapshot.short_of))
        except StatusError as error:
            _log.warning("saved step %d, but %s", snapshot.step, error)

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

    def _newest_first(self) -> list[_File]:
        try:
            sizes = self._folder.sizes()
        except FileNotFoundError:
            return []
        files = [
            _File(int(match[1]), int(match[2]), name, size)
            for name, size in sizes.items()
            if (match := _FILE_NAME.fullmatch(name))
        ]
        return sorted(files, reverse=True)

    def _unused_name(self, step: int) -> str:
        # An earlier save of this step may come from a host whose clock is ahead.
        taken = [file.stamp + 1 for file in self._newest_first() if file.step == step]
        stamp = max([time.time_ns() // 1000, *taken])
        return f"step-{step:010}-{stamp:016}.safetensors"

    def _load_newest_whole(self, template: object, may_be_short: bool) -> Snapshot | None:
        location = self._folder.location
        skipped = ""
        for file in self._newest_first():
            try:
                with self._folder.open(file.name, cached=True) as stream:
                    reader = CheckpointReader(stream, file.step)
                    self._known_short[file.name] = bool(reader.short_of)
                    if reader.short_of and not may_be_short:
                        continue
                    snapshot = reader.load(template)
            except DamagedFileError as error:
                self._known_whole[file] = False
                skipped += f"\n  {file.name}: {error}"
                continue
            except NewerFormatError as error:
                raise FailedPreconditionError(
                    f"cannot load {location}/{file.name}: {error}\n"
                    "Upgrade to the release that wrote it, or use another checkpoint folder."
                ) from None
            self._known_whole[file] = True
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

    def _prune(self, saved_name: str, saved_size: int, is_short: bool) -> None:
        files = self._newest_first()
        self._known_whole = {
            file: self._known_whole[file] for file in files if file in self._known_whole
        }
        self._known_whole |= {
            file: file.size == saved_size for file in files if file.name == saved_name
        }
        shorts = self._known_short | {saved_name: is_short}
        self._known_short = {file.name: shorts[file.name] for file in files if file.name in shorts}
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
                    self._folder.remove(file.name)

    def _is_whole(self, file: _File) -> bool:
        if file not in self._known_whole:
            try:
                with self._folder.open(file.name, cached=False) as stream:
                    reader = CheckpointReader(stream, file.step)
                    reader.verify()
                self._known_short[file.name] = bool(reader.short_of)
                self._known_whole[file] = True
            except (DamagedFileError, NewerFormatError):
                self._known_whole[file] = False
        return self._known_whole[file]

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
