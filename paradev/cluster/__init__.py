"""A device as its config describes it: its options, its jobs and tasks, and joining it."""
