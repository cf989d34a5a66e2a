"""Inference of types, shapes and the values of small shape tensors."""

from optimizer.shapes.infer import infer_model, infer_node

__all__ = ["infer_model", "infer_node"]
