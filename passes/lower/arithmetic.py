"""Arithmetic, comparisons and products in other arithmetic."""

import math
from functools import partial, reduce

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_array, fixed_dims, known_integer, known_shape
from optimizer.graph.tensor import WIDE_FLOATS, is_float
from optimizer.ops.arguments import reduced_axes
from optimizer.rewrite import Refusal, require

from .speller import Speller, spelling

_LONGEST_FRAME = 2048
"""The filters of an STFT grow with its square, and take 17 MB here."""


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
    total: Value = reduce(partial(s, "Add"), node.reads())
    return total if node.op == "Sum" else s("Div", total, len(node.inputs))


@spelling("Neg")
def spell_neg(s: Speller, node: Node) -> Value:
    """-x = x * -1"""
    return s("Mul", node.input(), -1)


@spelling("Abs")
def spell_abs(s: Speller, node: Node) -> Value:
    """Abs(x) = Relu(x) + Relu(-x)"""
    return s("Add", s("Relu", node.input()), s("Relu", s("Neg", node.input())))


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
    if exponent.shape == () and array in (2, 3):
        return reduce(partial(s, "Mul"), [x] * int(array))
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


@spelling("Gemm")
def spell_gemm(s: Speller, node: Node) -> Value:
    """Gemm(A, B, C) = alpha * A @ B + beta * C"""
    require(node.input(0).rank == node.input(1).rank == 2, "its operands are not known to be matrices")
    a, b = (
        s("Transpose", each) if node.attr(f"trans{name}") else each
        for name, each in zip("AB", node.reads(), strict=False)
    )

    def scaled(value: Value, name: str) -> Value:
        return value if node.attr(name) == 1 else s("Mul", value, node.attr(name))

    require(is_float(a.dtype) or node.attr("alpha") == node.attr("beta") == 1, "it scales integers")
    product, addend = scaled(s("MatMul", a, b), "alpha"), node.optional_input(2)
    return s("Add", product, scaled(addend, "beta")) if addend and node.attr("beta") else product


@spelling("Einsum")
def spell_einsum(s: Speller, node: Node) -> Value:
    """Einsum(A, B) = MatMul of A and B with their axes ordered and merged, for two operands without an ellipsis."""
    operands, arrow, result = node.attr("equation").replace(" ", "").partition("->")
    terms = operands.split(",")
    is_plain = all(term.isalpha() and len(set(term)) == len(term) for term in terms)
    require(arrow and len(terms) == 2 and is_plain, "it is no product of two operands whose axes all have letters")
    (left, right), (a, b) = terms, node.reads()
    require(set(left) ^ set(right) <= set(result), "it sums an axis that only one operand has")
    batch = [letter for letter in result if letter in left and letter in right]
    rows, columns = ([x for x in result if x in term and x not in batch] for term in terms)
    inner = [letter for letter in left if letter not in result]

    def as_matrices(value: Value, term: str, *groups: list[str]) -> Value:
        value = s("Transpose", value, perm=[term.index(letter) for letter in (*batch, *groups[0], *groups[1])])
        sizes = dict(zip((*batch, *groups[0], *groups[1]), known_shape(value), strict=True))
        return s.reshape(value, [*map(sizes.__getitem__, batch), *(math.prod(sizes[x] for x in g) for g in groups)])

    product = s("MatMul", as_matrices(a, left, rows, inner), as_matrices(b, right, inner, columns))
    sizes = dict(zip(left + right, (*known_shape(a), *known_shape(b)), strict=True))
    product = s.reshape(product, [*known_shape(product)[:-2], *(sizes[letter] for letter in rows + columns)], a, b)
    return s("Transpose", product, perm=[[*batch, *rows, *columns].index(x) for x in result]) if result else product


@spelling("STFT")
def spell_stft(s: Speller, node: Node) -> Value:
    """STFT(x) = Conv(x, the window times each cosine and sine), for a real signal."""
    signal, step, window, length = (node.optional_input(index) for index in range(4))
    assert signal is not None and step is not None
    require(known_shape(signal)[2:] in ((), (1,)), "its signal is complex")
    size = fixed_dims(known_shape(window), "its window is dynamic")[0] if window else length and known_integer(length)
    if not size or (stride := known_integer(step)) is None:
        raise Refusal("its frame length or step is not constant")
    require(size <= _LONGEST_FRAME, f"its frames are longer than {_LONGEST_FRAME}")
    bins = size // 2 + 1 if node.attr("onesided") else size
    angles = np.outer(np.arange(bins), np.arange(size)) % size * (2 * np.pi / size)
    # Exact zeros, since a tiny imaginary part of either sign would turn a phase of pi into -pi.
    waves = np.stack([np.cos(angles), -np.sin(angles)], axis=1).reshape(2 * bins, 1, size).round(14) + 0.0
    filters = s.patch.constant(waves, signal.dtype)
    row = s("Transpose", signal, perm=[0, 2, 1]) if signal.rank == 3 else s("Unsqueeze", signal, axes=[1])
    frames = s("Conv", row, s("Mul", filters, window) if window else filters, strides=[stride], kernel_shape=[size])
    return s("Reshape", s("Transpose", frames, perm=[0, 2, 1]), shape=[0, 0, bins, 2])
