"""Turns Python code into nodes, and finds out for how long those stay right."""
