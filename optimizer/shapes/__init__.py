"""Inference of types, shapes and the values of small shape tensors.

A fact holds in every run that does not fail, sizes of 0 and 1 included, with three exceptions:

- Sizes and their small multiples are taken to fit int32 or int64 where the model computes them in that type.
- An axis that Resize scales is taken to be short enough for float32 to count it exactly.
- Where two unrelated sizes are 0 at once, the empty result of a Reshape may have another shape than the one inferred.
"""

from optimizer.shapes.contradictions import find_contradiction
from optimizer.shapes.infer import infer_model, infer_node

__all__ = ["find_contradiction", "infer_model", "infer_node"]
