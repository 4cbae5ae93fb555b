"""Runs the nodes of a graph on one rank: in numpy, on a plugin's device, or through XLA."""
