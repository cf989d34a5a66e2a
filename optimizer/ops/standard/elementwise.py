"""Ops whose result has the shape of their inputs, broadcast."""

from optimizer.graph import Node, Shape, require
from optimizer.graph.operands import fixed_size
from optimizer.ops.arguments import axis_of
from optimizer.ops.cuts import Cut, Reach, aligned, along
from optimizer.ops.equalities import broadcast_shapes
from optimizer.ops.registry import Op, register
from optimizer.ops.traits import BROADCASTING, UNARY


def like_first_input(node: Node) -> Shape | None:
    return node.input().shape


def _elementwise(node: Node) -> Shape | None:
    shape = node.input().shape
    if node.opset < 7:
        return shape
    for value in node.inputs[1:]:
        if shape is None or value is None or value.shape is None:
            return None
        shape = broadcast_shapes(shape, value.shape)
    return shape


def _cut_broadcasting(node: Node, axis: int) -> Cut:
    require(node.opset >= 7, "it broadcasts by the rules of an opset before 7", flag="--opset")
    return aligned(node, axis, range(len(node.inputs)))


def _cut_quantization(node: Node, axis: int) -> Cut:
    require(not node.attr("block_size"), "it is quantized in blocks")
    if fixed_size(node.input(1)) == 1 or axis != axis_of(node):
        return along(node, axis)
    parameters = {position: Reach(0) for position in (1, 2) if node.optional_input(position)}
    return along(node, axis)._replace(inputs={0: Reach(axis), **parameters})


def _cut_across_channels(node: Node, axis: int) -> Cut:
    require(axis != 1, "it mixes channels")
    return along(node, axis)


def _chosen_dtype(node: Node) -> int:
    return int(node.attrs.get("to" if node.op == "Cast" else "dtype") or (node.op != "Cast" and node.input().dtype))


register(UNARY, Op(like_first_input, _chosen_dtype, cut=along, in_place=True))
register(BROADCASTING, Op(_elementwise, cut=_cut_broadcasting, in_place=True))
register("Bernoulli EyeLike RandomNormalLike RandomUniformLike", Op(like_first_input, _chosen_dtype))
register("CastLike CumProd CumSum ReverseSequence TensorScatter Trilu", Op(like_first_input))
register("ai.onnx.ml::Imputer ai.onnx.ml::Normalizer ai.onnx.ml::Scaler", Op(like_first_input))
register("DequantizeLinear QuantizeLinear", Op(like_first_input, cut=_cut_quantization))
register("DynamicQuantizeLinear", Op(lambda node: [node.input().shape, (), ()]))
register("Dropout", Op(lambda node: [node.input().shape] * 2))
register("LRN", Op(like_first_input, cut=_cut_across_channels))
register("RotaryEmbedding", Op(like_first_input, tables={3: 1}))
