"""The conformance tests on a build with the address and undefined-behaviour sanitizers."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ranks.launching import COLLECTIVES, TESTS, assert_all_pass

import paradev

pytestmark = [pytest.mark.job, pytest.mark.slow]

FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-ffp-contract=off"]

# Only the ranks get the sanitizers' runtime, which has to be loaded before anything else.
WRAPPER = """
import os, sys
os.environ.update({environment!r})
main = '''
import sys, pytest
code = pytest.main()
from paradev.native import _native
assert _native.__file__ == {library!r}
sys.exit(code)
'''
os.execv(sys.executable, [sys.executable, "-c", main, *sys.argv[3:]])
"""


def gcc(*arguments):
    done = subprocess.run(["gcc", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    """A script that runs `-m pytest ...` on a sanitized copy of the package."""
    if not shutil.which("gcc") or not os.path.isabs(runtime := gcc("-print-file-name=libasan.so")):
        pytest.skip("needs gcc and its libasan")
    root = tmp_path_factory.mktemp("sanitized")
    ignored = shutil.ignore_patterns("*.so")
    package = shutil.copytree(Path(paradev.__file__).parent, root / "paradev", ignore=ignored)
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]

    def build(source):
        gcc(*FLAGS, *includes, "-g1", "-O1", "-fPIC", "-c", source, "-o", source.with_suffix(".o"))
        return source.with_suffix(".o")

    def link(folder, name):
        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(build, folder.glob("*.c")))
        library = package / "native" / f"{name}{sysconfig.get_config_var('EXT_SUFFIX')}"
        gcc(*FLAGS, "-shared", *objects, "-o", library)
        return library

    library = link(package / "native", "_native")
    link(package / "native" / "scans", "_scans")
    environment = {
        # The runtime looks for C++'s `throw` as it starts, and optree will need it later.
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "PYTHONPATH": str(root),
        "PYTHONMALLOC": "malloc",  # Python's own pools would hide overruns of small blocks.
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=32:malloc_context_size=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    script = root / "wrapper.py"
    script.write_text(WRAPPER.format(environment=environment, library=str(library)))
    return script


@pytest.mark.parametrize(
    ("ranks", "names"),
    [(3, ["reductions", "moves", "mismatch", "pairs", "outs", "folds"]), (2, ["reductions"])],
)
def test_sanitizers_find_nothing(tmp_path, wrapper, ranks, names):
    files = [COLLECTIVES / f"test_{name}.py" for name in names]
    # A sanitizer writes its report and ends the process, so pytest must not hold the output.
    options = ["-k", "[auto and not torch", "--capture=no"]
    assert_all_pass(tmp_path, ranks, *files, *options, wrapper=[wrapper])


def run_in_one_process(tmp_path, wrapper, *arguments):
    options = ["--capture=no", "-p", "no:cacheprovider"]
    command = [sys.executable, wrapper, "-m", "pytest", *arguments, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_sanitizers_find_nothing_across_hosts(tmp_path, wrapper):
    file = TESTS / "simulation" / "test_placements.py"
    assert "4 passed" in run_in_one_process(tmp_path, wrapper, file, "-k", "abba or abcdefb")
    assert "2 passed" in run_in_one_process(tmp_path, wrapper, file.with_name("test_letters.py"))


def test_sanitizers_find_nothing_in_a_rollback(tmp_path, wrapper):
    file = TESTS / "recovery" / "test_journal.py"
    assert " passed" in run_in_one_process(tmp_path, wrapper, file)
