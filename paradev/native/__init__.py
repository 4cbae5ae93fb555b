"""The C source, and the extensions that are built from it."""
