"""Folding a Pad into the window op that reads it."""

import math

from optimizer.graph import Node
from optimizer.graph.operands import known_shape, operand
from optimizer.graph.windows import Window, window_attributes, windows_of
from optimizer.ops.analyses.signed_zeros import require_zero_sign_unread
from optimizer.ops.arguments import pads_of
from optimizer.ops.floors import are_positive
from optimizer.rewrite import Patch, require, rule
from optimizer.rewrite.patch import replace_with_copy


@rule("AveragePool", "Conv", "MaxPool")
def fuse_pad(node: Node) -> Patch | None:
    """Conv(Pad(x, p), pads=q) = Conv(x, pads=p + q), and so for pools, if the Pad adds what the op itself would."""
    pad = node.input(0).made_by("Pad")
    if pad is None or node.opset < 7:
        return None
    require(pad.attr("mode") == "constant", "the Pad does not add a constant")
    pads, windows = pads_of(pad), windows_of(node)
    require(len(pads) == len(windows) + 2 and pads[:2] == [(0, 0)] * 2, "the Pad widens the batch or the channels")
    require(min(map(min, pads)) >= 0, "the Pad crops")
    require(0 not in (pad.input(0).shape or ()), "the Pad's input is empty")
    wider = [
        window._replace(begin=window.begin + begin, end=window.end + end)
        for window, (begin, end) in zip(windows, pads[2:], strict=True)
    ]
    fill, attributes = operand(pad, "constant_value", 0), window_attributes(wider)
    if node.op == "MaxPool":
        is_harmless = fill == -math.inf or (fill <= 0 and pad.input(0).made_by("Relu"))
        require(is_harmless, "the Pad's value may win the maximum")
        require(not any(indices.uses for indices in node.outputs[1:]), "its Indices are used")
    else:
        require(fill == 0, "the Pad does not add zeros")
    if node.op == "AveragePool":
        counts_all = node.attr("count_include_pad") or not any(window.begin or window.end for window in windows)
        require(counts_all, "it leaves its own padding out of the average")
        attributes["count_include_pad"] = 1
    if node.op != "Conv":
        require(all(map(_suits_a_pool, wider)), "a window could then hold padding alone, or overhang it")
        # A pool fails on an empty input, but not on one that was padded.
        padded = [size for size, amounts in zip(known_shape(pad.input(0))[2:], pads[2:], strict=True) if any(amounts)]
        require(are_positive(node.graph, padded), "the Pad's input may be empty", flag="--input-shape")
    require_zero_sign_unread(node.output)
    return replace_with_copy(node, [pad.input(0), *node.inputs[1:]], **attributes)


def _suits_a_pool(window: Window) -> bool:
    return max(window.begin, window.end) < window.kernel and window.dilation == 1 and not window.ceil_mode
