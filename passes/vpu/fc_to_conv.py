"""A fully connected layer as a Conv whose kernel covers its whole input."""

import math
from contextlib import suppress

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Tensor, Value
from optimizer.graph.operands import constant_tensor
from optimizer.ops.analyses.rounding import require_no_tie_after
from optimizer.ops.floors import are_positive
from optimizer.rewrite import Pass, Patch, Refusal, require, rule

_MAX_KERNEL = 8


@rule("Gemm", "MatMul")
def fc_to_conv(layer: Node) -> Patch | None:
    """x @ W = conv(x as [rows, K/k², k, k], W as [M, K/k², k, k]), for the largest k up to 8 that fits."""
    x, matrix = layer.input(0), layer.input(1)
    if matrix.const is None and matrix not in matrix.graph.initializers:
        require(x.const is None, "its constant is the first factor, not the second")
        require(not matrix.made_by("ConstantOfShape"), f"its weights '{matrix.name}' are filled in at run time")
        return None
    require(layer.opset >= 7, "the model's opset is below 7", flag="--opset")
    require(matrix.rank in (1, 2), "its weights are a stack of matrices")
    require(matrix.dtype in (TensorProto.FLOAT, TensorProto.FLOAT16), "only float32 and float16 have a Conv kernel")
    require(constant_tensor(matrix).size, "its weights are empty")
    require(layer.op == "MatMul" or layer.opset < 29 or x.rank == 2, "its first input is not a matrix")
    require_no_tie_after(layer.output)
    first, *rest = constant_tensor(matrix).shape
    outputs, inputs = (first, rest[0]) if layer.attr("transB") else (math.prod(rest), first)
    side = next(k for k in range(_MAX_KERNEL, 0, -1) if inputs % (k * k) == 0)
    image = [inputs // (side * side), side, side]
    patch = Patch(layer, f"{side}x{side} kernel")
    rows = patch.op("Transpose", x, perm=[1, 0]) if layer.attr("transA") else x
    addend = layer.optional_input(2) if layer.attr("beta") else None
    bias = _bias(addend, layer.attr("beta"), outputs) if addend else None
    images = patch.op("Reshape", rows, shape=[-1, *image])
    key = "filters", matrix, layer.attr("transB", 0), layer.attr("alpha", 1)
    filters = patch.derived(key, lambda: _one_row_per_output(layer).reshaped([outputs, *image]))
    result = _as_output(patch, patch.op("Conv", images, filters, bias, name=layer.name, kernel_shape=image[1:]), layer)
    if addend and bias is None:
        if layer.attr("beta") != 1:
            addend = patch.op("Mul", addend, patch.constant(layer.attr("beta"), matrix.dtype))
        result = patch.op("Add", result, addend)
    return patch.replace(layer.output, result)


def _as_output(patch: Patch, result: Value, layer: Node) -> Value:
    """The Conv's result, [rows, M, 1, 1], in the shape of the layer's."""
    shape = layer.output.shape
    if layer.op == "Gemm" or (layer.input(0).rank, layer.input(1).rank) == (2, 2):
        return patch.op("Flatten", result)
    if shape is not None:
        with suppress(Refusal):
            return patch.reshape(result, shape)
    # Without allowzero, a 0 in the target copies a size. Only on the first axis is that size 0 too.
    is_filled = shape is not None and are_positive(patch.graph, shape[1:])
    require(is_filled or layer.opset >= 14, "its result may be empty, which needs allowzero", opset=14)
    leading = patch.op("Slice", patch.op("Shape", layer.input(0)), starts=[0], ends=[-1])
    columns = np.array(constant_tensor(layer.input(1)).shape[1:], np.int64)
    return patch.op("Reshape", result, patch.op("Concat", leading, columns, axis=0), allowzero=None if is_filled else 1)


def _one_row_per_output(layer: Node) -> Tensor:
    weights = constant_tensor(layer.input(1))
    if not layer.attr("transB"):
        weights = Tensor.from_array(weights.array().reshape(weights.shape[0], -1).T)
    return _scaled(weights, layer.attr("alpha", 1))


def _bias(addend: Value, beta: float, outputs: int) -> Tensor | None:
    """Gemm's C as a Conv's bias, if it is constant and the same for every row."""
    if addend.const is None or math.prod(addend.const.shape[:-1]) != 1:
        return None
    return _scaled(Tensor.from_array(np.broadcast_to(addend.const.array().ravel(), outputs)), beta)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return tensor
    values = tensor.array()
    exact, limits = values.astype(np.float64) * factor, np.finfo(values.dtype)
    peak = np.abs(exact).max()
    require(peak == 0 or limits.tiny <= peak <= limits.max, "alpha or beta would scale its weights out of range")
    return Tensor.from_array(exact.astype(values.dtype))


FC_TO_CONV = Pass(
    name="fc-to-conv",
    summary="Turn a Gemm or MatMul with constant weights into a Conv.",
    rules=[fc_to_conv],
    origin="OpenVINO VPU, replaceFCbyConv",
    helps="On hardware that accelerates Convs only.",
    differences="Takes alpha, beta, transposed operands, any bias, and inputs of any rank or dynamic size.",
    example=("y = Gemm(x[1,512], W, b)", "y = Flatten(Conv(Reshape(x, [1,8,8,8]), W, b))"),
    lowering=True,
)
