"""How bytes get from rank to rank: through MPI, or through shared memory."""
