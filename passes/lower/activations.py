"""Activations in plain arithmetic, in the forms that compilers recognize."""

import math

import numpy as np

from optimizer.graph import Node, Value
from optimizer.graph.operands import known_shape, operand
from optimizer.graph.tensor import WIDE_FLOATS, is_float, numpy_dtype
from optimizer.ops.analyses.signed_zeros import require_zero_sign_unread
from optimizer.ops.arguments import axis_of
from optimizer.ops.elements import INTEGERS
from optimizer.rewrite import require

from .speller import Speller, spelling


@spelling("Gelu")
def spell_gelu(s: Speller, node: Node) -> Value:
    """Gelu(x) = x * (1 + Erf(x / sqrt(2))) / 2, or the same with Tanh if the node says so."""
    x = s.widened(node.input())
    if node.attr("approximate") == "tanh":
        cubic = s("Add", x, s("Mul", s("Mul", s("Mul", x, x), x), 0.044715))
        gate = s("Tanh", s("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = s("Erf", s("Div", x, math.sqrt(2)))
    return s.cast(s("Mul", s("Mul", x, s("Add", gate, 1)), 0.5), node.output.dtype)


@spelling("HardSwish")
def spell_hard_swish(s: Speller, node: Node) -> Value:
    """HardSwish(x) = x * (Clip(x + 3, 0, 6) / 6)"""
    return s("Mul", node.input(), _sixths(s, node.input()))


@spelling("HardSigmoid")
def spell_hard_sigmoid(s: Speller, node: Node) -> Value:
    """HardSigmoid(x) = Clip(alpha * x + beta, 0, 1)"""
    alpha, beta = node.attr("alpha"), node.attr("beta")
    if beta == 0.5 and math.isclose(alpha, 1 / 6, rel_tol=1e-6):
        return _sixths(s, node.input())
    return s("Clip", s("Add", s("Mul", node.input(), alpha), beta), min=0.0, max=1.0)


def _sixths(s: Speller, x: Value) -> Value:
    return s("Mul", s("Clip", s("Add", x, 3), min=0.0, max=6.0), 1 / 6)


@spelling("Swish")
def spell_swish(s: Speller, node: Node) -> Value:
    """Swish(x) = x * Sigmoid(alpha * x)"""
    x, alpha = node.input(), node.attr("alpha")
    return s("Mul", x, s("Sigmoid", x if alpha == 1 else s("Mul", x, alpha)))


@spelling("Mish")
def spell_mish(s: Speller, node: Node) -> Value:
    """Mish(x) = x * Tanh(Softplus(x))"""
    return s("Mul", node.input(), s("Tanh", s("Softplus", node.input())))


@spelling("Softplus")
def spell_softplus(s: Speller, node: Node) -> Value:
    """Softplus(x) = Relu(x) + Log(1 + Exp(-Abs(x))), which neither overflows nor vanishes."""
    x = s.widened(node.input())
    total = s("Add", small := s("Exp", s("Neg", s("Abs", x))), 1)
    # What that sum rounds away is added back, or the result would be 0 from about -17 down.
    tail = s("Add", s("Log", total), s("Sub", small, s("Sub", total, 1)))
    return s.cast(s("Add", s("Relu", x), tail), node.output.dtype)


@spelling("LeakyRelu", "PRelu")
def spell_prelu(s: Speller, node: Node) -> Value:
    """PRelu(x, a) = Relu(x) - a * Relu(-x)"""
    require(is_float(node.output.dtype), "runtimes have no Relu for integers")
    require_zero_sign_unread(node.output)
    x, slope = node.input(), node.optional_input(1) or node.attr("alpha")
    return s("Sub", s("Relu", x), s("Mul", s("Relu", s("Neg", x)), slope))


@spelling("Clip", "Relu")
def spell_clip(s: Speller, node: Node) -> Value:
    """Clip(x, a, b) = Min(Max(x, a), b), and Relu(x) = Max(x, 0)."""
    require_zero_sign_unread(node.output)
    x = node.input()
    if node.op == "Relu":
        return s("Max", x, 0)
    has_bounds = {"min", "max"} <= node.attrs.keys() or all(map(node.optional_input, (1, 2)))
    require(has_bounds or x.dtype in (*WIDE_FLOATS, *INTEGERS), "runtimes disagree on its absent bound")
    for op, name, index in (("Max", "min", 1), ("Min", "max", 2)):
        bound = operand(node, name) if node.opset < 11 else node.optional_input(index)
        if bound is None and x.dtype in WIDE_FLOATS:  # it stands for a finite limit
            bound = float(getattr(np.finfo(numpy_dtype(x.dtype)), name))
        x = x if bound is None else s(op, x, bound)
    return x


@spelling("Hardmax", "LogSoftmax", "Softmax")
def softmax_on_last_axis(s: Speller, node: Node) -> Value | None:
    """Softmax(x, axis) = Transpose(Softmax(Transpose(x))), for an opset before 13, which has no inner axis."""
    if node.opset < 13 or s.objections(node).keys() != {f"opset of {node.op}"}:
        return None
    order, axis = list(range(len(known_shape(node.input())))), axis_of(node)
    order[axis], order[-1] = order[-1], axis
    return s("Transpose", s(node.op, s("Transpose", node.input(), perm=order), axis=-1), perm=order)


@spelling("LogSoftmax", "Softmax")
def spell_softmax(s: Speller, node: Node) -> Value:
    """Softmax(x) = Exp(x - max(x)) / sum(Exp(x - max(x))), and LogSoftmax likewise."""
    x, axis = s.widened(node.input()), axis_of(node)
    axes = [axis] if node.opset >= 13 else list(range(axis, len(known_shape(x))))
    shifted = s("Sub", x, s("ReduceMax", x, axes=axes))
    total = s("ReduceSum", powers := s("Exp", shifted), axes=axes)
    result = s("Div", powers, total) if node.op == "Softmax" else s("Sub", shifted, s("Log", total))
    return s.cast(result, node.output.dtype)
