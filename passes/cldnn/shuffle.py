"""Moving phases from the channel axis to the spatial axes: DepthToSpace, for any rank and block."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from optimizer.graph import Value
from optimizer.ops.floors import ordered
from optimizer.rewrite import Patch

_SAME = 0
"""To Reshape: the size that this axis has in the input."""


def has_depth_to_space(strides: Sequence[int]) -> bool:
    return len(strides) == 2 and strides[0] == strides[1]


def interleave_phases(patch: Patch, value: Value, channels: int, strides: Sequence[int], phase_first: bool) -> Value:
    """Axis 1 of `value` counts (phase, channel) if `phase_first`, which needs DepthToSpace; else (channel, phase)."""
    if phase_first:
        return patch.op("DepthToSpace", value, blocksize=strides[0])
    if has_depth_to_space(strides) and value.graph.model.opset >= 11:
        return patch.op("DepthToSpace", value, blocksize=strides[0], mode="CRD")
    rank = len(strides)
    sizes = [size if isinstance(size, int) else -1 for size in value.shape[2:]] if value.shape else [-1] * rank
    # No size can be inferred in an empty batch.
    if -1 not in sizes or (sizes.count(-1) == 1 and value.shape and ordered(patch.graph, 1, value.shape[0])):
        apart = patch.op("Reshape", value, shape=[_SAME, channels, *strides, *sizes])
        shape = patch.constant([_SAME, channels, *np.maximum(np.multiply(sizes, strides), -1)], TensorProto.INT64)
    else:
        spaced = patch.op("Unsqueeze", value, axes=list(range(2, 2 + rank)))  # so that the sizes keep their axes
        apart = patch.op("Reshape", spaced, shape=[_SAME, channels, *strides, *[_SAME] * rank])
        shape = patch.op("Mul", patch.op("Shape", value), np.array([_SAME, _SAME, *strides], np.int64))
    order = [0, 1, *(axis for index in range(2, 2 + rank) for axis in (index + rank, index))]
    return patch.op("Reshape", patch.op("Transpose", apart, perm=order), shape)
