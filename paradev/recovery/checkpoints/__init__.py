"""Checkpoint storage. It knows nothing of ranks: one process saves and loads for the job."""

from paradev.recovery.checkpoints.background import BackgroundWriter
from paradev.recovery.checkpoints.digests import digest
from paradev.recovery.checkpoints.nests import check_storable
from paradev.recovery.checkpoints.snapshot import Snapshot
from paradev.recovery.checkpoints.store import CheckpointStore

__all__ = ["BackgroundWriter", "CheckpointStore", "Snapshot", "check_storable", "digest"]
