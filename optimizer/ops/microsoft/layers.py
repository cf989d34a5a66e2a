"""Elementwise ops, normalizations, convolutions and pools."""

from onnx import TensorProto

from optimizer.graph import Node, Shape, require
from optimizer.graph.operands import known_shape
from optimizer.ops.arguments import checked_axis, positive_axes
from optimizer.ops.cuts import Cut, aligned
from optimizer.ops.equalities import agreed
from optimizer.ops.microsoft.entries import add, channels_last, type_of
from optimizer.ops.registry import Op, like, register
from optimizer.ops.standard.elementwise import like_first_input


def _cut_with_bias(node: Node, axis: int) -> Cut:
    return aligned(node, axis, range(len(node.inputs)))


def _split_gelu(node: Node) -> Shape:
    *outer, width = known_shape(node.input())
    return *outer, width // 2


def _skip_normalization(node: Node) -> list[Shape | None]:
    shape = known_shape(node.input())
    return [shape, (*shape[:-1], 1), (*shape[:-1], 1), shape]


def _with_float_statistics(node: Node) -> list[int]:
    return [node.input().dtype, TensorProto.FLOAT, TensorProto.FLOAT, node.input().dtype]


def _cut_skip_normalization(node: Node, axis: int) -> Cut:
    require(axis < len(known_shape(node.input())) - 1, "it normalizes over that axis")
    return aligned(node, axis, (0, 1))


def _simplified_normalization(node: Node) -> list[Shape | None]:
    shape = known_shape(node.input())
    axis = checked_axis(node.attr("axis", -1), len(shape))
    return [shape, shape[:axis] + (1,) * (len(shape) - axis)]


def _cut_before_axis(node: Node, axis: int) -> Cut:
    require(axis < checked_axis(node.attr("axis", -1), node.input().rank), "it normalizes over that axis")
    return aligned(node, axis, range(len(node.inputs)))


def _embedding(node: Node) -> list[Shape | None]:
    batch, length = known_shape(node.input(0))
    for other in filter(None, map(node.optional_input, (1, 7))):  # the segments and the mask
        for what, ours, theirs in zip(("batches", "lengths"), (batch, length), other.shape or (), strict=False):
            agreed(node, f"the {what} of its inputs", ours, theirs)
    embedded = batch, length, known_shape(node.input(2))[1]
    return [embedded, (batch,), embedded]


def _embedding_types(node: Node) -> list[int]:
    dtype = node.input(8 if node.op.endswith("QEmbedLayerNormalization") else 2).dtype
    return [dtype, TensorProto.INT32, dtype]


def _quantized_mean(node: Node) -> Shape:
    shape = known_shape(node.input())
    axes = positive_axes(node.attr("axes"), len(shape))
    return tuple(
        1 if axis in axes else dim for axis, dim in enumerate(shape) if node.attr("keepdims") or axis not in axes
    )


def _quantized_type(node: Node) -> int:
    return zero.dtype if (zero := node.optional_input(2)) else TensorProto.UINT8


add("Gelu QuickGelu QLinearLeakyRelu QLinearSigmoid", like("Relu", [0]))
add("BiasAdd BiasGelu FastGelu", Op(like_first_input, cut=_cut_with_bias, in_place=True))
add("BiasSplitGelu", Op(_split_gelu))
add("QLinearAdd QLinearMul", like("Add", [0, 3]))
add("QLinearWhere", like("Where", [0, 1, 4], type_of(1)))
add("QLinearConcat", like("Concat", slice(2, None, 3), type_of(1)))
add("QLinearSoftmax", Op(like_first_input, cut=_cut_before_axis))
add("QLinearReduceMean", Op(_quantized_mean))
add("QuantizeLinear", like("QuantizeLinear", dtype=_quantized_type))
add("DequantizeLinear", like("DequantizeLinear", dtype=type_of(1)))

add("FusedConv", like("Conv", [0, 1, 2]))
add("NhwcConv", channels_last(like("Conv"), by_default=True, inputs=(0, 1)))
add("QLinearConv", channels_last(like("ConvInteger", [0, 3], type_of(7))))
add("QLinearAveragePool", channels_last(like("AveragePool", [0])))
add("QLinearGlobalAveragePool", channels_last(like("GlobalAveragePool", [0])))
add("NhwcMaxPool", channels_last(like("MaxPool"), by_default=True))

add("GroupNorm SkipGroupNorm", Op(lambda node: [node.input().shape] * 2))
add(
    "SkipLayerNormalization SkipSimplifiedLayerNormalization",
    Op(_skip_normalization, _with_float_statistics, cut=_cut_skip_normalization),
)
add("EmbedLayerNormalization", Op(_embedding, _embedding_types, tables={0: 2, 1: 4, 8: 3}, mask=7))
add("QEmbedLayerNormalization", Op(_embedding, _embedding_types, tables={0: 2, 1: 4}, mask=7))
register(  # onnxruntime has it in the standard domain
    "SimplifiedLayerNormalization",
    Op(
        _simplified_normalization,
        lambda node: [node.input(1).dtype, node.attr("stash_type", TensorProto.FLOAT)],
        cut=_cut_before_axis,
        is_deterministic=True,
    ),
)
