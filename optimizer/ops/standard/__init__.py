"""The entries of the standard ops."""

from optimizer.ops.standard import elementwise, indexing, products, reductions, reshaping, resizing, windows

__all__ = ["elementwise", "indexing", "products", "reductions", "reshaping", "resizing", "windows"]
