"""Checkpoint storage. It sends no message: one process saves and loads all but the blocks."""

from paradev.checkpoints.codec import Encoded, check_storable, encode
from paradev.checkpoints.file_format import Snapshot
from paradev.checkpoints.hashes import digest
from paradev.checkpoints.store import CheckpointStore
from paradev.checkpoints.writer import BackgroundWriter

__all__ = [
    "BackgroundWriter",
    "CheckpointStore",
    "Encoded",
    "Snapshot",
    "check_storable",
    "digest",
    "encode",
]
