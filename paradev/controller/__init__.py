"""One process drives the ranks of a device.

    controller                                     each worker
    device ─ context ─ queue ─ lane ─ session ═══ worker ─ runner ─ handlers ─ the rank's device
                                             connection

A tensor on the controller is a number, under which each worker keeps its component. An op is an
instruction on a *lane*: an ordered series that one thread of each worker runs. Lanes run side by
side. Workers acknowledge how far they are, and add a reply or a failure where there is one.
"""
