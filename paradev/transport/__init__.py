"""How bytes get from process to process: through MPI, or through shared memory.

Control messages go through a `hub`, whose `mailbox` cuts them into pieces for the `mpi` wire. A
device's data goes through one of the `channels`: `shared_memory` within a host, and the frames of
native/link.h among hosts. `lifetime` owns the hubs of the process, and ends them at exit.
"""
