import pytest
from hosts.launching import start, write

pytestmark = [pytest.mark.job, pytest.mark.hosts, pytest.mark.slow]


def test_a_cycle_through_two_hosts_and_three_devices_ends_the_job(network, tmp_path):
    source = """
        import paradev

        with paradev.ParallelDevice() as device, paradev.ParallelDevice() as twin:
            column = device.split(device.rank % 2)
            if device.rank == 1:
                column.barrier()
            elif device.rank == 3:
                twin.recv(2)
            elif device.rank == 2:
                device.recv(1)
            device.barrier()
    """
    (tmp_path / "hosts").write_text("host0:2\nhost1:2\n")
    with start(network, tmp_path, "--hostfile", "hosts", write(tmp_path, source)) as job:
        result = job.finish()
    assert result.code == 1, result
    text = " ".join(result.stderr.split())
    assert "barrier #1 on a device of members 1, 3 waits for member 3 script.py:7" in text, result
    assert "recv from rank 2 on a device of members 0-3 waits for member 2 script.py:9" in text
    assert "recv from rank 1 on a device of members 0-3 waits for member 1 script.py:11" in text
