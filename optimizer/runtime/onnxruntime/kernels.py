"""The ops that onnxruntime cannot run, or runs wrongly, at some type or opset."""

from onnx import TensorProto

from optimizer.graph import Node, Refusal, require
from optimizer.graph.order import reachable
from optimizer.graph.tensor import dtype_name
from optimizer.ops.traits import RANDOM
from optimizer.runtime.onnxruntime.traps import PROPAGATING

_NO_KERNEL_FROM = {
    **dict.fromkeys(("Affine", "Crop", "DynamicSlice", "GRUUnit", "GivenTensorFill", "ImageScaler"), 10),
    **dict.fromkeys(("ParametricSoftplus", "Scale", "ScaledTanh"), 10),
    **dict.fromkeys((*RANDOM, "GlobalLpPool", "MaxRoiPool", "RoiAlign"), 22),
    "Swish": 25,
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear", "Optional", "OptionalGetElement", "OptionalHasElement"), 28),
}
"""The opset from which onnxruntime no longer loads an op. Those of opset 10 were never part of the standard."""
_TYPED_KERNEL_FROM: dict[tuple[str, int], int] = {
    ("Clip", TensorProto.DOUBLE): 12,
    ("DepthToSpace", TensorProto.INT8): 11,
    ("DepthToSpace", TensorProto.UINT8): 11,
    ("GridSample", TensorProto.DOUBLE): 20,
    ("Max", TensorProto.DOUBLE): 8,
    ("MaxPool", TensorProto.DOUBLE): 8,
    ("Min", TensorProto.DOUBLE): 8,
}
"""The first opset in which onnxruntime loads an op of a type that the standard allows earlier."""


def require_kernel(op: str, dtype: int, opset: int) -> None:
    """Refuse an op that a rule would bring in, unless onnxruntime can run it."""
    # Its LogSoftmax of float64 takes the logarithm in float32, and drops NaN.
    supported = dtype in (TensorProto.FLOAT, TensorProto.FLOAT16) or (dtype, op) == (TensorProto.DOUBLE, "Softmax")
    require(supported, f"it is {op}, which onnxruntime does not compute in {dtype_name(dtype)}")
    if opset >= (limit := _NO_KERNEL_FROM.get(op, opset + 1)):
        raise Refusal(f"it is {op}, which onnxruntime runs at opset {limit - 1} only")


def require_kernel_at(node: Node, opset: int) -> None:
    """Refuse to take a node to an opset at which onnxruntime would no longer load it."""
    if node.opset < (limit := _NO_KERNEL_FROM.get(node.op, 0)) <= opset:
        raise Refusal(f"onnxruntime cannot run that op from opset {limit} on", opset=limit - 1)
    if node.outputs and opset < (first := _TYPED_KERNEL_FROM.get((node.op, node.output.dtype), 0)) <= node.opset:
        raise Refusal(f"onnxruntime runs that op on {dtype_name(node.output.dtype)} only from opset {first} on")
    if node.op == "DequantizeLinear" and node.opset < 21 <= opset and (mover := _unquantized_int8_move(node)):
        model = f"a model in which {mover.op} reads dequantized int8 and its result is not quantized"
        raise Refusal(f"from opset 21 on, onnxruntime fails to load {model}", opset=20)


def _unquantized_int8_move(node: Node) -> Node | None:
    """onnxruntime's default optimizations move a DequantizeLinear past such a reader."""
    constants = [value.const for value in node.inputs[1:] if value and value.const and value.const.size == 1]
    is_weight = (node.input().made_by("QuantizeLinear") or node).input().const is not None
    if len(constants) < 2 or constants[1].dtype != TensorProto.INT8 or is_weight:
        return None

    def is_quantized(mover: Node) -> bool:
        after = reachable([mover], lambda each: each.output.readers if each.op in PROPAGATING else ())
        return any(each.op == "QuantizeLinear" for each in after)

    return next((each for each in node.output.readers if each.op in PROPAGATING and not is_quantized(each)), None)
