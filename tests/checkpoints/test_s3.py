import importlib.util
import os
import shutil
import subprocess
import sys

import pytest
from checkpoints.support import DEADLINE, TESTS, child

ISOLATED = TESTS.parent / "scripts" / "isolated"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS's `weed` is not on PATH")
@pytest.mark.skipif(not importlib.util.find_spec("s3fs"), reason="s3fs is not installed")
def test_on_a_real_s3_server(tmp_path):
    """Runs s3_cases.py with its server in a network namespace that has only loopback."""
    with child(ISOLATED, "readlink", "/proc/self/ns/net") as probe:
        namespace = probe.communicate(timeout=DEADLINE)[0].decode().strip()
    if namespace == os.readlink("/proc/self/ns/net"):
        pytest.skip("a private network namespace is not permitted")
    # The server names its sockets in /tmp after its four ports, so runs must not share them.
    port = 10_000 + 4 * (os.getpid() % 2500)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    cases = ["--noconftest", "--tb=short", "checkpoints/s3_cases.py"]
    with child(ISOLATED, *pytest_command, *cases, env=environment, stderr=subprocess.STDOUT) as run:
        output = run.communicate(timeout=3 * DEADLINE)[0].decode()
    assert run.returncode == 0, output
