from paradev.graph.tracing.guards import Guards as Guards  # SHIM
