from paradev.graph.tracing.captures import guards_of_copies as guards_of_copies  # SHIM
