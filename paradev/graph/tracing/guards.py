from paradev.graph.tracing.captures import Guards as Guards  # SHIM
