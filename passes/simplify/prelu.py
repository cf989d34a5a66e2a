"""Recognizing a leaky ReLU that is spelt with two plain ones, or as a choice."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from optimizer.graph import Array, Node, Value
from optimizer.graph.operands import constant_array
from optimizer.graph.tensor import numpy_dtype
from optimizer.ops.analyses.signed_zeros import require_zero_sign_unread
from optimizer.rewrite import Patch, require, require_no_step_after, rule
from optimizer.rewrite.patch import replace_with_op

from .facts import broadcasts_into, scalar

_MAX_FACTORS = 4


class _Scaled(NamedTuple):
    """A value that is `base` times `sign` and all the factors, as computed by `nodes`."""

    base: Value
    sign: int
    factors: tuple[Value, ...] = ()
    nodes: tuple[Node, ...] = ()


@rule("Add", "Sub")
def prelu_from_relus(node: Node) -> Patch | None:
    """relu(x) - a * relu(-x) = prelu(x, a), which is a LeakyRelu if a is one number."""
    signs = (1, -1 if node.op == "Sub" else 1)
    first, second = (_scaled_relu(node.input(index), signs[index]) for index in (0, 1))
    if first is None or second is None or node.opset < 7:
        return None
    for positive, negative in ((first, second), (second, first)):
        x, mirrored = (term.nodes[-1].input(0) for term in (positive, negative))  # what the Relus read
        inner = next((each for each in _scalings(_Scaled(mirrored, 1)) if each.base is x), None)
        if inner is not None and inner.nodes:
            if not ((_coefficient(positive) == 1).all() and (_coefficient(inner) < 0).all()):
                return None
            _require_fusable(x, node, [positive, negative, inner])
            return _fused(node, x, _coefficient(negative) * _coefficient(inner))
    return None


@rule("Max", "Where")
def prelu_from_choice(node: Node) -> Patch | None:
    """Where(x > 0, x, a * x) = prelu(x, a), and so is Max(x, a * x) for 0 < a <= 1."""
    if len(node.inputs) != (3 if node.op == "Where" else 2) or node.opset < 7:
        return None
    for x, scaled in ((node.input(-2), node.input(-1)), (node.input(-1), node.input(-2))):
        term = next((each for each in _scalings(_Scaled(scaled, 1)) if each.base is x and each.nodes), None)
        if term is None or not all(factor.const is not None for factor in term.factors):
            continue
        slope = _coefficient(term)
        if _keeps_positives(node, x) if node.op == "Where" else ((slope > 0) & (slope <= 1)).all():
            _require_fusable(x, node, [term])
            return _fused(node, x, slope)
    return None


def _keeps_positives(where: Node, x: Value) -> bool:
    test = where.input().made_by("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    if test is None or test.input() is not x or scalar(test.input(1), x.rank) != 0:
        return False
    return where.input(1 if test.op.startswith("Greater") else 2) is x


def _scalings(term: _Scaled) -> Iterator[_Scaled]:
    """The term, and every way to write it as a multiple of an earlier value."""
    yield term
    node = term.base.made_by("Neg", "Mul", "Sub")
    if node is None or len(term.nodes) == _MAX_FACTORS:
        return
    nodes = (*term.nodes, node)
    if node.op == "Mul":
        for base, factor in ((node.input(0), node.input(1)), (node.input(1), node.input(0))):
            yield from _scalings(_Scaled(base, term.sign, (*term.factors, factor), nodes))
    elif node.op == "Neg" or scalar(node.input(0), node.input(1).rank) == 0:
        yield from _scalings(_Scaled(node.input(-1), -term.sign, term.factors, nodes))


def _scaled_relu(value: Value, sign: int) -> _Scaled | None:
    for term in _scalings(_Scaled(value, sign)):
        if relu := term.base.made_by("Relu"):
            return term._replace(nodes=(*term.nodes, relu))
    return None


def _coefficient(term: _Scaled) -> Array:
    factors = (constant_array(factor).astype(np.float64) for factor in term.factors)
    return np.asarray(math.prod(factors, start=np.float64(term.sign)))


def _require_fusable(x: Value, root: Node, terms: list[_Scaled]) -> None:
    require(x.dtype in (TensorProto.FLOAT, TensorProto.FLOAT16), "only float32 and float16 have kernels at every opset")
    nodes = dict.fromkeys(node for term in terms for node in term.nodes)
    for node in nodes:
        is_private = all(reader is root or reader in nodes for reader in node.output.readers)
        require(is_private, f"'{node.output.name}' is also read elsewhere")
    if sum((np.abs(constant_array(factor)) != 1).any() for term in terms for factor in term.factors) > 1:
        require_no_step_after(root.output)
    for factor in (factor for term in terms for factor in term.factors):
        fits = broadcasts_into(factor.shape or (), x.shape or ())
        require(fits, f"'{factor.name}' may broadcast '{x.name}' to a larger shape")


def _fused(root: Node, x: Value, slope: Array) -> Patch:
    largest = np.finfo(np.float16 if x.dtype == TensorProto.FLOAT16 else np.float32).max
    require((np.abs(slope) <= largest).all(), "its slope is not finite")
    require_zero_sign_unread(root.output)
    if slope.size and (slope == slope.flat[0]).all():
        return replace_with_op(root, "LeakyRelu", x, alpha=float(slope.flat[0]))
    return replace_with_op(root, "PRelu", x, slope.astype(numpy_dtype(x.dtype)))
