from paradev.core.dispatch import Follower as Follower  # SHIM
