from paradev.collectives.pairs import Key  # noqa # SHIM
