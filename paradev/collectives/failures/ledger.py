from paradev.collectives.ledger import Abort as Abort, Manner as Manner  # noqa # SHIM
