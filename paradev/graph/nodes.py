from paradev.graph.ir import Node as Node  # SHIM
