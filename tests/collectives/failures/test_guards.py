"""Guards that must hold however MPI is configured, and whatever a rank's other threads do."""

import jobs
import pytest
from jobs import run_script

pytestmark = pytest.mark.job


@pytest.mark.skipif(jobs.MPI != "openmpi", reason="these are Open MPI's settings")
@pytest.mark.slow
def test_frames_fit_the_lowest_eager_limit_that_any_ranks_file_sets(tmp_path):
    source = """
        import os
        import numpy as np
        import paradev

        limit = 20_000 if os.environ["OMPI_COMM_WORLD_RANK"] == "1" else 40_000
        with open(f"{limit}.conf", "w") as file:
            file.write(f"btl = self,tcp\\nbtl_tcp_eager_limit = {limit}\\n")
        os.environ["OMPI_MCA_mca_base_param_files"] = os.path.abspath(file.name)
        del os.environ["OMPI_MCA_btl"]
        with paradev.ParallelDevice(transport="mpi", timeout=120) as device:
            assert 10_000 < device._group.hub.piece_bytes < 20_000
            x = np.arange(100_000)
            assert (device.all_reduce(x * (device.rank + 1)) == 3 * x).all()
            other = 1 - device.rank
            assert (device.send_recv(x + other, dest=other, source=other) == x + device.rank).all()
    """
    result = run_script(tmp_path, source, 2, "mpirun", options=["--with-ft", "ulfm"])
    assert result.code == 0, result


def test_shrink_waits_for_a_call_of_another_thread_to_end(tmp_path):
    source = """
        import threading, time
        import numpy as np
        import pytest
        import paradev

        with paradev.ParallelDevice(timeout=120) as device:
            group, is_inside, has_agreed = device._group, threading.Event(), threading.Event()
            epochs, renew = [], group.install_view

            def linger(call):
                is_inside.set()
                has_agreed.wait()
                time.sleep(0.1)  # in which a renewal that did not wait would happen
                epochs.append(group.ledger.epoch)
                call.meet()

            def work():
                with pytest.raises(paradev.FailedPreconditionError, match="called shrink"):
                    group.run("linger", linger)

            group.install_view = lambda *arguments: (has_agreed.set(), renew(*arguments))
            thread = threading.Thread(target=work)
            thread.start()
            is_inside.wait()
            from mpi4py import MPI
            MPI.COMM_WORLD.Barrier()  # A peer's shrink would keep the call from ever beginning.
            device.shrink()
            thread.join()
            assert epochs == [0]
            assert device.all_reduce(np.arange(2) + device.rank).tolist() == [1, 3]
    """
    result = run_script(tmp_path, source, 2)
    assert (result.code, result.stderr) == (0, ""), result
