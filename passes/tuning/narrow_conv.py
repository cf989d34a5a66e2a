"""A Conv with few filters and a large kernel, with parts of the kernel as filters of their own."""

import math
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node
from optimizer.graph.operands import constant_array
from optimizer.graph.windows import Window, window_attributes, windows_of
from optimizer.ops.arguments import OPEN_ENDS
from optimizer.rewrite import Pass, Patch, require, require_no_step_after, rule

_BLOCK = 16
"""Runtimes compute this many filters at once, and as many for fewer."""
_COST_OF_A_PART = 48
"""Storing, slicing and adding one element of a part takes about as long as this many multiplications in a Conv."""
_LARGEST_SHARE = 0.8
"""Of the old cost. A smaller gain could be lost to the estimate's error."""
_FEWEST_PRODUCTS = 1 << 19
"""For each filter. Below, the Conv takes less time than the added nodes."""


@rule("Conv")
def split_kernel_into_filters(conv: Node) -> Patch | None:
    """conv(x, Concat(W1, W2) along the kernel) = conv(x, W1) + conv(x, W2) shifted, and one Conv computes both."""
    x, stored = conv.input(), conv.input(1).const
    if stored is None or stored.dtype != TensorProto.FLOAT or conv.attr("group") != 1 or x.shape is None:
        return None
    filters, products = stored.shape[0], math.prod(stored.shape[1:])
    if not 0 < 2 * filters <= _BLOCK or x.rank != 4 or conv.opset < 10:
        return None
    windows, positions = windows_of(conv), math.prod((conv.output.shape or ())[2:])
    if isinstance(positions, int) and positions * products < _FEWEST_PRODUCTS:
        return None

    def cost(axis: int, parts: int) -> float:
        window, size = windows[axis], (conv.output.shape or (0,) * 4)[2 + axis]
        overhang = 1 + _shift(window, parts) * (parts - 1) / size if isinstance(size, int) and size else 1
        lanes = -(-filters * parts // _BLOCK) * _BLOCK
        return (lanes * products / parts + _COST_OF_A_PART * filters * parts) * overhang

    choices = [
        (axis, parts)
        for axis, window in enumerate(windows)
        for parts in range(2, _BLOCK + 1)
        if window.kernel % parts == 0 and window.kernel // parts * window.dilation % window.stride == 0
    ]
    best = min(choices, key=lambda choice: cost(*choice), default=None)
    if best is None or cost(*best) > _LARGEST_SHARE * _BLOCK * products:
        return None
    require(conv.input(1).only_reader, "its weights are shared with another node")
    require_no_step_after(conv.output)
    return _split(conv, windows, *best)


def _shift(window: Window, parts: int) -> int:
    """In positions of the result, from one part to the next."""
    return window.kernel // parts * window.dilation // window.stride


def _split(conv: Node, windows: tuple[Window, ...], axis: int, parts: int) -> Patch:
    patch, weights, window = Patch(conv, f"{parts} parts"), constant_array(conv.input(1)), windows[axis]
    filters, shift = len(weights), _shift(window, parts)
    short = [each._replace(kernel=each.kernel // parts) if i == axis else each for i, each in enumerate(windows)]
    given = conv.optional_input(2)
    bias = np.pad(constant_array(given), (0, filters * (parts - 1))) if given else None
    stacked = np.concatenate(np.split(weights, parts, 2 + axis))
    wide = patch.copy(conv, [conv.input(), stacked, bias], **window_attributes(short)).output
    pieces = [
        patch.op(
            "Slice",
            wide,
            starts=[part * filters, part * shift],
            ends=[(part + 1) * filters, (part + 1 - parts) * shift or OPEN_ENDS[1]],
            axes=[1, 2 + axis],
        )
        for part in range(parts)
    ]
    return patch.replace(conv.output, reduce(partial(patch.op, "Add"), pieces))


SPLIT_NARROW_CONV = Pass(
    name="split-narrow-conv",
    summary="Give a Conv with 8 filters or fewer a smaller kernel and more filters, and add up their shifted results.",
    rules=[split_kernel_into_filters],
    helps="On the last layers of audio and image models. Runtimes take as long for 1 filter as for 16.",
    example=("y = Conv(x, W[1,32,3,3])", "z = Conv(x, W[3,32,1,3])\ny = z[:, 0, :-2] + z[:, 1, 1:-1] + z[:, 2, 2:]"),
)
