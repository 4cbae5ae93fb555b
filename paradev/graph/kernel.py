from paradev.graph.runtime.kernel import GraphKernel as GraphKernel  # SHIM
