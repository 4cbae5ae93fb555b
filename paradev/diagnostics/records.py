# SHIM
from paradev.diagnostics.recorder import Category as Category  # SHIM
