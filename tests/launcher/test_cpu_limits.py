"""A container's CPU limit counts as its number of cores."""

import os

import pytest
import threadpoolctl

from paradev.process import cgroups
from paradev.process.cgroups import Quota
from paradev.transport import peers

VERSION_1 = "cgroup cgroup rw,cpu,cpuacct"
VERSION_2 = "cgroup2 cgroup2 rw"


def version_1(allowed):
    return {"cpu.cfs_quota_us": allowed, "cpu.cfs_period_us": 50_000}


def version_2(allowed):
    return {"cpu.max": f"{allowed} 50000"}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Lays out the kernel's files for a machine of 64 cores."""

    def lay_out(membership, root, kind, groups):
        mount = tmp_path / "control groups"
        for group, files in groups.items():
            (mount / group).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (mount / group / name).write_text(f"{value}\n")
        place = str(mount).replace(" ", r"\040")
        (tmp_path / "cgroup").write_text(f"{membership}\n")
        (tmp_path / "mountinfo").write_text(
            "20 1 0:20 / /nowhere rw - cgroup cgroup rw,cpuset\n"
            "21 1 0:21 / /mnt rw - tmpfs  rw\n"
            f"22 1 0:22 {root} {place} rw shared:9 - {kind}\n"
        )

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    return lay_out


@pytest.mark.parametrize(
    ("membership", "root", "kind", "groups", "cores"),
    [
        ("0::/", "/", VERSION_2, {"": version_2(200_000)}, 4),
        ("0::/", "/", VERSION_2, {"": version_2("max")}, 64),
        ("0::/", "/", VERSION_2, {"": version_2(5_000)}, 1),
        ("0::/", "/", VERSION_2, {"": version_2(5_000_000)}, 64),
        ("0::/a/b:c", "/", VERSION_2, {"a": version_2(175_000), "a/b:c": version_2(400_000)}, 3),
        ("0::/a/b", "/", VERSION_2, {"a/b": {}, "a/c": version_2(50_000)}, 64),
        ("0::/../b", "/", VERSION_2, {"": version_2(50_000)}, 64),
        ("3:cpu,cpuacct:/docker/a\n0::/", "/docker/a", VERSION_1, {"": version_1(100_000)}, 2),
        ("3:cpu,cpuacct:/a/b", "/", VERSION_1, {"a": version_1(250_000), "a/b": version_1(-1)}, 5),
        ("3:cpu,cpuacct:/b", "/a", VERSION_1, {"": version_1(50_000)}, 64),
    ],
)
def test_the_tightest_limit_above_a_process_counts(
    container, membership, root, kind, groups, cores
):
    container(membership, root, kind, groups)
    assert cgroups.usable_cores() == cores


@pytest.mark.usefixtures("container")
def test_without_control_groups_every_core_counts():
    assert cgroups.usable_cores() == 64


@pytest.mark.parametrize(
    ("quotas", "share"),
    [
        ([[], []], 32),
        ([[Quota(1, 1.5)], [Quota(1, 1.5)]], 0.75),
        ([[Quota(1, 2)], [Quota(2, 2)]], 2),
        ([[Quota(1, 2), Quota(3, 3)], [Quota(2, 2), Quota(3, 3)]], 1.5),
    ],
)
def test_ranks_divide_only_the_quotas_that_they_share(quotas, share):
    ranks = [
        peers.ProcessInfo(0, "a", "a", 0, frozenset(range(64)), "a", tuple(own)) for own in quotas
    ]
    assert peers.cores_per_rank(ranks) == share


def test_a_lone_rank_keeps_its_blas_within_the_quota(container, monkeypatch):
    container("0::/", "/", VERSION_2, {"": version_2(50_000)})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    for name in peers.BLAS_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with threadpoolctl.threadpool_limits(2):
        peers.share_blas_threads([peers.this_process(0)])
        assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {1}
