"""The values that travel: leaves, the nests that hold them, and their bytes."""
