"""Messages, and the forms in which users give them."""

import random
import subprocess
import sys
import warnings

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

import paradev
from paradev import ConfigProto, InvalidArgumentError, NotFoundError, ServerDef
from paradev.config import files, schema_pb2
from paradev.config.layout import Layout, TaskId
from paradev.config.settings import Config, DeviceOptions, Placement

EVERY_OPTION = """\
# A comment: with {marks}
intra_op_parallelism_threads: 3
allow_soft_placement: false
log_device_placement: true
operation_timeout_in_ms: 2500
graph_options {
  optimizer_options { global_jit_level: ON_2 }
  rewrite_options { min_graph_nodes: -1 }
}
experimental {
  disable_optimize_for_static_graph: true
  disable_eager_executor_streaming_enqueue: true
}
cluster_def { job [{ name: "ps" tasks { key: 0 } }, { name: "w" tasks [{ key: 1 }, { key: 0 }] }] }
"""
EVERY_EFFECT = Config(
    DeviceOptions(2, -1, False, True, Placement.EXPLICIT, False, 2.5, 3),
    Layout((("ps", 1), ("w", 2))),
)


def cluster(**counts):
    jobs = [{"name": name, "tasks": dict.fromkeys(range(n), "")} for name, n in counts.items()]
    return {"job": jobs}


@pytest.mark.parametrize(
    ("message", "reference"),
    [
        (
            paradev.create_config(xla=0, gpu_memory_allow_growth=1, cpus=2),
            "0a070a034350551002280132022001520d1a0b28ffffffffffffffffff01",
        ),
        (paradev.create_config(1, 0, 1), "0a070a0343505510012801320052041a022801"),
        (paradev.create_run_options(1), "0803"),
        (paradev.create_run_options(full_trace=0), ""),
        (
            ConfigProto(experimental={"disable_eager_executor_streaming_enqueue": True}),
            "820103d00101",
        ),
        (
            ConfigProto(graph_options={"rewrite_options": {"min_graph_nodes": -1}}),
            "520e520c8801ffffffffffffffffff01",
        ),
    ],
)
def test_messages_serialize_to_tensorflows_bytes(message, reference):
    assert message.SerializeToString().hex() == reference


def test_every_form_gives_the_same_config(tmp_path):
    message = ConfigProto()
    text_format.Parse(EVERY_OPTION, message)
    server = ServerDef(default_session_config=message)
    contents = [
        EVERY_OPTION.encode(),
        b"\xef\xbb\xbf" + EVERY_OPTION.replace("\n", "\r\n").encode(),
    ]
    contents.append(EVERY_OPTION.replace("\n", "\r").encode())
    contents += [message.SerializeToString(), server.SerializeToString(), str(server).encode()]
    for source in message, server, EVERY_OPTION, *contents:
        assert files.load(source) == EVERY_EFFECT
    path = tmp_path / "odd:name"
    for content in contents:
        path.write_bytes(content)
        assert files.load(path) == files.load(str(path)) == EVERY_EFFECT


def test_bytes_are_told_from_text_and_a_server_from_a_config():
    for milliseconds in range(1, 20_000, 7):  # Many of these are printable in binary.
        data = ConfigProto(operation_timeout_in_ms=milliseconds).SerializeToString()
        assert files.load(data) == Config(DeviceOptions(timeout=milliseconds / 1000))
    rng = random.Random(0)
    for _ in range(200):
        counts = {name: rng.randint(1, 12) for name in rng.sample(["a", "ps", "CPU", "w-2"], 2)}
        server = ServerDef(cluster=cluster(**counts), port=rng.choice([0, 80]))
        assert files.load(server.SerializeToString()).layout.jobs == tuple(counts.items())
        config = paradev.create_config(rng.random() < 0.5, rng.random() < 0.5, rng.randint(0, 300))
        assert files.load(config.SerializeToString()) == files.load(config)


def test_damaged_input_loads_or_is_an_invalid_argument():
    rng, refused = random.Random(1), 0
    server = ServerDef(cluster=cluster(a=2), default_session_config=paradev.create_config())
    for _ in range(600):
        data = bytearray(rng.choice([EVERY_OPTION.encode(), server.SerializeToString()]))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 3)] = rng.choice([*b'{}[]<>:,"-9e\xff\x01']).to_bytes()
        try:
            files.load(data)
        except InvalidArgumentError:
            refused += 1
    assert 100 < refused < 600


def test_fields_that_we_lack_or_cannot_honour_are_named():
    config = files.load("""
        cluster { job { name: "worker" tasks { key: 0 value: "localhost:2222" } } }
        protocol: "grpc" port: 2222
        default_session_config {
          device_count { key: "CPU" value: 1 } device_count { key: "GPU" value: 2 }
          inter_op_parallelism_threads: 4
          device_filters: ["/job:ps", "/job:worker/task:0"]
          gpu_options < allow_growth: true, experimental { virtual_devices { priority: -1 } } >
          graph_options { rewrite_options { remapping: OFF min_graph_nodes: 7 } }
          experimental { disable_eager_executer_streaming_enqueue: true }
        }""")
    assert config.options == DeviceOptions(min_graph_nodes=7)
    named = {name.removeprefix("default_session_config."): w for name, w in config.ignored.items()}
    assert set(named) == {
        *("cluster.job.tasks.value", "protocol", "port", 'device_count["GPU"]', "device_filters"),
        *("inter_op_parallelism_threads", "gpu_options.allow_growth", "gpu_options.experimental"),
        "graph_options.rewrite_options.remapping",
        "experimental.disable_eager_executer_streaming_enqueue",
    }
    assert named["experimental.disable_eager_executer_streaming_enqueue"].endswith(
        "did you mean disable_eager_executor_streaming_enqueue?"
    )


def test_a_message_of_another_package_loads_and_names_its_own_fields():
    schema = descriptor_pb2.FileDescriptorProto.FromString(schema_pb2.DESCRIPTOR.serialized_pb)
    schema.package = "tensorflow"
    for message in schema.message_type:
        for holder in message, *message.nested_type:
            for field in holder.field:
                if field.type_name:
                    field.type_name = field.type_name.replace("paradev.config", "tensorflow")
        if message.name == "GPUOptions":
            message.field.add(name="allocator_type", number=2, type="TYPE_STRING")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    theirs = message_factory.GetMessageClass(pool.FindMessageTypeByName("tensorflow.ConfigProto"))
    message = theirs(operation_timeout_in_ms=5, gpu_options={"allocator_type": "BFC"})
    assert files.load(message).options.timeout == 0.005
    assert list(files.load(message).ignored) == ["gpu_options.allocator_type"]
    assert list(files.load(message.SerializeToString()).ignored) == ["gpu_options.<field 2>"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"\x0a\xff\x01", "Unparseable ConfigProto"),
        (b"garbage", "Unparseable ConfigProto"),
        ("log_device_placement: true\n  operation_timeout_in_ms: soon", "line 2, column 28"),
        ("\ngpu_options { nobody_knows: }", "line 2, column 27"),
        ("a {" * 5000, "nested too deeply"),
        ("operation_timeout_in_ms: -1", "operation_timeout_in_ms must be 0"),
        ("intra_op_parallelism_threads: -1", "intra_op_parallelism_threads must be 0"),
        ('cluster { job { name: "w" tasks { key: 1 } } }', "'w' has no task 0"),
        ('cluster { job { name: "a/b" tasks { key: 0 } } }', "a job's name"),
        ('cluster { job { name: "w" tasks { key: 0 } } job { name: "w" } }', "2 jobs named 'w'"),
        ("cluster {}", "has no tasks"),
        ('job_name: "w"', "but no cluster"),
        (ServerDef(cluster=cluster(w=2), job_name="w", task_index=2), "no task 2 in a job 'w'"),
        (paradev.RunOptions(), "not a RunOptions"),
        ({"cpus": 2}, "a message, bytes, text or a path"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_config_is_refused_with_its_cause(source, words):
    with pytest.raises(InvalidArgumentError, match=words):
        paradev.ParallelDevice(config=source)


def test_a_file_that_is_missing_or_over_16_mib_is_refused(tmp_path):
    with pytest.raises(NotFoundError, match=r"no file 'absent\.pbtxt'"):
        files.load("absent.pbtxt")
    with pytest.raises(InvalidArgumentError, match="Is a directory"):
        files.for_environment(tmp_path)
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(InvalidArgumentError, match="huge is over the limit of 16 MiB"):
        files.for_environment(tmp_path / "huge")


def test_the_environment_carries_a_config_without_its_file_or_protobuf(tmp_path, monkeypatch):
    path = tmp_path / "config.pbtxt"
    path.write_text(EVERY_OPTION + "use_per_session_threads: true")
    with pytest.warns(UserWarning, match="use_per_session_threads") as caught:
        monkeypatch.setenv("PARADEV_CONFIG", files.for_environment(path))
    path.unlink()
    assert len(caught) == 1
    assert files.load(None) == EVERY_EFFECT
    script = "import sys, paradev.config.files as f; print(f.load(None).layout, *sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.startswith("ps: 1, w: 2")
    assert "protobuf" not in printed


def test_a_large_cluster_fits_in_the_environment(tmp_path):
    server = ServerDef(cluster=cluster(worker=20_000), job_name="worker")
    (tmp_path / "big").write_bytes(server.SerializeToString())
    with pytest.warns(UserWarning, match="job_name, task_index"):
        assert len(files.for_environment(tmp_path / "big")) < 1000


def test_a_value_packed_in_version_1_loads(monkeypatch):
    packed = (
        "paradev-config-1=eyJvcHRpb25zIjogeyJwbGFjZW1lbnQiOiAyLCAidGltZW91dCI6IDQuMH0sICJqb2JzIjog"
        "W1sidyIsIDJdXX0="
    )
    monkeypatch.setenv("PARADEV_CONFIG", packed)
    assert files.load(None) == Config(DeviceOptions(timeout=4.0), Layout((("w", 2),)))
    for value, words in (packed[:-9], "damaged"), (packed.replace("-1=", "-2="), "another version"):
        monkeypatch.setenv("PARADEV_CONFIG", value)
        with pytest.raises(InvalidArgumentError, match=f"PARADEV_CONFIG: .*{words}"):
            files.load(None)


def test_a_warning_is_shown_once_however_many_devices_open():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            paradev.ParallelDevice(config=paradev.create_config(False, True, 2)).close()
    [warning] = caught
    assert 'device_count["CPU"]' in str(warning.message)
    assert "gpu_options.allow_growth" in str(warning.message)


def test_ranks_and_names_map_both_ways():
    layout = Layout((("chief", 1), ("idle", 0), ("worker", 3), ("ps", 2)))
    assert str(layout.tasks()[4]) == "/job:ps/replica:0/task:0/device:CPU:0"
    assert [layout.rank_of(TaskId.named(str(task))) for task in layout.tasks()] == list(range(6))
    assert TaskId.named("/job:ps/task:1") == TaskId("ps", 1)
    for bad in "ps", "/job:ps/replica:1/task:0", "/job:ps/task:0/device:GPU:0", 3:
        with pytest.raises(InvalidArgumentError, match="a device name reads"):
            TaskId.named(bad)
