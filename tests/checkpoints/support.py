"""Snapshots to save, a strict comparison, and child processes that are always cleaned up."""

import json
import os
import select
import signal
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash

from paradev.checkpoints import Snapshot

TESTS = Path(__file__).parents[1]
DEADLINE = 60


def snapshot_at(step, seed=0, size=100):
    weights = np.arange(size, dtype=np.float64) + step + seed
    return Snapshot(step, seed, {"weights": weights}, {0: {"seen": step}, 3: {"seen": -step}})


def files_in(folder):
    return sorted(folder.glob("step-*.safetensors"))


def steps_in(folder):
    return [int(path.name.split("-")[1]) for path in files_in(folder)]


def flip_bit(path, position, bit=0):
    content = bytearray(path.read_bytes())
    content[position] ^= 1 << bit
    path.write_bytes(content)


def rewrite_header(path, old, new):
    """Edits a header and renews both checksums, going by docs/reference/formats.md alone."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    checksum = json.loads(content[8:end])["__metadata__"]["header_checksum"].encode()
    opening, rest = content[8:end].split(checksum)
    assert old in rest
    rest = rest.replace(old, new)
    header = opening + xxhash.xxh3_128_hexdigest(rest).encode() + rest
    body = len(header).to_bytes(8, "little") + header + content[end:-16]
    path.write_bytes(body + xxhash.xxh3_128_digest(body))


def assert_same(actual, expected):
    """Equal in types, order and bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, Snapshot):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.names:
            for name in expected.dtype.names:
                assert_same(np.asarray(actual)[name], np.asarray(expected)[name])
        elif expected.dtype.char in "gG":  # their bytes include padding
            np.testing.assert_array_equal(actual, expected)
        else:
            assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, np.random.Generator):
        assert_same(actual.bit_generator.state, expected.bit_generator.state)
    elif isinstance(expected, float | complex):
        assert struct.pack("dd", actual.real, actual.imag) == struct.pack(
            "dd", expected.real, expected.imag
        )
    else:
        assert actual == expected


@contextmanager
def child(*command, **options):
    """A process in a session of its own, killed with its group if it outlives the block."""
    options = {"cwd": TESTS, "stdout": subprocess.PIPE, "stdin": subprocess.PIPE} | options
    arguments = [str(part) for part in command]
    with subprocess.Popen(arguments, start_new_session=True, bufsize=0, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def job(name, *arguments, under=()):
    """Runs a function of jobs.py in a child process."""
    return child(*under, sys.executable, "-m", "checkpoints.jobs", name, *arguments)


def next_line(process):
    assert select.select([process.stdout], [], [], DEADLINE)[0], "the child is silent"
    return process.stdout.readline().decode().strip()
