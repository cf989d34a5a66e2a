"""`compare` has no log, so nothing tells it where two models differ."""

import re

import numpy as np
import pytest

from optimizer import compare
from optimizer.testing import parse

W = np.random.default_rng(0).standard_normal((8, 4)).astype(np.float32)
CONSTANTS = {name: np.float32(n) for name, n in {"zero": 0, "half": 0.5, "one": 1, "six": 6, "far": 1000}.items()}
CONSTANTS |= {
    "W": W,
    "V": W * np.float32([1, 1, 1, 1.001]),
    "rate": np.int64(16000),
    "i0": [0],
    "i1": [1],
    "end": [512],
}
CONSTANTS["peak"] = np.float32([30, *range(-40, 9), *range(-40, 10)])

ROWS = "(float[N, 8] x) => (float[N, 8] y)"
SCALAR = "(float x) => (float y)"
LABEL = "(float[1, 8] x) => (int64[1, 1] y)"
STEERED = "(float[N, 8] x, int64 r) => (float[N, 8] y)"
ARGMAX = "a = MatMul(x, W)  y = ArgMax<axis = 1>(a)"


def branch(condition, then):
    return f"""s = ReduceSum<keepdims = 0>(x)  c = Equal({condition})
        y = If(c) <then_branch = t () => (float[N, 8] p) {{ p = {then}(x) }},
                   else_branch = e () => (float[N, 8] q) {{ q = Neg(x) }}>"""


DIFFERENT = {
    "a threshold": (ROWS, "y = Relu(x)", "y = Clip(x, zero, six)"),
    "a far threshold on a scalar": (SCALAR, "y = Relu(x)", "y = Clip(x, zero, far)"),
    "an integer threshold": ("(int64[N, 8] x) => (int64[N, 8] y)", "y = Identity(x)", "y = Min(x, rate)"),
    "a slice bound": ("(float[1, T] x) => (float[1, U] y)", "y = Identity(x)", "y = Slice(x, i0, end, i1)"),
    "behind an ArgMax": (LABEL, ARGMAX, "b = MatMul(x, V)  y = ArgMax<axis = 1>(b)"),
    "behind saturation": (ROWS, "a = Add(x, far)  y = Sigmoid(a)", "b = Sub(far, x)  y = Sigmoid(b)"),
    "flat in another opset": (ROWS, "a = Sub(x, far)  y = Relu(a)", "b = Sub(x, x)  y = Abs(b)", 18),
    "a branch on one value": (STEERED, "y = Neg(x)", branch("r, rate", "Abs")),
    "a branch that no input takes": (ROWS, "y = Neg(x)", branch("s, half", "Abs")),
    "a branch in another opset": (ROWS, branch("s, half", "Sin"), branch("s, half", "Abs"), 18),
    "a condition": (ROWS, branch("s, half", "Sin"), branch("s, one", "Sin")),
    "merged random ops": (
        ROWS,
        "a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Add(a, b)",
        "a = RandomNormalLike(x)  y = Add(a, a)",
    ),
}
ALIKE = {
    "a scalar": (SCALAR, "y = Neg(x)", "y = Sub(zero, x)"),
    "a small Relu": ("(float[1, 4] x) => (float[1, 4] y)", "y = Relu(x)", "y = Max(x, zero)"),
    "an ArgMax in another opset": (LABEL, ARGMAX, "b = Gemm(x, W)  y = ArgMax<axis = 1>(b)", 18),
    "saturation": (ROWS, "a = Add(x, far)  y = Sigmoid(a)", "b = Add(far, x)  y = Sigmoid(b)"),
    "a peaked Softmax": (
        "(float[4, 100] x) => (float[4, 100] y)",
        "a = Tanh(x)  b = Add(a, peak)  y = Softmax(b)",
        "a = Tanh(x)  b = Add(a, peak)  l = LogSoftmax(b)  y = Exp(l)",
    ),
    "a size": ("(float[2, 8] x) => (int64 y)", "y = Size(x)", "y = Constant<value_int = 16>()"),
    "a branch": (STEERED, "d = Equal(r, rate)  n = Neg(x)  y = Where(d, x, n)", branch("r, rate", "Identity")),
}


def both_ways(signature, first, second, opset=17):
    def model(body, opset):
        used = {name: content for name, content in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
        return parse(f"g {signature} {{ {body} }}", opset, **used)

    a, b = model(first, 17), model(second, opset)
    return compare(a, b), compare(b, a)


@pytest.mark.parametrize("case", DIFFERENT)
def test_different_models_are_never_equivalent(case):
    assert not any(both_ways(*DIFFERENT[case]))


@pytest.mark.parametrize("case", ALIKE)
def test_equivalent_models_pass_without_a_doubt(case):
    for comparison in both_ways(*ALIKE[case]):
        assert comparison and "flat" not in comparison.message, comparison.message
