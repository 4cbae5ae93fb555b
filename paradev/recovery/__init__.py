"""Carrying on after a failure: agreement, membership, atomic steps and checkpoints."""
