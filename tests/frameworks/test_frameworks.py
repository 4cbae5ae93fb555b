"""Scripts for torch and its libraries under the guard. Imports cost most, so jobs are few."""

import re
from pathlib import Path

import pytest
from jobs import run_script, start_program

pytestmark = pytest.mark.job

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def compiler_cache(tmp_path, monkeypatch):
    """An optimiser makes this folder, which would count as left behind by the job."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def finish(tmp_path, program, ranks, *arguments, **options):
    with start_program(tmp_path, program, ranks, *arguments, **options) as job:
        result = job.finish(900)
    assert result.code == 0, result
    return result


@pytest.mark.torch
@pytest.mark.slow
def test_the_libraries_match_one_process_and_their_recipes_survive_kills(tmp_path):
    finish(tmp_path, [HERE / "recipes.py"], 1, "python")
    result = finish(tmp_path, [HERE / "killed.py"], 2, options=["--guard", "--restarts", "1"])
    assert len(re.findall(r"\b\d+ passed.* in \d", result.stdout)) == 2, result
    assert "rank 1 died of SIGKILL" in result.stderr, result
    for rank in range(2):
        assert [line for line in result.lines(rank) if " resumed with " in line] == [
            "plain resumed with [4] steps to go",
            "trainer resumed with [3] steps to go",
            "accelerate resumed with [4] steps to go",
            "lightning resumed with [4] steps to go",
        ], result


@pytest.mark.torch
@pytest.mark.slow
def test_groups_and_sharded_models_under_a_plain_launcher(tmp_path):
    """Neither torch's autoloading nor the variables of a pod may matter."""
    program = ["-m", "paradev.guard", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    program += ["--disable-plugin-autoload", "--color=no"]
    program += [HERE / "ranks" / "test_groups.py", HERE / "ranks" / "test_sharding.py"]
    env = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    result = finish(tmp_path, program, 2, "mpirun", env)
    assert len(re.findall(r"\b\d+ passed.* in \d", result.stdout)) == 2, result


@pytest.mark.parametrize(("options", "size"), [(["--guard"], "1"), ([], None)])
def test_a_script_without_torch_does_not_import_it(tmp_path, options, size):
    source = """
    import os, sys
    print(os.environ.get("WORLD_SIZE"), "torch" in sys.modules)
    """
    result = run_script(tmp_path, source, 1, options=options)
    assert (result.code, result.lines(0)) == (0, [f"{size} False"]), result
