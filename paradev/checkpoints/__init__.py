"""Checkpoint storage. It knows nothing of ranks: one process saves and loads for the job."""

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
