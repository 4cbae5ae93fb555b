# SHIM
from paradev.ops.plugins.libraries import check_registries
from paradev.ops.plugins.libraries import load_on_all_ranks as load_library

__all__ = ["check_registries", "load_library"]
