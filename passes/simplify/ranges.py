"""What the elements of a tensor can be at any input: limits, and whether NaN is among them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Tensor, Value
from optimizer.graph.operands import operand
from optimizer.graph.order import in_dependency_order
from optimizer.graph.tensor import FLOATS, numpy_dtype
from optimizer.ops.features import is_reviewed
from optimizer.ops.traits import SELECTIONS
from optimizer.rewrite import Context

from .facts import uniform_value

_LONGEST_AXIS = 2**31
_ROUNDING = 1.1
"""A factor that covers the rounding errors of a sum."""


class Range(NamedTuple):
    """Every element is within the limits, or else is NaN."""

    low: float = -math.inf
    high: float = math.inf
    has_nan: bool = True

    @property
    def magnitude(self) -> float:
        """That of the largest element that is not NaN."""
        return max(-self.low, self.high)

    @property
    def peak(self) -> float:
        """The magnitude, but infinite unless every element is proven to be finite."""
        return math.inf if self.has_nan else self.magnitude


_of_tensors: WeakKeyDictionary[Tensor, Range] = WeakKeyDictionary()


def range_of(value: Value, context: Context[Any]) -> Range:
    """Looks at each node once in a sweep. A rewrite keeps every value as it is, so it cannot outdate a range."""
    known: dict[Value, Range] = context.cache.setdefault(range_of, {})

    def sources(each: Value) -> list[Value]:
        return node.reads() if each not in known and (node := _ruled_producer(each)) else []

    for each in in_dependency_order([value], sources):
        if each in known:
            continue
        if node := _ruled_producer(each):
            inputs = [known[source] if source else Range(0, 0, False) for source in node.inputs]
            known[each] = _rounded(_RULES[node.op](node, inputs), each.dtype)
        else:
            known[each] = _at_source(each)
    return known[value]


def _ruled_producer(value: Value) -> Node | None:
    """The producer, if a rule gives the value's range from those of its inputs."""
    node = value.producer if value.const is None and value.dtype in FLOATS else None
    is_ruled = node and node.op in _RULES and is_reviewed(node) and (value is node.output or node.op == "Split")
    return node if is_ruled else None


def _at_source(value: Value) -> Range:
    if value.dtype == TensorProto.BOOL:
        return Range(0, 1, False)
    if value.dtype not in FLOATS:
        is_integer = value.dtype and numpy_dtype(value.dtype).kind in "iu"
        return Range(-(2.0**64), 2.0**64, False) if is_integer else Range()
    if value.const is not None:
        if value.const not in _of_tensors:
            _of_tensors[value.const] = _measured(value.const)
        return _of_tensors[value.const]
    number = uniform_value(value)
    return Range() if number is None or math.isnan(number) else Range(number, number, False)


def _measured(tensor: Tensor) -> Range:
    dtype = numpy_dtype(tensor.dtype)
    parts = (np.frombuffer(chunk, dtype) for chunk in tensor.blob.chunks()) if tensor.blob else [tensor.array()]
    ends = [float(end) for part in parts if part.size for end in (part.min(), part.max())]
    return Range() if not ends or any(map(math.isnan, ends)) else Range(min(ends), max(ends), False)


def _rounded(exact: Range, dtype: int) -> Range:
    with np.errstate(over="ignore"):
        low, high = np.array(exact[:2]).astype(numpy_dtype(dtype)).tolist()
    return Range(low, high, exact.has_nan)


def _union(ranges: list[Range]) -> Range:
    lows, highs, nans = zip(*ranges, strict=True)
    return Range(min(lows), max(highs), any(nans))


def _within(node: Node, magnitude: float, inputs: list[Range]) -> Range:
    """For a sum of terms, in which an overflow may meet one of the other sign."""
    magnitude *= _ROUNDING
    if not magnitude < float(np.finfo(numpy_dtype(node.output.dtype)).max):
        return Range()
    return Range(-magnitude, magnitude, any(each.has_nan for each in inputs))


def _arithmetic(node: Node, inputs: list[Range]) -> Range:
    left, right = inputs
    if node.op == "Div" and right.low <= 0 <= right.high:
        return Range()
    function = {"Add": np.add, "Div": np.divide, "Mul": np.multiply, "Sub": np.subtract}[node.op]
    with np.errstate(all="ignore"):
        corners = function.outer(np.array(left[:2], float), np.array(right[:2], float))
    if np.isnan(corners).any():
        return Range()
    has_nan = left.has_nan or right.has_nan or (node.op == "Mul" and math.inf in (left.peak, right.peak))
    return Range(float(corners.min()), float(corners.max()), has_nan)


def _clip(node: Node, inputs: list[Range]) -> Range:
    if any(bound.const is None for bound in node.reads()[1:]):
        return Range()
    is_relu = node.op == "Relu"
    low, high = (0, math.inf) if is_relu else (operand(node, "min", -math.inf), operand(node, "max", math.inf))
    largest = float(np.finfo(numpy_dtype(node.output.dtype)).max)  # an absent bound is finite
    x = Range(min(inputs[0].low, largest), max(inputs[0].high, -largest), inputs[0].has_nan)
    return Range(min(max(x.low, low), high), min(max(x.high, low), high), x.has_nan) if low <= high else Range()


def _length(value: Value, first_axis: int = -1) -> float:
    """How many elements the axes from this one on hold at most."""
    count = math.prod(value.shape[first_axis:]) if value.shape else None
    return count if isinstance(count, int) else _LONGEST_AXIS


def _normalization(node: Node, inputs: list[Range]) -> Range:
    x, scale, *bias = inputs
    length = _length(node.input(), node.attr("axis"))
    if node.attr("epsilon") <= 0:
        return Range()
    may_overflow = not x.peak * length < float(np.finfo(np.float32).max)
    magnitude = math.sqrt(length) * scale.magnitude + sum(each.magnitude for each in bias)
    return _within(node, magnitude, [Range(has_nan=may_overflow), scale, *bias])


def _attention(node: Node, inputs: list[Range]) -> Range:
    query, key, value, mask, past_key, past_value = [*inputs, *[Range(0, 0, False)] * 3][:6]
    product = query.peak * max(key.peak, past_key.peak) * _length(node.input()) * max(node.attr("scale", 1), 1)
    is_tame = not mask.has_nan and _within(node, product + max(mask.high, 0), []).peak < math.inf
    return _within(node, max(value.peak, past_value.peak), []) if is_tame else Range()


def _product(node: Node, inputs: list[Range]) -> Range:
    length = max(_length(node.input()), _length(node.input(), 0) if node.attr("transA") else 0)
    total = inputs[0].magnitude * inputs[1].magnitude * length * max(abs(node.attr("alpha", 1)), 1)
    if node.op == "MatMul" and node.output.dtype == TensorProto.FLOAT16:  # only there is room that short
        total = min(total, _projection_of_normalized(node))
    return _within(node, total + sum(each.magnitude for each in inputs[2:]) * abs(node.attr("beta", 1)), inputs)


def _projection_of_normalized(node: Node) -> float:
    """A normalized row of n elements is at most Sqrt(n) long, which limits its product with each column."""
    norm, weights = node.input(0).made_by("LayerNormalization", "RMSNormalization"), node.input(1).const
    if norm is None or not is_reviewed(norm) or norm.output is not node.input(0) or not weights or not weights.size:
        return math.inf
    parameters = [value.const.array() for value in norm.reads()[1:] if value.const and value.shape == weights.shape[:1]]
    is_plain = norm.attr("axis") == -1 and norm.attr("epsilon") > 0 and len(weights.shape) == 2
    if not is_plain or len(parameters) != len(norm.reads()) - 1:
        return math.inf
    matrix, (scale, *bias) = weights.array().astype(np.float32), parameters
    with np.errstate(all="ignore"):
        lengths = np.sqrt(len(scale) * np.einsum("i,ij,ij->j", np.square(scale, dtype=np.float32), matrix, matrix))
        return float((lengths + sum(np.abs(each @ matrix) for each in bias)).max())


_RULES: dict[str, Callable[[Node, list[Range]], Range]] = {
    **dict.fromkeys((*SELECTIONS, "Cast"), lambda node, x: x[0]),
    **dict.fromkeys(("Add", "Div", "Mul", "Sub"), _arithmetic),
    **dict.fromkeys(("Clip", "Relu"), _clip),
    **dict.fromkeys(("Concat", "Max", "Min"), lambda node, x: _union(x)),
    **dict.fromkeys(("Cos", "Sin"), lambda node, x: Range(-1, 1, x[0].peak == math.inf)),
    **dict.fromkeys(("Erf", "Tanh"), lambda node, x: Range(-1, 1, x[0].has_nan)),
    **dict.fromkeys(("Gelu", "HardSwish", "Mish", "Swish"), lambda node, x: _within(node, x[0].magnitude, x)),
    **dict.fromkeys(("Gemm", "MatMul"), _product),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _normalization),
    "Abs": lambda node, x: Range(0, x[0].magnitude, x[0].has_nan),
    "Attention": _attention,
    "Neg": lambda node, x: Range(-x[0].high, -x[0].low, x[0].has_nan),
    "RotaryEmbedding": lambda node, x: _within(node, x[0].magnitude * (x[1].magnitude + x[2].magnitude + 1), x),
    "Sigmoid": lambda node, x: Range(0, 1, x[0].has_nan),
    "Softmax": lambda node, x: Range(0, 1, x[0].peak == math.inf),
    "Where": lambda node, x: _union(x[1:]),
}
