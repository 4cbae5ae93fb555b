import re
from xml.etree import ElementTree

import pytest
from jobs import start_program

pytestmark = pytest.mark.job

OUTCOMES = """
import glob, os, signal, types
import pytest
import paradev
from paradev.testing import Fault, trial

@pytest.fixture(autouse=True)
def only_on_ranks(request):
    assert ("PARADEV_MEMBER" in os.environ) == bool(request.node.get_closest_marker("ranks"))

@pytest.mark.ranks(2)
def test_fails(device):
    assert device.rank != 1, "bad shard"
    device.barrier()

@pytest.mark.ranks(2)
def test_kills(device):
    if device.rank == 1:
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)
    device.barrier()

# The watchdog's clock leaps past the deadline once both ranks are stuck, however slowly they start.
trial.time = types.SimpleNamespace(monotonic=lambda: 1000 * (len(glob.glob("stuck *")) == 2))

@pytest.mark.ranks(2, timeout=800)
def test_deadlocks(device):
    open(f"stuck {device.rank}", "w").close()
    device.recv(1 - device.rank, timeout=900)  # so that it is left to the watchdog

@pytest.mark.parametrize(
    "size", [pytest.param(n, marks=pytest.mark.ranks(n), id=f"of {n}::") for n in (1, 3)]
)
def test_passes(device, shared_tmp_path, tmp_path, size):
    for folder in shared_tmp_path, tmp_path:
        (folder / str(device.rank)).touch()
    assert device.all_reduce(1) == size
    assert (len(os.listdir(shared_tmp_path)), len(os.listdir(tmp_path))) == (size, 1)

@pytest.mark.ranks(3, faults=[Fault("kill", rank=0, collective=1), "hang:rank=1,collective=1"])
def test_planned(device):
    with pytest.raises(paradev.UnavailableError):
        device.barrier()

@pytest.mark.ranks(2, faults=["exit:rank=1,collective=1", "kill:rank=0,step=7"])
def test_unprepared(device):
    device.barrier()

@pytest.mark.ranks(1, faults="kill:rank=0,collective=1")
def test_no_survivor(device):
    device.barrier()

@pytest.mark.ranks(2)
def test_skips(device):
    if device.rank == 1:
        pytest.skip("no data here")
    device.barrier()

@pytest.mark.skip(reason="not today")
@pytest.mark.ranks(2)
def test_marked_to_skip(device):
    assert False

@pytest.mark.xfail(raises=KeyError, reason="known")
@pytest.mark.ranks(2)
def test_xfails(device):
    {0: 0}[device.rank]
    device.barrier()

@pytest.mark.xfail(strict=True)
@pytest.mark.ranks(1)
def test_xpasses():
    pass

@pytest.mark.ranks(1)
def test_leaves_early():
    os._exit(0)

@pytest.mark.ranks(2, faults=["kill:rank=2,step=1"])
def test_bad_fault():
    pass

@pytest.mark.ranks()
def test_bad_mark():
    pass

@pytest.mark.ranks(2, restarts=1, faults=["kill:rank=1,collective=2"])
def test_restarts(device, shared_tmp_path, tmp_path):
    assert not os.listdir(tmp_path)
    for folder in shared_tmp_path, tmp_path:
        (folder / str(os.getpid())).touch()
    device.barrier()
    device.barrier()
    assert len(os.listdir(shared_tmp_path)) == 4

@pytest.mark.ranks(1, restarts=1)
def test_passes_only_when_retried(shared_tmp_path):
    (shared_tmp_path / str(os.getpid())).touch()
    assert len(os.listdir(shared_tmp_path)) == 2, "first try"

@pytest.mark.ranks(1, restarts=1, faults=["kill:rank=0,collective=1"])
def test_dies_after_its_restart(device):
    device.barrier()
    os.kill(os.getpid(), signal.SIGKILL)

@pytest.mark.ranks(1, restarts=-1)
def test_bad_restarts():
    pass

class TestOwnFixture:
    @pytest.fixture
    def device(self):
        yield "mine"
        raise OSError("untidy")

    @pytest.mark.ranks(1)
    def test_teardown(self, device):
        assert device == "mine"

def test_unmarked(device, shared_tmp_path):
    import sys
    assert (device.size, os.listdir(shared_tmp_path)) == (1, [])
    assert "mpi4py.MPI" not in sys.modules
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Each test's outcome and message, as JUnit gives them."""
    folder = tmp_path_factory.mktemp("suite")
    (folder / "test_suite.py").write_text(OUTCOMES)
    options = ["--junitxml=out.xml", "--basetemp=temp", "-o", "junit_logging=all", "-Werror"]
    options += ["-p", "no:hypothesispytest", "-p", "no:anyio"]  # which every rank would import
    with start_program(folder, ["-m", "pytest", *options], 1, "python") as job:
        result = job.finish(600)
    assert result.code == 1, result
    cases = {}
    for case in ElementTree.parse(folder / "out.xml").iter("testcase"):
        marks = [child for child in case if not child.tag.startswith("system-")]
        assert len(marks) <= 1, result
        outcome = marks[0].get("type", marks[0].tag) if marks else "passed"
        cases[case.get("name")] = (
            outcome,
            "".join([*case.itertext(), *(m.get("message") for m in marks)]),
        )
    return cases


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "outcome", "phrases"),
    [
        (
            "fails",
            "failure",
            [
                "rank 1 failed: AssertionError: bad shard",
                "assert 1 != 1",
                "rank 0 failed: AbortedError",
            ],
        ),
        (
            "kills",
            "failure",
            ["rank 1 died of SIGKILL", "rank 0 failed: UnavailableError", "[1] last words"],
        ),
        (
            "deadlocks",
            "failure",
            ["rank 0 was still running after 800 s", "rank 1 was still", "in test_deadlocks"],
        ),
        ("passes[of 1::]", "passed", []),
        ("passes[of 3::]", "passed", []),
        ("planned", "passed", ["injecting kill:rank=0", "injecting hang:rank=1"]),
        (
            "unprepared",
            "failure",
            ["rank 0 failed: UnavailableError", "kill:rank=0,step=7 never fired"],
        ),
        ("no_survivor", "failure", ["no rank alive"]),
        ("skips", "pytest.skip", ["no data here", "test_suite.py"]),
        ("marked_to_skip", "pytest.skip", ["not today"]),
        ("xfails", "pytest.xfail", ["known"]),
        ("xpasses", "failure", ["XPASS(strict)"]),
        ("leaves_early", "failure", ["rank 0 exited with code 0 before it finished"]),
        ("bad_fault", "failure", ["the job's ranks are 0 to 1"]),
        ("bad_mark", "failure", ["timeout=60): missing 1 required positional argument: 'n'"]),
        ("restarts", "passed", ["injecting kill:rank=1", "restart 1 of 1"]),
        ("passes_only_when_retried", "failure", ["first try", "before restart 1"]),
        ("dies_after_its_restart", "failure", ["rank 0 died of SIGKILL"]),
        ("bad_restarts", "failure", ["restarts must be a whole number, 0 or more, not -1"]),
        ("teardown", "failure", ["rank 0 failed in teardown: OSError: untidy"]),
        ("unmarked", "passed", []),
    ],
)
def test_plain_pytest_gives_one_report_for_all_ranks(report, name, outcome, phrases):
    found, text = report[f"test_{name}"]
    assert found == outcome, text
    for phrase in phrases:
        assert phrase in text


@pytest.mark.slow
def test_under_mpirun_a_marked_test_runs_once_beside_those_of_pytest_mpi(tmp_path):
    (tmp_path / "test_suite.py").write_text("""
import pytest

@pytest.mark.ranks(3)
def test_marked(device):
    with open("runs", "a") as runs:
        print(device.rank, "of", device.size, file=runs)

@pytest.mark.mpi
def test_in_place(device, shared_tmp_path):
    assert device.size == 2
    assert device.broadcast(str(shared_tmp_path)) == str(shared_tmp_path)
""")
    program = ["-m", "pytest", "--with-mpi", "-q"]
    env = {"PYTEST_DEBUG_TEMPROOT": tmp_path}
    with start_program(tmp_path, program, 2, "mpirun", env) as job:
        result = job.finish()
    assert (result.code, result.stdout.count("2 passed")) == (0, 2), result
    assert sorted((tmp_path / "runs").read_text().splitlines()) == ["0 of 3", "1 of 3", "2 of 3"]


def test_a_run_that_uses_none_of_paradev_loads_only_the_hooks(tmp_path):
    (tmp_path / "test_suite.py").write_text("""
import sys

def test_plain(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("paradev.testing.plugin")
    print("loaded", *(name for name in sys.modules if name.startswith(("paradev.", "numpy"))))
""")
    program = ["-m", "pytest", "-s", "-p", "paradev.testing.plugin"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}  # Another plugin may load numpy.
    with start_program(tmp_path, program, 1, "python", env) as job:
        result = job.finish()
    assert result.code == 0, result
    loaded = set(re.search("loaded (.*)", result.stdout)[1].split())
    by_the_package = {"paradev.transport", "paradev.transport.exit_hook"}
    assert loaded - by_the_package == {"paradev.testing", "paradev.testing.plugin"}
