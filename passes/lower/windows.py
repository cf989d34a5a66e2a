"""Convolutions in forms that more hardware has."""

from optimizer.graph import Node, Value
from optimizer.graph.windows import Window, window_attributes, windows_of

from .speller import Speller, spelling


@spelling("Conv", "ConvTranspose")
def spell_conv_1d(s: Speller, node: Node) -> Value | None:
    """A Conv along one axis is a Conv of an image that is one row high, and so for ConvTranspose."""
    if node.input().rank != 3 or node.op in s.objections(node):
        return None
    weights = node.input(1)
    if stored := weights.const:
        shape = [*stored.shape[:2], 1, stored.shape[2]]
        weights = s.patch.derived(("reshaped", weights, *shape), lambda: stored.reshaped(shape))
    else:
        weights = s("Unsqueeze", weights, axes=[2])
    inputs = [s("Unsqueeze", node.input(), axes=[2]), weights, *node.inputs[2:]]
    [window] = windows_of(node)
    across = Window(1, 1 if window.transposed else window.stride)  # any stride gives one row, and hardware wants one
    return s("Squeeze", s.copy(node, inputs, **window_attributes([across, window]))[0], axes=[2])
