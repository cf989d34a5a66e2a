"""Classes of ops that rules, shapes, tiling and planning treat alike."""

from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import MOVED_ATTRIBUTES
from optimizer.graph.schemas import is_standard
from optimizer.ops.registry import OPS


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


UNARY = _ops(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid "
    "HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh "
    "Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
"""Each element of the result depends on the same element of the first input. Other inputs are scalars."""

BROADCASTING = _ops(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min "
    "Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
"""Elementwise over inputs that broadcast as in numpy (from opset 7)."""

ELEMENTWISE = UNARY | BROADCASTING
ACTIVATIONS = (UNARY | {"PRelu"}) - {"Cast", "Identity"}
COMMUTATIVE = _ops("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Mul Or Xor")
RESHAPES = _ops("Flatten Reshape Squeeze Unsqueeze")
"""The result is the first input's elements in the same order."""

LAYOUT_OPS = RESHAPES | {"Transpose"}
SELECTIONS = LAYOUT_OPS | _ops("Expand Gather GatherND Identity Slice Split Tile")
"""Each element of a result is one of the first input's."""
MOVES = SELECTIONS | _ops("Concat ConstantOfShape Pad Trilu Where")
"""Each element of a result is a copy of some operand's, or a constant."""
MEASURES = _ops("Shape Size")
"""They read no elements."""

COMPARISONS = _ops("Equal Greater GreaterOrEqual Less LessOrEqual")
POOLS = _ops("AveragePool LpPool MaxPool")
GLOBAL_POOLS = _ops("GlobalAveragePool GlobalLpPool GlobalMaxPool")
REDUCTIONS = frozenset(op for op in MOVED_ATTRIBUTES if op.startswith("Reduce"))
RECURRENT = _ops("GRU LSTM RNN")
RANDOM = _ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")

_NON_DECREASING = _ops("Asinh Atan Ceil Clip Erf Exp Floor Identity Relu Round Sigmoid Sign Softplus Softsign Tanh")


def is_non_decreasing(node: Node) -> bool:
    """Whether the node is an elementwise function of its first input that never turns an order around."""
    if node.op in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "ThresholdedRelu"):
        return bool(node.attr("alpha") >= 0 and node.attr("gamma", 0) >= 0)
    if node.op == "PRelu":
        slope = node.input(1).const
        return slope is not None and bool((slope.array() >= 0).all())
    return node.op in _NON_DECREASING


def is_training(node: Node) -> bool:
    """Whether a Dropout or BatchNormalization may be in training mode."""
    if node.opset < 7 and not node.attr("is_test"):
        return True
    if node.op == "Dropout":
        mode = node.optional_input(2)
        return mode is not None and (mode.const is None or bool(mode.const.array().any()))
    return bool(node.attr("training_mode")) or any(value.name for value in node.outputs[1:])


def is_deterministic(node: Node) -> bool:
    """Whether equal inputs are known to give equal outputs. Outside the standard, an op's entry has to say so."""
    if not is_standard(node.op):
        return OPS[node.op].is_deterministic
    if node.op in RANDOM or (node.op == "Dropout" and is_training(node)):
        return False
    return all(is_deterministic(inner) for subgraph in node.subgraphs for inner in subgraph.members)


def is_channelwise(node: Node, rank: int) -> bool:
    """Whether each channel of the result, which has this rank, depends on the same channel of the inputs alone."""
    if node.op == "BatchNormalization":
        return not is_training(node) and bool(node.attr("spatial", 1))
    if node.op in BROADCASTING:
        return node.opset >= 7 and node.output.rank == rank
    return node.op in UNARY or node.op == "InstanceNormalization"


def has_common_type(value: Value) -> bool:
    """Whether runtimes have every data movement op for its type. Not so for 8-bit floats and packed types."""
    return value.dtype <= TensorProto.BFLOAT16
