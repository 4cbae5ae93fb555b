"""How users add ops, kernels and device types, and read the registries."""
