# SHIM
from paradev.diagnostics.recorder import of as of  # SHIM
from paradev.diagnostics.recorder import own as own  # SHIM
