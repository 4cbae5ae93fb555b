"""Who runs an op on a rank, in which order, and how it is cancelled."""
