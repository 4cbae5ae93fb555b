from paradev.collectives.membership.consensus import Decision  # noqa # SHIM
