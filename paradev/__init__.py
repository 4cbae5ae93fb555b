"""Mirror a computation across MPI ranks."""
