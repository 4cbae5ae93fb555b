"""What a process has from outside: its launcher, its clock, its signals and Linux's calls."""
