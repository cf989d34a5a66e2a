import numpy as np
import pytest

from optimizer.testing import check, check_refused
from tests.passes.simplify.cases import OPSETS, graph

PASS = "fuse-weights"
FLAT = "f = Reshape(x, [-1,4]) g = {} y = Reshape(g, [-1,3,4])"


def model(inputs, body, opset=17):
    return graph(inputs, body, opset=opset, m=(4, 4), b=(4,), tall=(6, 4), deep=(2, 1, 4), q=np.eye(4, dtype=np.int8))


@pytest.mark.parametrize("opset", [7, *OPSETS])
def test_every_opset(opset):
    check(model("float[4,N] x", "t = Transpose(x) p = MatMul(t, m) y = Add(b, p)", opset), PASS, ["Gemm"])


@pytest.mark.parametrize(
    ("inputs", "body", "after"),
    [
        ("float[N,4] x", "p = MatMul(x, m) y = Add(p, x)", ["Gemm"]),
        ("float[0,4] x", "p = MatMul(x, m) y = Add(p, 1.5)", ["Gemm"]),
        ("float[N,4] x", "p = Gemm<alpha=2.0, beta=0.0>(x, m) y = Add(p, x)", ["Gemm"]),
        ("float[N,4] x", "t = Transpose(x) y = Gemm<transA=1, alpha=2.0>(t, m, b)", ["Gemm"]),
        ("float[N,4] x", "t = Transpose(x) y = MatMul(x, t)", ["Gemm"]),
        ("float[N,3,4] x", FLAT.format("Gemm(f, m, b)"), ["MatMul", "Add"]),
        ("float[N,3,4] x", FLAT.format("MatMul(f, m)"), ["MatMul"]),
    ],
)
def test_products_shrink(inputs, body, after):
    check(model(inputs, body), PASS, after)


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("float[1,4] x", "p = MatMul(x, m) y = Add(p, tall)", "may widen"),
        ("float[N,4] x", "p = MatMul(x, m) y = Add(p, deep)", "may widen"),
        ("float[N,3,4] x", "p = MatMul(x, m) y = Add(p, b)", None),
        ("int32[4,4] x", "p = MatMul(x, x) y = Add(p, x)", None),
        ("float[N,4] x", "d = DequantizeLinear(q, 0.5) p = MatMul(x, d) y = Add(p, b)", "quantized"),
        ("float[N,4] x", "d = DequantizeLinear(q, 0.5) t = Transpose(d) y = MatMul(x, t)", "quantized"),
        ("float[N,3,4] x", FLAT.format("Gemm<alpha=2.0>(f, m, b)"), None),
        ("float[N,3,4] x", FLAT.format("Gemm<transB=1>(f, m, b)"), None),
        ("float[2,3,4] x", FLAT.format("Gemm(f, m, tall)"), None),
        ("float[3,2,4] x", FLAT.format("Gemm(f, m, b)"), None),
    ],
)
def test_look_alikes_stay(inputs, body, reason):
    check_refused(model(inputs, body), PASS, reason)
