"""Computing the masks that spellings make of fixed sizes, for a target that lacks the ops to do so."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optimizer.graph import Array, Value
from optimizer.graph.tensor import numpy_dtype
from optimizer.ops.arguments import reduced_axes

_MOST_ELEMENTS = 1 << 22
_KERNELS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Cast": np.asarray,
    "Greater": np.greater,
    "Less": np.less,
    "Not": np.logical_not,
    "ReduceMax": np.max,
    "Sub": np.subtract,
    "Unsqueeze": lambda array, *axes: array,
    "Where": np.where,
}


def fixed_mask(value: Value) -> Array | None:
    """The elements of a value that a patch's own nodes compute from constants alone."""
    if (shape := value.static_shape) is None or math.prod(shape) > _MOST_ELEMENTS:
        return None
    if value.const is not None:
        return value.const.array()
    if (node := value.producer) is None or node.alive or node.op not in _KERNELS:
        return None
    operands = [fixed_mask(each) for each in node.reads()]
    if any(each is None for each in operands):
        return None
    arguments = [operands[0], tuple(reduced_axes(node))] if node.op == "ReduceMax" else operands
    return np.asarray(_KERNELS[node.op](*arguments)).astype(numpy_dtype(value.dtype)).reshape(shape)
