"""Products and transforms as MatMul or Conv."""

import math
import string

import numpy as np

from optimizer.graph import Node, Value
from optimizer.graph.operands import fixed_dims, known_integer, known_shape
from optimizer.graph.tensor import is_float
from optimizer.rewrite import Refusal, require

from .speller import Speller, spelling

_LONGEST_FRAME = 2048
"""The filters of an STFT grow with its square, and take 17 MB here."""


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
    """Einsum(A, B) = MatMul of A and B with their axes ordered and merged. One operand needs no product."""
    terms, result = _letters(node)
    require(len(terms) <= 2, "it has more than two operands")
    require(all(len(set(term)) == len(term) for term in terms), "it takes a diagonal")
    values = node.reads()
    for index, term in enumerate(terms):
        if axes := [axis for axis, x in enumerate(term) if x not in result and "".join(terms).count(x) == 1]:
            values[index] = s("ReduceSum", values[index], axes=axes, keepdims=0)
            terms[index] = "".join(x for axis, x in enumerate(term) if axis not in axes)
    value, letters = _product(s, values, terms, result) if terms[1:] else (values[0], terms[0])
    return _ordered(s, value, letters, result)


def _letters(einsum: Node) -> tuple[list[str], str]:
    """Those of each operand and of the result, with unused letters in place of an ellipsis."""
    equation = einsum.attr("equation").replace(" ", "")
    operands, arrow, result = equation.partition("->")
    terms, spare = operands.split(","), "".join(x for x in string.ascii_letters if x not in equation)
    hidden = [
        len(known_shape(value)) - len(term.replace("...", ""))
        for value, term in zip(einsum.reads(), terms, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(x for x in operands if x.isalpha() and operands.count(x) == 1))
    spelt = [
        term.replace("...", spare[max(hidden) - count : max(hidden)]) for term, count in zip(terms, hidden, strict=True)
    ]
    return spelt, result.replace("...", spare[: max(hidden)])


def _product(s: Speller, values: list[Value], terms: list[str], result: str) -> tuple[Value, str]:
    batch = "".join(x for x in result if all(x in term for term in terms))
    rows, columns = ("".join(x for x in result if x in term and x not in batch) for term in terms)
    inner = "".join(x for x in terms[0] if x not in result)
    left, right = (dict(zip(term, known_shape(value), strict=True)) for value, term in zip(values, terms, strict=True))
    require(not any((left[x] == 1) != (right[x] == 1) for x in inner), "it broadcasts an axis that it sums")

    def as_matrices(index: int, *groups: str) -> Value:
        value, sizes = _ordered(s, values[index], terms[index], batch + "".join(groups)), (left, right)[index]
        return s.reshape(value, [math.prod(sizes[x] for x in group) for group in (*batch, *groups)])

    product = s("MatMul", as_matrices(0, rows, inner), as_matrices(1, inner, columns))
    shape = [*known_shape(product)[:-2], *((left | right)[x] for x in rows + columns)]
    return s.reshape(product, shape, *values), batch + rows + columns


def _ordered(s: Speller, value: Value, letters: str, wanted: str) -> Value:
    return value if letters == wanted else s("Transpose", value, perm=list(map(letters.index, wanted)))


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
