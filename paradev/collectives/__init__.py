"""Calls that ranks make together: how they are matched, carried out, and made to fail."""
