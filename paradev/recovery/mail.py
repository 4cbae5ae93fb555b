from paradev.collectives.membership.messages import MessageTracker as Mail, Tally  # noqa # SHIM
