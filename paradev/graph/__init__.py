"""Graphs: traced from Python, rewritten by passes, compiled, and run as one op."""
