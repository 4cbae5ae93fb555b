from paradev.collectives.failures.errors import departure_error  # noqa # SHIM
