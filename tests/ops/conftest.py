from executor.fixtures import *  # noqa: F403
