import io
import shutil
import tracemalloc
from collections import OrderedDict, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from checkpoints.support import assert_same, files_in, rewrite_header, snapshot_at
from safetensors import safe_open

from paradev.checkpoints import CheckpointStore, Snapshot, file_format
from paradev.checkpoints.file_format import DamagedFileError
from paradev.status import DataLossError, InvalidArgumentError

Moments = namedtuple("Moments", "mean variance")


def sample():
    """What version_1.safetensors holds. Neither may ever change."""
    fields = {
        "params": {
            "odd": np.arange(3, dtype=np.int8),
            "w": np.arange(6, dtype=np.float32).reshape(2, 3).T,
            "half": np.arange(3).astype(ml_dtypes.bfloat16),
        },
        "swapped": np.arange(2, dtype=">i4"),
        "records": np.array([(1, ["2020-01-02"] * 2)], [("id", "u2"), ("days", "M8[D]", 2)]),
        "empty": np.zeros((0, 2)),
        "moments": Moments(np.float64(0.5), np.array(2.0)),
        "plain": (None, True, -(2**70), float("inf"), 1 - 2j, "é\n", b"\0\xff"),
        "ordered": OrderedDict([(2, [np.str_("a")]), (1, [np.bytes_(b"b")])]),
    }
    per_rank = {2: {"random": np.random.Generator(np.random.PCG64(7))}}
    return Snapshot(40, 11, fields, per_rank)


def test_the_saved_sample_of_version_1_loads(tmp_path):
    shutil.copy(
        Path(__file__).with_name("version_1.safetensors"),
        tmp_path / "step-0000000040-0000000000000001.safetensors",
    )
    assert_same(CheckpointStore(tmp_path).load_latest(Moments(0, 0)), sample())


def test_safetensors_reads_the_weights_by_their_paths(tmp_path):
    CheckpointStore(tmp_path).save(sample())
    with safe_open(files_in(tmp_path)[0], "numpy") as file:
        assert file.metadata()["step"] == "40"
        for name, array in sample().fields["params"].items():
            assert_same(file.get_tensor(f"fields/params/{name}"), array)
        assert file.get_tensor("fields/swapped").tobytes() == b"\0\0\0\0\0\0\0\1"


@pytest.mark.torch
def test_safetensors_agrees_on_each_dtype_that_it_is_told(tmp_path):
    torch = pytest.importorskip("torch")
    arrays = {name: np.ones(3, name) for name in file_format._SAFETENSORS_DTYPES}
    CheckpointStore(tmp_path).save(Snapshot(1, 0, arrays, {}))
    with safe_open(files_in(tmp_path)[0], "pt") as file:
        for name in arrays:
            tensor = file.get_tensor(f"fields/{name}")
            assert (tensor.dtype, tensor.tolist()) == (getattr(torch, name), [1, 1, 1])


def test_every_truncation_and_a_flip_in_every_byte_is_damage(tmp_path):
    CheckpointStore(tmp_path).save(snapshot_at(1, size=10))
    content = files_in(tmp_path)[0].read_bytes()
    variants = [content + b"\0"]
    for position, bit in enumerate(np.random.default_rng(0).integers(8, size=len(content))):
        flipped = bytearray(content)
        flipped[position] ^= 1 << int(bit)
        variants += [content[:position], flipped]
    for variant in variants:
        for read in (file_format.CheckpointReader.load, file_format.CheckpointReader.verify):
            with pytest.raises(DamagedFileError):
                read(file_format.CheckpointReader(io.BytesIO(variant), 1))


@pytest.mark.parametrize("length", [2**64 - 1, 2**40, 2**29])
def test_an_absurd_header_size_is_refused_without_reading_it(length, tmp_path):
    store = CheckpointStore(tmp_path)
    store.save(snapshot_at(1))
    with files_in(tmp_path)[0].open("r+b") as file:
        file.write(length.to_bytes(8, "little"))
        file.truncate(2**30)
    tracemalloc.start()
    try:
        with pytest.raises(DataLossError, match=f"claims a header of {length}"):
            store.load_latest()
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"<f8", b"|O"),
        (b'shape\\":[100]', b'shape\\":[101]'),
        (b"[0,800]", b"[0,800000000000000]"),
        (b"[0,800]", b"[8,808]"),
        (b'"tree"', b'"bush"'),
        (b'"version"', b"version"),
    ],
)
def test_a_malformed_header_is_damage_despite_its_checksums(old, new, tmp_path):
    store = CheckpointStore(tmp_path)
    store.save(snapshot_at(1))
    rewrite_header(files_in(tmp_path)[0], old, new)
    with pytest.raises(DataLossError) as caught:
        store.load_latest()
    assert "match its checksum" not in str(caught.value)


def test_a_header_too_large_to_load_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(file_format, "MAX_HEADER_BYTES", 10_000)
    with pytest.raises(InvalidArgumentError, match="as numpy arrays"):
        CheckpointStore(tmp_path).save(Snapshot(1, 0, {"losses": [0.5] * 1000}, {}))
    assert not list(tmp_path.iterdir())
