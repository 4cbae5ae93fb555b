# SHIM
from paradev.diagnostics.trace_file import WAITING as WAITING  # SHIM
from paradev.diagnostics.trace_file import piece as piece  # SHIM
