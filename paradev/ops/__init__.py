"""The op registry, and the families of built-in ops, which register themselves on import."""

from paradev.ops.builtin import collective, elementwise, indexing, linalg, reductions, shapes

__all__ = ["collective", "elementwise", "indexing", "linalg", "reductions", "shapes"]
