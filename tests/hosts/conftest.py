import pytest
from hosts.network import Network, why_unavailable


@pytest.fixture
def network():
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network(3) as network:
        yield network
