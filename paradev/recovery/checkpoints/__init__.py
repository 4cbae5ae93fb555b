"""Checkpoint storage. It knows nothing of ranks: one process saves and loads for the job."""

from paradev.recovery.checkpoints.background import BackgroundWriter
from paradev.recovery.checkpoints.digests import digest
from paradev.recovery.checkpoints.nests import check_storable
from paradev.recovery.checkpoints.snapshot import Encoded, Snapshot, encode
from paradev.recovery.checkpoints.store import CheckpointStore

__all__ = [
    "BackgroundWriter",
    "CheckpointStore",
    "Encoded",
    "Snapshot",
    "check_storable",
    "digest",
    "encode",
]
