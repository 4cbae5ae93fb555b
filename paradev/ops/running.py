# SHIM
from paradev.ops.kernels import NUMPY_REFUSALS as NUMPY_REFUSALS
from paradev.ops.kernels import Target as Target
from paradev.ops.kernels import refusal as refusal
from paradev.ops.kernels import run_alone as run_alone
