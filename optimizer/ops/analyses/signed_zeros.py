"""Where the sign of a zero matters. -0 and +0 are the same number until something divides by them."""

from onnx import TensorProto

from optimizer.graph import Refusal
from optimizer.graph.ir import Model, Node, Value, once_per_sweep
from optimizer.graph.operands import operand
from optimizer.graph.tensor import Array, numpy_dtype
from optimizer.ops.analyses.downstream import Sensitivity

_BLIND_OPS = ("Abs", "Cos", "Exp", "Log", "LogSoftmax", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Sigmoid", "Softmax")
"""They give the same for both zeros."""
_WITH_BIAS = ("BatchNormalization", "Conv", "ConvTranspose", "InstanceNormalization", "LayerNormalization")
_LARGEST_CONSTANT = 4096  # elements; larger ones stay on disk


def require_zero_sign_unread(value: Value) -> None:
    """Refuse if it can matter which sign the zeros of a value have. In an output it does not."""
    if _may_be_signed(value) and (reader := _SIGN_OF_ZERO.observer(value)):
        raise Refusal(f"it may change the sign of a zero, which the {reader.op} '{reader.label}' can tell")


def _may_be_signed(value: Value) -> bool:
    return not value.dtype or numpy_dtype(value.dtype).kind not in "biu"


def _constant(value: Value | None) -> Array | None:
    if value is None or value.const is None or value.const.size > _LARGEST_CONSTANT:
        return None
    return value.const.array()


def _observes(node: Node, index: int) -> bool:
    if node.op == "Pow":
        exponent = _constant(node.input(1))
        is_positive = exponent is not None and (exponent >= 0).all()
        return index == 0 and not is_positive and _may_be_signed(node.input())
    if node.op in ("Cast", "CastLike"):
        return index == 0 and node.output.dtype == TensorProto.STRING
    is_divisor = (node.op, index) in (("Div", 1), ("Reciprocal", 0))
    may_divide = "::" in node.op and node.proto.domain in _function_domains(node.model)
    return (is_divisor or may_divide or node.op == "BitCast") and _may_be_signed(node.input(index))


@once_per_sweep
def _function_domains(model: Model) -> set[str]:
    return {function.domain for function in model.header.functions}


def _carries(node: Node, index: int) -> bool:
    if node.op in _BLIND_OPS or not any(map(_may_be_signed, node.outputs)):
        return False
    if node.op in _WITH_BIAS:
        bias = _constant(node.optional_input(2))
        return bias is None or not bias.all()
    if node.op == "Clip" and all(bound.const is not None for bound in node.reads()[1:]):
        return bool(operand(node, "min", 0) <= 0 <= operand(node, "max", 0))
    if node.op not in ("Add", "Max", "Mul", "Pow", "Sub") or len(node.inputs) != 2:
        return True
    other = _constant(node.inputs[1 - index])
    if node.op == "Mul" or other is None:
        return node.op != "Mul" or node.inputs[0] is not node.inputs[1]
    if node.op == "Pow":
        return index == 0 and bool((other % 2).any())
    return not (other > 0 if node.op == "Max" else other).all()


_SIGN_OF_ZERO = Sensitivity(frozenset(("BitCast", "Cast", "CastLike", "Div", "Pow", "Reciprocal")), _observes, _carries)
