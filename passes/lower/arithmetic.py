"""Arithmetic, comparisons and products in other arithmetic."""

from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_array, known_shape
from optimizer.graph.tensor import WIDE_FLOATS, is_float
from optimizer.ops.arguments import reduced_axes
from optimizer.rewrite import require

from .speller import Speller, spelling


@spelling("GreaterOrEqual", "LessOrEqual")
def spell_comparison(s: Speller, node: Node) -> Value:
    """a >= b is Or(a > b, a == b), and Not(a < b) for integers."""
    strict, opposite = ("Greater", "Less") if node.op == "GreaterOrEqual" else ("Less", "Greater")
    if node.input().dtype and not is_float(node.input().dtype):
        return s("Not", s(opposite, *node.inputs))
    return s("Or", s(strict, *node.inputs), s("Equal", *node.inputs))


@spelling("Or")
def spell_or(s: Speller, node: Node) -> Value:
    """Or(a, b) = Not(And(Not(a), Not(b)))"""
    return s("Not", s("And", *(s("Not", value) for value in node.reads())))


@spelling("IsNaN")
def spell_is_nan(s: Speller, node: Node) -> Value:
    """IsNaN(x) = Not(x == x)"""
    return s("Not", s("Equal", node.input(), node.input()))


@spelling("Max", "Min")
def spell_integer_extreme(s: Speller, node: Node) -> Value | None:
    """Max(a, b) = Where(a > b, a, b) for integers, and Min likewise."""
    if node.output.dtype not in (TensorProto.INT32, TensorProto.INT64):
        return None
    order = "Greater" if node.op == "Max" else "Less"
    return reduce(lambda a, b: s("Where", s(order, a, b), a, b), node.reads())


@spelling("Mean", "Sum")
def spell_sum(s: Speller, node: Node) -> Value:
    """Sum(a, b, c) = a + b + c, and Mean is that over their number."""
    if node.op == "Sum":
        return reduce(partial(s, "Add"), node.reads())
    return s.cast(
        s("Div", reduce(partial(s, "Add"), map(s.widened, node.reads())), len(node.inputs)), node.output.dtype
    )


@spelling("Neg")
def spell_neg(s: Speller, node: Node) -> Value:
    """-x = x * -1"""
    return s("Mul", node.input(), -1)


@spelling("Abs")
def spell_abs(s: Speller, node: Node) -> Value:
    """Abs(x) = Relu(x) + Relu(-x), and Max(x, -x) for integers."""
    x = node.input()
    return s("Add", s("Relu", x), s("Relu", s("Neg", x))) if is_float(x.dtype) else s("Max", x, s("Neg", x))


@spelling("Reciprocal")
def spell_reciprocal(s: Speller, node: Node) -> Value:
    """Reciprocal(x) = 1 / x"""
    return s("Div", 1, node.input())


@spelling("Div")
def spell_division(s: Speller, node: Node) -> Value:
    """x / c = x * (1 / c) for a constant c."""
    require(node.output.dtype in WIDE_FLOATS, "its inverse would round too coarsely")
    with np.errstate(all="ignore"):
        inverse = np.asarray(1 / constant_array(node.input(1)))
    is_normal = np.isfinite(inverse) & (np.abs(inverse) >= np.finfo(inverse.dtype).tiny)
    require(is_normal.all(), "its inverse would overflow or vanish")
    return s("Mul", node.input(), inverse)


@spelling("Pow")
def spell_power(s: Speller, node: Node) -> Value:
    """x ** 2 = x * x and x ** 3 = x * x * x. Any other exponent gets the type of x, if that holds it exactly."""
    x, exponent = node.input(0), node.input(1)
    array = constant_array(exponent)
    if array.size == 1 and array.ndim <= (x.rank or 0) and array.item() in (2, 3):
        return reduce(partial(s, "Mul"), [x] * int(array.item()))
    converted = s.patch.constant(array, x.dtype)
    require(is_float(x.dtype) and np.array_equal(constant_array(converted), array), "its exponent has another type")
    return s("Pow", x, converted)


@spelling("CastLike")
def spell_cast_like(s: Speller, node: Node) -> Value:
    """CastLike(x, y) = Cast(x, the type of y)"""
    require(node.input(1).dtype, "its type is not known")
    return s("Cast", node.input(), to=node.input(1).dtype, **node.attrs)


@spelling("GlobalAveragePool", "GlobalMaxPool")
def spell_global_pool(s: Speller, node: Node) -> Value:
    """GlobalAveragePool(x) = ReduceMean(x) over the image, and GlobalMaxPool likewise."""
    op = "ReduceMax" if node.op == "GlobalMaxPool" else "ReduceMean"
    return s(op, node.input(), axes=list(range(2, len(known_shape(node.input())))))


@spelling("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")
def spell_reduction(s: Speller, node: Node) -> Value:
    """ReduceL2(x) = Sqrt(ReduceSum(x * x)), and so for the other sums of a function."""
    require(is_float(node.input().dtype) and (axes := reduced_axes(node)), "it reduces integers, or no axis")
    x = s.widened(node.input())
    terms = x if node.op == "ReduceLogSum" else s("Abs", x) if node.op == "ReduceL1" else s("Mul", x, x)
    total = s("ReduceSum", terms, axes=axes, keepdims=node.attr("keepdims"))
    last = {"ReduceL2": "Sqrt", "ReduceLogSum": "Log"}.get(node.op)
    return s.cast(s(last, total) if last else total, node.output.dtype)
