from paradev.executor.invocation import KernelContext as KernelContext  # SHIM
