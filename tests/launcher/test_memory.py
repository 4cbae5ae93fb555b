import os

import pytest
from jobs import PARADEV, Job, run_script

from paradev.process import cgroups

pytestmark = pytest.mark.job


@pytest.fixture
def small_cgroup():
    """A group of 200 MiB without swap, inside this process's own."""
    parents = cgroups.folders("memory")
    if not parents or not os.access(parents[0] / "memory.limit_in_bytes", os.W_OK):
        pytest.skip("a memory cgroup of version 1 cannot be made here")
    group = parents[0] / f"paradev-test-{os.urandom(4).hex()}"
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(200 << 20))
        (group / "memory.swappiness").write_text("0")
        yield group
    finally:
        group.rmdir()


def test_a_kill_for_lack_of_memory_is_reported_as_one(tmp_path, small_cgroup):
    (tmp_path / "script.py").write_text("data = b'x' * (400 << 20)")
    inside = ["sh", "-c", 'echo $$ >"$0"/cgroup.procs && exec "$@"', small_cgroup]
    with Job([*inside, *PARADEV, "run", "-n", 1, tmp_path / "script.py"]) as job:
        result = job.finish()
    assert result.code == 137, result
    assert "SIGKILL, probably for lack of memory, which has run out in its cgroup" in result.stderr


def test_another_kill_is_not(tmp_path):
    result = run_script(tmp_path, "import os; os.kill(os.getpid(), 9)", 1)
    assert result.stderr == "paradev: rank 0 died of SIGKILL\n"
