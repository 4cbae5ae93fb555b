#pragma once

/* Takes the address of any of MPI's functions. */
void find_file_requests(void *inside_mpi);

/* A thread of paradev's calls this before each of its polls. */
void avoid_file_requests(void);
