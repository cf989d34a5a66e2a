"""Inference of types, shapes and the values of small shape tensors.

A fact holds in every run that the standard allows, sizes of 0 and 1 included. A run is taken to be invalid if a size
overflows the type that the model counts it in. That includes 2**31 - 1, which stands for the open end of a Slice, and
the float32 in which Resize scales an axis.
"""

from optimizer.shapes.contradictions import find_contradiction
from optimizer.shapes.infer import all_facts, assume_filled, infer_model, infer_node, supposing_filled

__all__ = ["all_facts", "assume_filled", "find_contradiction", "infer_model", "infer_node", "supposing_filled"]
