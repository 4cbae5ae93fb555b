"""Torch's launcher, and the variables that it or a pod leaves behind."""

import os
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from jobs import Job, run_script

import paradev

pytestmark = pytest.mark.torch

TORCHRUNS = {"TORCHELASTIC_RUN_ID": "none", "RANK": "1", "WORLD_SIZE": "4"}
OPEN = "import paradev; print('size', paradev.ParallelDevice().size)"


@pytest.mark.job
@pytest.mark.slow
def test_torchruns_workers_are_refused_but_not_their_subprocesses(tmp_path):
    (tmp_path / "worker.py").write_text(f"""if True:
        import subprocess, sys, paradev
        subprocess.run([sys.executable, "-c", {OPEN!r}], check=True)
        try:
            paradev.ParallelDevice()
        except paradev.FailedPreconditionError as error:
            print(error)
    """)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    command += ["--master-addr=127.0.0.1", f"--log-dir={tmp_path}", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    with Job([*command, "sh", "-c", f"{sys.executable} worker.py; exit $?"], cwd=tmp_path) as job:
        result = job.finish()
    assert result.code == 0, result
    assert result.stdout.count("size 1") == 2, result
    assert result.stdout.count("Run `paradev run -n 2 SCRIPT`") == 2, result


def test_a_torchrun_of_one_is_a_job_of_one_and_a_pod_is_warned(caplog):
    with mock.patch.dict(os.environ, TORCHRUNS | {"RANK": "0", "WORLD_SIZE": "1"}):
        paradev.ParallelDevice().close()
    assert not caplog.text
    with mock.patch.dict(os.environ, RANK="1", WORLD_SIZE="77"):
        for _ in range(2):
            paradev.ParallelDevice().close()
    assert caplog.text.count("WORLD_SIZE is 77") == 1
    with (
        mock.patch.dict(os.environ, TORCHRUNS),
        pytest.raises(paradev.FailedPreconditionError, match="torchrun started 4"),
    ):
        dist.init_process_group("paradev")


@pytest.mark.job
@pytest.mark.slow
def test_inherited_variables_do_not_beat_the_launchers(tmp_path):
    source = """
    import os, torch.distributed as dist, paradev
    try:
        dist.init_process_group("paradev", rank=1, world_size=4)
    except paradev.FailedPreconditionError as error:
        assert "inherited" in str(error) and "torchrun" not in str(error), error
        dist.init_process_group("paradev")
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        print(dist.get_rank(), [int(os.environ[name]) for name in names], flush=True)
    """
    env = TORCHRUNS | {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    result = run_script(tmp_path, source, 2, "mpirun", env)
    assert result.code == 0, result
    for line in "0 [0, 2, 0, 2]", "1 [1, 2, 1, 2]":
        assert line in result.stdout, result
