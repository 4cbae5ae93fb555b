"""A process's surroundings: its launcher, its clock, its signals and Linux's system calls."""
