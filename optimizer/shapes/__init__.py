"""Inference of types, shapes and the values of small shape tensors."""

from optimizer.shapes.infer import find_contradiction, infer_model, infer_node

__all__ = ["find_contradiction", "infer_model", "infer_node"]
