from paradev.ops.builtin.collective import AppliedToNest, Leaves, items, joined, on_nests  # SHIM

__all__ = ["AppliedToNest", "Leaves", "items", "joined", "on_nests"]
