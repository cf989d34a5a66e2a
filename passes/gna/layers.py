"""How the GNA sees a graph: which nodes are layers, and how wide each result is."""

import math
from enum import Enum

from optimizer.graph import Dim, Node, Refusal, Shape, Value
from optimizer.graph.operands import known_shape
from optimizer.graph.tensor import COMPUTE_FLOATS
from optimizer.ops.arguments import AxisSlice, axis_slices
from optimizer.ops.traits import GLOBAL_POOLS, LAYOUT_OPS, POOLS
from optimizer.targets import Target

IDENTITY_MARK = "identity activation"
DIAGONAL_MARK = "diagonal layer"

_ACTIVATIONS = frozenset(("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "Tanh"))
ALL_POOLS = POOLS | GLOBAL_POOLS
SUMS = ("Add", "Sub")
_ACCUMULATORS = ALL_POOLS | {"Gemm", "MatMul", "Conv", "Mul", *SUMS}


class Width(Enum):
    NARROW = 16
    WIDE = 32


def is_signal(value: Value) -> bool:
    """Whether the device would handle the value, unlike shapes and indices."""
    return value.dtype in COMPUTE_FLOATS


def is_activation(node: Node) -> bool:
    return node.op in _ACTIVATIONS or (node.op == "Identity" and node.mark == IDENTITY_MARK)


def is_transparent(node: Node) -> bool:
    """Whether the node is no layer to the device, so that its result stands for its input."""
    return node.op in LAYOUT_OPS or (node.op == "Identity" and node.mark is None)


def origin(value: Value) -> Value:
    """The input, constant or layer's result that a value stands for."""
    while value.producer is not None and is_transparent(value.producer):
        value = value.producer.input(0)
    return value


def width(value: Value, target: Target) -> Width | None:
    """None for constants, which are stored in whichever width their reader needs, and for what is no signal."""
    source = origin(value)
    layer = source.producer
    if not is_signal(value) or (source.const is not None and (layer is None or layer.op == "Constant")):
        return None
    if layer is not None and (layer.op in _ACCUMULATORS or (layer.op == "Slice" and not is_aligned(layer, target))):
        return Width.WIDE
    return Width.NARROW


def aligned_elements(target: Target) -> int:
    """The number of elements from one aligned address to the next."""
    return max(target.memory.alignment // (target.memory.element_bytes or 2), 1)


def is_aligned(crop: Node, target: Target) -> bool:
    """Whether a Slice is proven to start on an aligned address."""
    try:
        shape = known_shape(crop.input(0))
        return all(starts_aligned(part, shape, target) for part in axis_slices(crop))
    except Refusal:
        return False


def starts_aligned(part: AxisSlice, shape: Shape, target: Target) -> bool:
    size, stride = shape[part.axis], math.prod(shape[part.axis + 1 :])
    start: Dim = 1  # an unknown start is aligned if every start is
    if isinstance(size, int) and (indices := part.indices(size)) is not None:
        start = indices.start if indices else 0
    elif isinstance(part.start, int) and part.start >= 0:
        start = part.start
    return start * stride % aligned_elements(target) == 0
