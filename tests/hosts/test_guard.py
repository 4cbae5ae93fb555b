from pathlib import Path

import pytest
from hosts.launching import start

pytestmark = [pytest.mark.job, pytest.mark.hosts, pytest.mark.slow]

RANKS = Path(__file__).parents[1] / "guard" / "ranks"


def test_guarded_collectives_are_right_and_checked_on_uneven_hosts(network, tmp_path):
    files = [RANKS / f"test_{name}.py" for name in ("buffers", "objects", "mismatches")]
    words = ["--guard", "--hosts", "host0:2,host1:1", "-m", "pytest", "--with-mpi", "-q", *files]
    for plugin in "cacheprovider", "hypothesispytest", "anyio", "xdist":
        words += ["-p", f"no:{plugin}"]
    with start(network, tmp_path, *words, env={"PARADEV_GUARD_ROUNDS": 5}) as job:
        result = job.finish()
    assert result.code == 0, result
    assert result.stdout.count(" passed") == 3, result
