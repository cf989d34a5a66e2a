"""A 1-D Conv with only a few results along its axis, as one product for the whole batch."""

import math

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node
from optimizer.graph.windows import windows_of
from optimizer.rewrite import Pass, Patch, require, require_no_step_after, rule

_MOST_POSITIONS = 8
"""A Conv's kernel fills its vectors with positions, so with this few it leaves half of each empty or more."""
_FEWEST_WEIGHTS = 1 << 13
"""Below, the Conv takes less time than the added nodes."""


@rule("Conv")
def conv_as_product_of_windows(conv: Node) -> Patch | None:
    """conv(x, W) = (the windows of x, each as a row) @ W"""
    x, stored, result = conv.input(), conv.input(1).const, conv.output.shape
    if stored is None or stored.dtype != TensorProto.FLOAT or stored.size < _FEWEST_WEIGHTS or conv.attr("group") != 1:
        return None
    if x.shape is None or result is None or x.rank != 3:
        return None
    length, positions = x.shape[2], result[2]
    if not (isinstance(length, int) and isinstance(positions, int) and length and 0 < positions <= _MOST_POSITIONS):
        return None
    require(conv.input(1).only_reader, "its weights are shared with another node")
    require_no_step_after(conv.output)
    [window], patch, (filters, channels, _) = windows_of(conv), Patch(conv), stored.shape
    rows = patch.op("Transpose", x, perm=[0, 2, 1])
    if window.begin or window.end:
        rows = patch.op("Pad", rows, pads=[0, window.begin, 0, 0, window.end, 0], mode="constant")
    # Gather copies one block at a time, so its blocks are as long as the windows allow.
    length += window.begin + window.end
    block = math.gcd(window.kernel, window.stride, length) if window.dilation == 1 else 1
    taps = np.arange(positions)[:, None] * window.stride + np.arange(0, window.span, block * window.dilation)
    rows = patch.op("Reshape", rows, shape=[0, length // block, block * channels])
    rows = patch.op("Gather", rows, (taps.ravel() // block).astype(np.int64), axis=1)
    rows = patch.op("Reshape", rows, shape=[0, positions, window.kernel * channels])
    product = patch.op("MatMul", rows, stored.array().transpose(2, 1, 0).reshape(-1, filters), name=conv.name)
    if bias := conv.optional_input(2):
        product = patch.op("Add", product, bias)
    return patch.replace(conv.output, patch.op("Transpose", product, perm=[0, 2, 1]))


SHORT_CONV_TO_MATMUL = Pass(
    name="short-conv-to-matmul",
    summary="Turn a 1-D Conv with at most 8 results along its axis into a MatMul of its windows.",
    rules=[conv_as_product_of_windows],
    helps="On streaming audio models, which get a few frames at a time. Their length has to be fixed.",
    example=("y = Conv(x[N,128,4], W[64,128,3])", "y = Transpose(MatMul(windows of x [N,4,384], W[384,64]))"),
)
