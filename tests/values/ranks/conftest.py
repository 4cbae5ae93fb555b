from ranks.fixtures import *  # noqa: F403
