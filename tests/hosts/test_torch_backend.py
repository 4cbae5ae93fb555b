"""The torch.distributed backend on two hosts."""

import pytest
from hosts.launching import start, write
from pytorch.test_backend_jobs import STORE_AND_DEATHS, check_store_and_deaths

pytestmark = [pytest.mark.job, pytest.mark.hosts, pytest.mark.slow, pytest.mark.torch]


def test_the_store_and_new_groups_span_hosts(network, tmp_path):
    script = write(tmp_path, STORE_AND_DEATHS)
    with start(network, tmp_path, "--hosts", network.slots([2, 1]), script) as job:
        check_store_and_deaths(job.finish())
