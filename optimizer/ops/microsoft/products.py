"""Matrix products and tables, with weights that may be packed into a few bits."""

import math
from typing import cast

from onnx import TensorProto

from optimizer.graph import Node, Shape, require
from optimizer.graph.operands import fixed_shape, fixed_size, known_shape
from optimizer.ops.arguments import checked_axis
from optimizer.ops.cuts import Cut, along
from optimizer.ops.equalities import agreed
from optimizer.ops.microsoft.entries import add, type_of, with_shapes
from optimizer.ops.registry import Op, like
from optimizer.ops.standard.elementwise import like_first_input

_INT8_ACTIVATIONS = 4
"""The `accuracy_level` at which MatMulNBits quantizes its input."""
_MATMUL = like("MatMul", [0, 1])


def _operand(node: Node, index: int) -> Shape:
    """The shape that a FusedMatMul multiplies."""
    shape, side = known_shape(node.input(index)), "AB"[index]
    if node.attr(f"transBatch{side}") and len(shape) > 2:
        shape = *shape[1:-1], shape[0], shape[-1]
    return (*shape[:-2], *shape[:-3:-1]) if node.attr(f"trans{side}") else shape


def _fused_product(node: Node) -> Shape | list[Shape | None] | None:
    assert _MATMUL.shape is not None
    return _MATMUL.shape(with_shapes(node, {index: _operand(node, index) for index in (0, 1)}))


def _fused_product_macs(node: Node) -> int:
    return fixed_size(node.output) * fixed_size(node.input()) // max(cast(int, math.prod(_operand(node, 0)[:-1])), 1)


def _cut_fused_product(node: Node, axis: int) -> Cut:
    assert _MATMUL.cut is not None
    require(not any(setting for name, setting in node.attrs.items() if name.startswith("trans")), "it transposes")
    return _MATMUL.cut(node, axis)


def _packed_product(node: Node) -> Shape:
    *rows, inner = known_shape(node.input())
    if not node.attr("transB", 1):  # only MatMulBnb4 can leave its weights as they are stored
        return *rows, node.attr("K")
    agreed(node, "the inner sizes", inner, node.attr("K"))
    return *rows, node.attr("N")


def _cut_packed_product(node: Node, axis: int) -> Cut:
    require(axis < len(known_shape(node.output)) - 1, "its weights are packed")
    return along(node, axis)._replace(direction="rows")


def _packed_macs(node: Node) -> int:
    return fixed_size(node.output) * fixed_shape(node.input())[-1]


def _packed_gather(node: Node) -> Shape:
    table, shape = node.input(0), known_shape(node.input(0))
    axis = checked_axis(node.attr("gather_axis", 0), len(shape))
    if table.dtype == TensorProto.UINT8:  # each byte holds several elements of the last axis
        shape = *shape[:-1], shape[-1] * (8 // node.attr("bits", 4))
    return shape[:axis] + known_shape(node.input(1)) + shape[axis + 1 :]


def _gemm_type(node: Node) -> int:
    return zero.dtype if (zero := node.optional_input(8)) else TensorProto.FLOAT


add("FusedMatMul TransposeMatMul", Op(_fused_product, macs=_fused_product_macs, cut=_cut_fused_product))
add("FusedGemm", like("Gemm"))
add("GemmFastGelu", _MATMUL)
add("QGemm", like("Gemm", [0, 3, 6], _gemm_type))
add("MatMulIntegerToFloat", like("MatMul", [0, 1], type_of(2)))
# These two take the range of their whole input, so a tile would be quantized in other steps.
add("DynamicQuantizeMatMul", _MATMUL._replace(cut=None))
add("DynamicQuantizeLSTM", like("LSTM"))
add(
    "MatMulBnb4 MatMulNBits",
    Op(
        _packed_product,
        macs=_packed_macs,
        cut=_cut_packed_product,
        rounds=lambda node: node.attr("accuracy_level") == _INT8_ACTIVATIONS,
    ),
)
add("GatherBlockQuantized", Op(_packed_gather, type_of(2), tables={1: 0}))
add("MoE QMoE", Op(like_first_input))
