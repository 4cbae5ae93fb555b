from paradev.collectives.membership import Membership, Purpose, manner_of_loss  # noqa # SHIM
