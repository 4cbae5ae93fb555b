import cloudpickle
import pytest

import paradev


@pytest.fixture(scope="module")
def workers(request):
    """Three ranks for all of a module's tests, which cannot import it and so get it by value."""
    cloudpickle.register_pickle_by_value(request.module)
    with paradev.spawn(3, timeout=60) as device:
        yield device
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture
def device(workers):
    with workers.split(0) as device:
        yield device
