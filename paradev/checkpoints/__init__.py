"""Checkpoint storage. It knows nothing of ranks: one process saves and loads for the job."""

from paradev.checkpoints.background import BackgroundWriter
from paradev.checkpoints.digests import digest
from paradev.checkpoints.nests import check_storable
from paradev.checkpoints.snapshot import Encoded, Snapshot, encode
from paradev.checkpoints.store import CheckpointStore

__all__ = [
    "BackgroundWriter",
    "CheckpointStore",
    "Encoded",
    "Snapshot",
    "check_storable",
    "digest",
    "encode",
]
