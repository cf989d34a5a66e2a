"""A scale or shift between Convs as one more Conv, so that the tensor can stay in the runtime's blocked layout."""

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.ops.analyses.signed_zeros import require_zero_sign_unread
from optimizer.rewrite import Pass, Patch, rule

_BLOCK = 16
"""Channels in a block of that layout on the widest CPUs. Other numbers are padded, or leave the layout."""
_KEEP_LAYOUT = ("HardSigmoid", "HardSwish", "Relu", "Sigmoid", "Tanh")
_FUSED_INTO_CONV = ("Clip", "LeakyRelu")
_MOST_STEPS = 3


@rule("Add", "Mul")
def scale_as_depthwise_conv(node: Node) -> Patch | None:
    """x * s = Conv(x, s) and x + t = Conv(x, 1, t), with a 1x1 filter for each channel."""
    x, constant = node.reads() if node.input(0).const is None else node.reads()[::-1]
    if constant.const is None or x.dtype != TensorProto.FLOAT or x.rank != 4 or node.output.shape != x.shape:
        return None
    channels, shape = (x.shape or ())[1], (1, 1, 1, 1, *constant.const.shape)[-4:]
    if not isinstance(channels, int) or channels % _BLOCK or shape not in ((1, 1, 1, 1), (1, channels, 1, 1)):
        return None
    if not channels or x.made_by("Conv") or not _comes_from_conv(x, _MOST_STEPS) or not _leads_to_conv(node.output):
        return None
    require_zero_sign_unread(node.output)
    vector, patch = np.broadcast_to(constant.const.array().ravel(), channels), Patch(node)
    weights = (vector if node.op == "Mul" else np.ones_like(vector)).reshape(channels, 1, 1, 1)
    bias = vector if node.op == "Add" else None
    return patch.replace(node.output, patch.op("Conv", x, weights, bias, group=channels, kernel_shape=[1, 1]))


def _comes_from_conv(value: Value, steps: int) -> bool:
    if node := value.made_by("Conv"):
        return node.input(1).const is not None
    if node := value.made_by(*_FUSED_INTO_CONV):
        return _comes_from_conv(node.input(), 0)
    node = value.made_by(*_KEEP_LAYOUT, "Add", "Mul")
    return bool(steps and node and all(_comes_from_conv(each, steps - 1) for each in node.reads()))


def _leads_to_conv(value: Value) -> bool:
    """Directly, or through the shift that follows a scale."""
    reader = value.only_reader
    if reader and reader.op == "Add" and any(each.const for each in reader.reads()):
        value = reader.output
    return any(reader.op == "Conv" and reader.input() is value for reader in value.readers)


SCALE_TO_CONV = Pass(
    name="scale-to-conv",
    summary="Turn a Mul or Add by a constant between two Convs into a depthwise 1x1 Conv.",
    rules=[scale_as_depthwise_conv],
    helps="In onnxruntime, which otherwise changes the tensor's layout before the op and back after it.",
    example=("y = Conv(HardSwish(Conv(x)) + 0.1)", "y = Conv(Conv(HardSwish(Conv(x)), ones, 0.1))"),
)
