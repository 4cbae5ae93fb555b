"""What the ranks of `paradev doctor` and `paradev bench` run."""
