"""Starts a job of ranks through MPI's launcher, and supervises it to its end."""
