"""Saves and loads of one field of blocks, `u`, with this process in the part of every rank."""

import os

import numpy as np
from checkpoints.support import files_in
from safetensors import safe_open

from paradev.checkpoints import CheckpointStore, Snapshot, encode
from paradev.checkpoints.file_format import encode_snapshot
from paradev.checkpoints.parts import PartStore
from paradev.checkpoints.records import Record
from paradev.checkpoints.tables import FieldTable, Table


def blocks_at(step, count=6, size=20):
    return {key: np.arange(size) + 1000.0 * step + key / 8 for key in range(count)}


class Save:
    """A save that has been planned. Each rank's share is written on request."""

    def __init__(self, store, step, blocks, ranks=3):
        self.store, self.shares, keys = store, [], list(blocks)
        save, last = store.claim(step)
        for rank in range(ranks):
            own = keys[len(keys) * rank // ranks : len(keys) * (rank + 1) // ranks]
            records = {
                ("u", key): Record(encode((blocks[key], {}), "block"), "a block") for key in own
            }
            self.shares.append(PartStore(store._folder).arrange(records, last, save, rank, ranks))
        places = {key: at for share in self.shares for (_, key), at in share.places.items()}
        fields = {"u": FieldTable({key: places[key] for key in keys}, False, False)}
        self.table = Table.over(fields, last)
        self.draft = encode_snapshot(Snapshot(step, 0, {}, {}, blocks=self.table))
        self.closing = store.plan(save, self.draft, self.table)

    def write(self, rank):
        self.store.parts.write(self.shares[rank], None if rank else self.draft, self.closing)


def save(store, step, blocks, ranks=3):
    saving = Save(store, step, blocks, ranks)
    for rank in range(ranks):
        saving.write(rank)
    store.parts.confirm(saving.closing)
    return saving.table


def load(location):
    store = CheckpointStore(location)
    snapshot = store.load_latest()
    places = snapshot.blocks.fields["u"].places
    stored = dict(store.parts.read("u", places))
    return snapshot.step, {key: stored[key].decode()[0] for key in places}


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def parts_in(folder):
    return sorted(folder.glob("*.part"))


def assert_tidy(folder):
    """The folder holds manifests, and the parts that they name, and nothing else."""
    names = {path.name for path in files_in(folder)}
    for path in files_in(folder):
        with safe_open(path, "numpy") as file:
            table = file.metadata()["blocks"]
        names |= {part.name for part in parts_in(folder) if part.name in table}
    assert set(os.listdir(folder)) == names
