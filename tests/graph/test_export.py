"""The stored form of a graph."""

import random
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import xxhash
from graph.support import assert_close, bits, data

import paradev
from paradev import DataLossError, Graph, InvalidArgumentError, ResourceExhaustedError
from paradev.graph import export
from paradev.graph import schema_pb2 as schema
from paradev.graph.export import decode, encode

SAMPLE = Path(__file__).with_name("version_1.pb")
WEIGHTS = np.arange(6.0).reshape(2, 3) / 10


def sample_graph(device):
    """What the sample was made from."""

    def predict(x, *, scale):
        hidden = np.tanh(x @ WEIGHTS)[..., ::-1].astype(np.float32)
        rows = device.all_gather(hidden)
        return {"mean": device.all_reduce(hidden.sum(0)) / rows.shape[0] * scale, "unit": "m"}

    with Graph(device, "sample") as graph:
        graph.rename(graph.placeholder(np.int32, (None,), name="n") * 2**3, "eight_times")
    graph.add_function(paradev.function(predict).graph(np.ones((4, 2)), scale=0.5))
    return graph


def rewritten(exported, change):
    """A file that is whole, but whose content is changed."""
    whole = schema.Export.FromString(exported)
    library = schema.Library.FromString(whole.library)
    change(library)
    whole.library = library.SerializeToString()
    whole.checksum = xxhash.xxh3_64_intdigest(whole.library)
    return whole.SerializeToString()


@pytest.mark.parametrize("is_saved", [True, False])
def test_the_first_version_loads(device, is_saved):
    graph = Graph.load(device, SAMPLE if is_saved else sample_graph(device).export())
    assert graph.run("eight_times", {"n": [1, 2]}).numpy().tolist() == [8, 16]
    x = data(4, 2)
    found = graph.functions["predict"](x, scale=0.5)
    assert found.pop("unit") == "m"
    assert_close(found, (np.tanh(x @ WEIGHTS)[:, ::-1].mean(0) / 2).astype(np.float32), 1e-6)
    assert Graph.load(device, graph.export()).export() == graph.export()


def test_values_keep_their_types_and_bits():
    values = [None, ..., True, 1, 2**80, -0.0, 1 - 2j, "é\n", slice(1, None), {"a": [(1,)], 2: ()}]
    values += [np.dtype("f2"), np.float32(1.5), np.dtype("M8[ns]"), np.dtype(ml_dtypes.bfloat16)]
    assert [repr(decode(encode(value))) for value in values] == list(map(repr, values))
    for array in (
        data(2, 3).T,
        np.array(["ab", "c"]),
        data(0, 2),
        data(3).astype(ml_dtypes.bfloat16),
    ):
        found = decode(encode(array))
        assert (bits(found), found.flags.fnc) == (bits(array), array.flags.fnc)


def test_what_cannot_be_stored_is_named(device):
    graph = paradev.function(lambda x, how: how(x), name="f").graph(data(2), np.sin)
    with pytest.raises(InvalidArgumentError, match=r"export an argument or a result of f: <ufunc"):
        graph.export()


def test_every_cut_and_every_flipped_bit_is_refused(device):
    saved, rng = SAMPLE.read_bytes(), random.Random(0)
    for at in range(len(saved)):
        flipped = saved[:at] + bytes([saved[at] ^ 1 << rng.randrange(8)]) + saved[at + 1 :]
        for damaged in saved[:at], flipped:
            with pytest.raises(paradev.StatusError, match=r"damaged|not a graph|format version"):
                Graph.load(device, damaged)


def test_foreign_newer_and_missing_files_are_told_apart(device, tmp_path):
    for foreign in b"", b"\x80\x04\x95 a pickle", paradev.create_config().SerializeToString():
        with pytest.raises(InvalidArgumentError, match="not a graph that paradev exported"):
            Graph.load(device, foreign)
    newer = schema.Export.FromString(SAMPLE.read_bytes())
    newer.version = 2
    with pytest.raises(paradev.UnimplementedError, match=r"version 2.*Upgrade"):
        Graph.load(device, newer.SerializeToString())
    with pytest.raises(paradev.NotFoundError, match=r"absent\.pb"):
        Graph.load(device, tmp_path / "absent.pb")
    with pytest.raises(InvalidArgumentError, match="bytes or a path"):
        Graph.load(device, 3)


def test_an_oversized_graph_is_refused_before_it_is_read_or_written(device, tmp_path, monkeypatch):
    with (tmp_path / "sparse.pb").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(ResourceExhaustedError, match="1,073,741,824 bytes"):
        Graph.load(device, tmp_path / "sparse.pb")
    huge = np.broadcast_to(device.tensor(1.0), (2**20, 2**20))
    with pytest.raises(ResourceExhaustedError, match="Pass large tensors as arguments"):
        paradev.function(lambda: huge * 2).graph().export()
    monkeypatch.setattr(export, "MOST_NODES", 5)
    with pytest.raises(ResourceExhaustedError, match="5 nodes"):
        Graph.load(device, SAMPLE)


def _set(index, field, value):
    return lambda library: setattr(library.functions[0].nodes[index], field, value)


def _constant(library):
    return library.functions[0].nodes[1].attrs["value"].array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_set(2, "name", "x"), "already has a node"),
        (_set(2, "operands", 9), "more operands than inputs"),
        (_set(2, "op", "negative"), "too many positional"),
        (_set(0, "name", "other"), "'x' is no earlier value"),
        (lambda library: setattr(_constant(library), "dtype", "|O8"), "not a dtype"),
        (lambda library: _constant(library).shape.append(2**40), "cannot reshape"),
        (lambda library: library.functions[0].nodes[2].attrs["out"].Clear(), "no known kind"),
        (lambda library: library.functions[0].interface.ClearField("outputs"), "the interface"),
    ],
)
def test_a_whole_file_with_an_invalid_graph_is_refused(device, change, message):
    with pytest.raises(DataLossError, match=message):
        Graph.load(device, rewritten(SAMPLE.read_bytes(), change))


def test_an_op_that_is_not_registered_is_named(device):
    with pytest.raises(paradev.NotFoundError, match=r"node 'matmul' of predict.*'custom_layer'"):
        Graph.load(device, rewritten(SAMPLE.read_bytes(), _set(2, "op", "custom_layer")))


def test_names_stay_text(device):
    name = "x); 1 / 0 # '\"\n 1 / 0"
    with Graph(device, name) as graph:
        x = graph.placeholder(np.int64, name=name)
        graph.rename(device.all_reduce({name: x + 1}, name=name)[name], name * 2)
    assert Graph.load(device, graph.export()).run(name * 2, {name: 1}).item() == 2
