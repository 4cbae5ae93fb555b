"""Launches the tests in ranks/, which run on every rank, and one that is too large for them."""

import re

import psutil
import pytest
from jobs import MPI, run_script
from ranks.launching import (
    COLLECTIVES,
    OVER_MESSAGES,
    TESTS,
    assert_all_pass,
    every_count_and_transport,
    over,
)

pytestmark = pytest.mark.job

PROPERTIES = COLLECTIVES / "test_properties.py"


def test_the_quick_files_on_two_ranks(tmp_path):
    names = "mismatch", "outs", "folds", "pairs", "pending", "pending_pairs", "split"
    files = [COLLECTIVES / f"test_{name}.py" for name in names]
    assert_all_pass(tmp_path, 2, *files, "-k", f"not torch and not {OVER_MESSAGES}")


@every_count_and_transport
@pytest.mark.slow
def test_on_every_rank(tmp_path, ranks, transport):
    assert_all_pass(tmp_path, ranks, COLLECTIVES, *over(transport))


@pytest.mark.parametrize("ranks", [1, 4, 5])
@pytest.mark.slow
def test_properties_on_other_rank_counts(tmp_path, ranks):
    skippers = (
        f"{COLLECTIVES}/test_abort.py::test_ranks_that_skip_a_barrier_are_named_by_all_the_others"
    )
    assert_all_pass(tmp_path, ranks, PROPERTIES, *[skippers] * (ranks == 4))


@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI is told to use TCP in this way")
@pytest.mark.slow
def test_properties_and_thresholds_over_tcp(tmp_path):
    files = [
        PROPERTIES,
        *(COLLECTIVES / f"test_{name}.py" for name in ("reductions", "moves", "pairs")),
    ]
    chosen = "[mpi and (numpy_gives or threshold or every_size)"
    tcp = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    assert_all_pass(tmp_path, 3, *files, "-k", chosen, env=tcp)


@pytest.mark.parametrize(
    ("ranks", "test"),
    [(2, "assert MPI.COMM_WORLD.rank == 0"), (1, "pytest.skip()")],
    ids=["one fails", "none ran"],
)
@pytest.mark.slow
def test_a_run_counts_only_if_every_rank_passed_something(tmp_path, ranks, test):
    file = tmp_path / "test_inner.py"
    file.write_text(f"import pytest\nfrom mpi4py import MPI\ndef test_inner(): {test}\n")
    with pytest.raises(AssertionError, match=r"1 failed|1 skipped"):
        assert_all_pass(tmp_path, ranks, file)


@pytest.mark.slow
def test_a_broadcast_beyond_two_gibibytes_arrives_whole(tmp_path):
    if psutil.virtual_memory().available < 8 << 30:
        pytest.skip("needs 8 GiB of free memory")
    source = """
        import numpy as np
        import paradev
        import xxhash

        data = None
        for transport in "auto", "mpi":
            with paradev.ParallelDevice(transport=transport, timeout=300) as device:
                if device.rank == 0 and data is None:
                    data = np.arange(2**28 + 1, dtype=np.uint64).view(np.uint8)
                    print(len(data), xxhash.xxh3_64_hexdigest(data))
                found = device.broadcast(data)
                print(len(found), xxhash.xxh3_64_hexdigest(found))
                del found
    """
    result = run_script(tmp_path, source, 2, timeout=600)
    assert result.code == 0, result
    sent, *kept = result.lines(0)
    assert sent.startswith(f"{2**31 + 8} ")
    assert kept == result.lines(1) == [sent, sent]


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_manual_runs(tmp_path, ranks):
    page = (TESTS.parent / "docs" / "collectives.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    result = run_script(tmp_path, "\n".join(examples), ranks, "paradev" if ranks > 1 else "python")
    assert result.code == 0, result
