"""A file with good checksums and a bad header is refused before it costs much time or memory."""

import io
import json
import tracemalloc

import pytest
import xxhash

from paradev.checkpoints import CheckpointStore, Snapshot, file_format
from paradev.checkpoints.file_format import DamagedFileError
from paradev.status import InvalidArgumentError


def forge(node='["none",null]', entries=""):
    """A file with one field, and a tensor "t" of 16 bytes."""
    tree = (
        f'{{"seed":["int","0x0"],"fields":["dict",[[["str","x"],{node}]]],"per_rank":["dict",[]]}}'
    )
    rest = (
        f'","version":"1","step":"1","tree":{json.dumps(tree)}}},{entries}'
        '"t":{"data_offsets":[0,16]},"__checksum__":{"data_offsets":[16,32]}}'
    ).encode()
    header = file_format._MAGIC + xxhash.xxh3_128_hexdigest(rest).encode() + rest
    body = len(header).to_bytes(8, "little") + header + bytes(16)
    return body + xxhash.xxh3_128_digest(body)


def load(content):
    return file_format.CheckpointReader(io.BytesIO(content), 1).load()


def array(**changes):
    return json.dumps(["array", {"dtype": "<f8", "shape": [2], "data": "t"} | changes])


def generator(**seeds):
    def node(value):
        if isinstance(value, dict):
            return ["dict", [[["str", key], node(item)] for key, item in value.items()]]
        return ["int", hex(value)] if isinstance(value, int) else ["str", value]

    parts = {"state": {"bit_generator": "PCG64"}, "seed_sequence": {"pool_size": 4} | seeds}
    return json.dumps(["generator", node(parts)[1]])


def test_the_forger_can_make_a_good_file():
    assert load(forge(array(strides=[-8]))).fields["x"].tolist() == [0, 0]


BAD_NODES = {
    "deep nest": ('["list",[' * 50_000 + "]]" * 50_000, "RecursionError"),
    "huge shape": (array(shape=[2**40]), "too small"),
    "huge item": (array(dtype="|V2000000000"), "too small"),
    "huge strides": (array(strides=[2**40]), "too wide"),
    "a program for a dtype": (array(dtype="f8," * 100_000), "no type string"),
    "one tensor many times": (f'["list",[{array()},{array()}]]', "KeyError"),
    "endless empty rows": (
        json.dumps(["numbers", {"dtype": "<f8", "shape": [2**40, 0], "data": "t"}]),
        "has a tensor of 16",
    ),
    "huge pool": (generator(entropy=1, pool_size=10**6), "over 1024 words"),
    "huge entropy": (generator(entropy=1 << 10**6), "over 1024 words"),
    "huge namedtuple": (
        json.dumps(["namedtuple", {"name": "N", "fields": [["a", ["none", None]]] * 10_001}]),
        "over 10000 fields",
    ),
}


@pytest.mark.parametrize("name", BAD_NODES)
def test_a_bad_node_is_damage(name):
    node, text = BAD_NODES[name]
    with pytest.raises(DamagedFileError, match=text):
        load(forge(node))


@pytest.mark.parametrize("where", ["node", "entries"])
def test_a_flood_of_lists_is_refused_unparsed(where):
    flood = "[" + "[]," * (file_format.MAX_PUNCTUATION // 2) + "0]"
    content = forge(flood) if where == "node" else forge(entries=f'"flood":{flood},')
    tracemalloc.start()
    try:
        with pytest.raises(DamagedFileError, match="commas and opening brackets"):
            load(content)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(content)
    finally:
        tracemalloc.stop()


def test_a_flood_of_tensors_is_refused():
    with pytest.raises(DamagedFileError, match="more than 750000 tensors"):
        load(forge(entries='"":{"data_offsets":[0,0]},' * file_format.MAX_TENSORS))


def test_saves_keep_to_the_limit_which_spares_strings(tmp_path, monkeypatch):
    monkeypatch.setattr(file_format, "MAX_PUNCTUATION", 200)
    store, text = CheckpointStore(tmp_path), '[,{\\",' * 200 + "\\"
    store.save(Snapshot(1, 0, {"text": [text, text]}, {}))
    with pytest.raises(InvalidArgumentError, match="more than 200 commas"):
        store.save(Snapshot(2, 0, {"nest": [[None]] * 100}, {}))
    assert store.load_latest().fields == {"text": [text, text]}
