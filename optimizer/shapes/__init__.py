"""Inference of types, shapes and the values of small shape tensors.

A fact holds in every run that the standard allows, sizes of 0 and 1 included, on these assumptions:

- The inputs have the shapes that the model declares, so sizes of the same name are equal.
- No axis is longer than 2**31 - 1, which exporters write for the open end of a Slice.
- Sizes and their small multiples are taken to fit int32 or int64 where the model computes them in that type.
- An axis that Resize scales is taken to be short enough for float32 to count it exactly.
- No two unrelated sizes of a Reshape are 0 at once. If they are, its empty result may have another shape.
"""

from optimizer.shapes.contradictions import find_contradiction
from optimizer.shapes.infer import infer_model, infer_node

__all__ = ["find_contradiction", "infer_model", "infer_node"]
