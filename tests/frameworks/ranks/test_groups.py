"""Which requests get our backend under the guard."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # It stands in for NCCL.
from torch.distributed import init_process_group, new_group
from torch.distributed.device_mesh import init_device_mesh

import paradev
from paradev.torch.process_group import ProcessGroup
from paradev_autoload import guarded

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@pytest.fixture(scope="module", autouse=True)
def with_mpis_own_ports_open():
    paradev.ParallelDevice().close()


@pytest.fixture(autouse=True)
def with_no_group_and_no_new_port():
    before = {link.laddr for link in psutil.Process().net_connections()}
    yield
    assert {link.laddr for link in psutil.Process().net_connections()} <= before
    if dist.is_initialized():
        dist.destroy_process_group()


def assert_ours(group):
    assert isinstance(group, ProcessGroup)
    assert dist.get_backend(group) == "paradev"
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=group)
    assert total == sum(dist.get_process_group_ranks(group))


@pytest.mark.skipif(RANK > 0, reason="one import of torch is enough")
def test_a_worker_that_is_spawned_before_any_group_is_told_what_to_do(monkeypatch):
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        start = pool.submit(init_process_group, "gloo", f"file://{os.getcwd()}/store", None, 1, 0)
        with pytest.raises(paradev.FailedPreconditionError, match=r"replace `spawn\(main"):
            start.result()


def test_torchruns_variables_are_set():
    assert (os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]) == (str(RANK), str(SIZE))
    assert os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT"}
    assert dist.is_backend_available("mpi")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "gloo", "init_method": "env://"},
        {"backend": "GLOO", "rank": RANK, "world_size": SIZE, "init_method": "tcp://127.0.0.1:1"},
        {"backend": dist.Backend.MPI},
        {"backend": "cpu:gloo"},
        {"backend": "paradev"},
        {"device_id": torch.device("cpu")},
    ],
)
def test_a_world_for_the_cpu_is_ours(options):
    init_process_group(**options)
    assert (dist.get_rank(), dist.get_world_size()) == (RANK, SIZE)
    assert_ours(dist.group.WORLD)
    for backend in None, "gloo", "mpi":
        assert_ours(new_group(backend=backend))


def test_a_mesh_starts_our_world_and_groups():
    mesh = init_device_mesh(
        "cpu", (1, SIZE), mesh_dim_names=("a", "b"), backend_override={"b": "gloo"}
    )
    for group in dist.group.WORLD, *mesh.get_all_groups():
        assert_ours(group)


def test_nccl_is_left_to_torch():
    for backend in "nccl", "cpu:gloo,cuda:nccl":
        assert not guarded.takes_world(backend, None)
    assert not guarded.takes_world(None, torch.device("cuda", 0))
    with mock.patch("torch.accelerator.is_available", return_value=True):
        assert not guarded.takes_world(None, None)
    init_process_group("gloo")
    assert not isinstance(new_group(backend="fake"), ProcessGroup)
    assert_ours(new_group())


def test_a_gloo_group_beside_another_world_is_ours():
    init_process_group("fake", rank=SIZE - 1 - RANK, world_size=SIZE)
    assert not isinstance(dist.group.WORLD, ProcessGroup)
    assert_ours(new_group(backend="gloo"))
    last = new_group([SIZE - 1], backend="gloo")
    if RANK == 0:
        assert_ours(last)
    else:
        assert last == dist.GroupMember.NON_GROUP_MEMBER
    assert not isinstance(new_group(), ProcessGroup)


def test_a_mismatch_is_an_error():
    init_process_group("gloo")
    with pytest.raises(paradev.InvalidArgumentError, match="shape"):
        dist.all_reduce(torch.zeros(RANK + 1))
