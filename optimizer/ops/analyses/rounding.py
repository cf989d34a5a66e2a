"""Where arithmetic has to keep its last digit, because a step after it would turn a change there into a whole one.

Rounding to a grid (QuantizeLinear, Floor) has an edge between any two results, so some element of a tensor is always
close to one, wherever it came from. A decision (a threshold, ArgMax) has a single edge. Only values that can land
exactly on it are at risk: those computed from pixels, counts or saturated values, and not through trained weights.
"""

import numpy as np
from onnx import TensorProto

from optimizer.graph import Refusal
from optimizer.graph.ir import Model, Node, Value, once_per_sweep
from optimizer.graph.order import in_dependency_order
from optimizer.graph.proto.functions import callee_key, function_key
from optimizer.graph.proto.read import nested_node_protos
from optimizer.graph.schemas import STANDARD_DOMAINS
from optimizer.graph.tensor import COMPUTE_FLOATS, FLOATS, Tensor, is_float, numpy_dtype
from optimizer.ops.analyses.downstream import Sensitivity
from optimizer.ops.analyses.quantization import DEQUANTIZE, INTEGER_PRODUCTS
from optimizer.ops.analyses.signed_zeros import require_zero_sign_unread
from optimizer.ops.registry import OPS
from optimizer.ops.traits import COMPARISONS, LAYOUT_OPS, RECURRENT

_ALL, _FIRST, _REST = range(9), range(1), range(1, 4)
_ROUNDED_INPUTS = {
    **dict.fromkeys(("Ceil", "DynamicQuantizeLinear", "Floor", "Mod", "Range", "Round"), _ALL),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QuantizeLinear"), _ALL),
    **dict.fromkeys(("BitCast", "Cast", "CastLike", "OneHot"), _FIRST),
    **dict.fromkeys(("GridSample", "MaxRoiPool", "Resize", "Upsample"), _REST),
}
_RANKINGS = frozenset(("ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK", "Unique"))
_LOOKUPS = frozenset(
    f"ai.onnx.ml::{op}"
    for op in ("Binarizer", "LabelEncoder", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
)
_THRESHOLDS = frozenset(("Cast", "CastLike", "NonZero", "RoiAlign", "Round", "Shrink", "Sign", "ThresholdedRelu"))
_DECISIONS = COMPARISONS | _LOOKUPS | _RANKINGS | _THRESHOLDS
_SATURATING = frozenset(("Clip", "HardSigmoid", "Max", "Min", "Relu"))
_LAYERS = RECURRENT | {"Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "LayerNormalization", "MatMul", "Mul"}
_GLANCE = 256  # elements


def rounding_step_after(value: Value) -> Node | None:
    """A node that could turn a change in the value's last digit into a whole step."""
    return _ROUNDINGS.observer(value) or _TIES.observer(value)


def is_step(node: Node, index: int) -> bool:
    """Whether the node rounds the floats in this input to a grid, or decides by them."""
    decides = node.op in _DECISIONS and not (node.op.startswith("Cast") and node.output.dtype in COMPUTE_FLOATS)
    decides |= node.op == "MaxPool" and len(node.outputs) > 1
    return _is_float(node.inputs[index]) if decides else _rounds(node, index)


def require_no_step_after(value: Value) -> None:
    """For a rule that rounds differently. Floor(11 * 13 / 11) is 13, and Floor(11 * (13 / 11)) is 12."""
    _refuse(rounding_step_after(value))
    require_zero_sign_unread(value)


def require_no_tie_after(value: Value) -> None:
    """For a rewrite that the user asked for, and that rounds no worse than another runtime or device would."""
    _refuse(_TIES.observer(value))
    require_zero_sign_unread(value)


def _refuse(step: Node | None) -> None:
    if step is not None:
        raise Refusal(f"the {step.op} '{step.label}' after it could turn a change in rounding into a whole step")


def _is_float(value: Value | None) -> bool:
    """Or may be, and is computed."""
    return value is not None and value.const is None and (not value.dtype or value.dtype in COMPUTE_FLOATS)


def _carries(node: Node, index: int) -> bool:
    return _is_float(node.inputs[index]) and any(map(_is_float, node.outputs))


def _rounds(node: Node, index: int) -> bool:
    """Whether the node rounds this input to a grid."""
    if (positions := _ROUNDED_INPUTS.get(node.op)) is None:
        return "::" in node.op and _is_float(node.inputs[index]) and _foreign_op_rounds(node)
    if node.op in ("Cast", "CastLike") and node.output.dtype in (*COMPUTE_FLOATS, TensorProto.BOOL):
        return False
    if node.op == "GridSample" and node.attr("mode") != "nearest":
        return False
    if node.op == "Round" and node.input().made_by("Sigmoid", "Softmax"):  # a threshold at one half
        return False
    return index in positions and _is_float(node.inputs[index])


def _foreign_op_rounds(node: Node) -> bool:
    if node.model.header.functions and callee_key(node.proto) in _functions_with_steps(node.model):
        return True
    if rounds := OPS[node.op].rounds:
        return rounds(node)
    return "Quant" in (name := node.proto.op_type) or name.startswith(("QGemm", "QLinear"))


@once_per_sweep
def _functions_with_steps(model: Model) -> set[object]:
    """The local functions that may hold a step. Their bodies have no types to tell, and callees count as steps."""
    return {
        function_key(function)
        for function in model.header.functions
        for node in nested_node_protos(function.node)
        if node.domain not in STANDARD_DOMAINS or node.op_type in _ROUNDED_INPUTS or node.op_type in _DECISIONS
    }


def _may_tie(node: Node, index: int) -> bool:
    """Whether this input may land exactly on an edge of the node."""
    return is_step(node, index) and not _is_scattered(node.input(index))


_ROUNDINGS = Sensitivity(frozenset(_ROUNDED_INPUTS), _rounds, _carries)
_TIES = Sensitivity(
    _DECISIONS.union(_ROUNDED_INPUTS, ["MaxPool"]),
    _may_tie,
    lambda node, index: _carries(node, index) and not _is_scattered(node.input(index)),
)


def _is_scattered(value: Value) -> bool:
    """Whether trained weights have spread the value's elements out, so that they meet an edge only by chance."""
    known: dict[Value, bool] = value.graph.model.analyses.setdefault("scattered", {})

    def sources(each: Value) -> list[Value]:
        """Notes the answer if the producer alone gives it. Otherwise it follows from these."""
        node = each.producer
        if each in known:
            return []
        if node and _has_quantized_weights(node):
            known[each] = True
        elif node is None or node.op in _SATURATING or node.op == "Sign" or (node.inputs and _rounds(node, 0)):
            known[each] = False
        elif node.op in _LAYERS and any(map(_looks_trained, node.reads()[:2])):
            known[each] = True
        else:
            return _scatterable_inputs(node)
        return []

    for each in in_dependency_order([value], sources):
        if each not in known and (node := each.producer):
            found = [known[source] for source in _scatterable_inputs(node)]
            selects = node.op in ("Concat", "Where") or node.subgraphs
            known[each] = bool(found) and (all if selects else any)(found)
    return known[value]


def _has_quantized_weights(node: Node) -> bool:
    is_layer = "::" in node.op and (OPS[node.op].macs or OPS[node.op].tables) and _is_float(node.output)
    weights = (value for value in node.reads() if value.const and (value.rank or 0) > 1)
    return node.op in INTEGER_PRODUCTS or bool(is_layer and any(not is_float(value.dtype) for value in weights))


def _scatterable_inputs(node: Node) -> list[Value]:
    values = filter(None, (*node.inputs, *(result for body in node.subgraphs for result in body.outputs)))
    return [value for value in values if _is_float(value) or (value.producer and value.producer.op in INTEGER_PRODUCTS)]


def _looks_trained(weights: Value) -> bool:
    """A filter that someone designed repeats a few numbers, or has round ones."""
    while node := weights.made_by("Cast", *LAYOUT_OPS):
        weights = node.input()
    if dequantization := weights.made_by(*DEQUANTIZE):
        return dequantization.input().const is not None and (dequantization.input().rank or 0) > 1
    tensor = weights.const or weights.graph.initializers.get(weights)
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
        return False
    dtype = numpy_dtype(tensor.dtype)
    head = np.frombuffer(tensor.blob.part(0, _GLANCE * dtype.itemsize).read(), dtype) if tensor.blob else tensor.array()
    sizes = [abs(number) for number in head.ravel()[:_GLANCE].tolist() if number]
    return len({size for size in sizes if size * 256 % 1}) > max(len(sizes) // 2, 3)
