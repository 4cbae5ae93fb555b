import pytest
from jobs import start_script

pytestmark = pytest.mark.job


def test_only_segments_of_mpi_that_nobody_uses_are_removed(tmp_path):
    source = """
        import os, time
        for name in "mpich_shm_1f_0", "mpich_shm_2f_0", "results":
            with open(f"/dev/shm/{name}-{os.path.basename(os.getcwd())}", "w") as file:
                file.write("data")
        print("made")
        while not os.path.exists("go"):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    """
    with start_script(tmp_path, source, 1) as job:
        job.wait_for("made")
        unused, used, foreign = (
            job.shared_memory / f"{name}-{tmp_path.name}"
            for name in ("mpich_shm_1f_0", "mpich_shm_2f_0", "results")
        )
        with used.open():  # As another job would.
            (tmp_path / "go").touch()
            job.finish()
        assert not unused.exists()
        assert used.read_text() == foreign.read_text() == "data"
        used.unlink()
        foreign.unlink()
