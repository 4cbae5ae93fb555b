from paradev.core.pending import CancellationToken as CancellationToken  # SHIM
