import numpy as np
import pytest

from optimizer.testing import check, check_refused
from tests.passes.simplify.cases import OPSETS, call, graph

PASS = "merge-chains"
X = "float[N,3] x, float[N,1] z"


@pytest.mark.parametrize(
    ("body", "after"),
    [
        ("a = Mul(x, 2.5) y = Mul([1.0,2.0,3.0], a)", ["Mul"]),
        ("a = Div(x, 2.5) y = Mul(a, 3.0)", ["Mul"]),
        ("a = Mul(x, 2.5) y = Div(a, 3.0)", ["Mul"]),
        ("a = Div(x, 2.5) y = Div(a, 3.0)", ["Div"]),
        ("a = Sub(x, 2.5) y = Add(a, 1.0)", ["Add"]),
        ("a = Sub(2.5, x) y = Sub(a, 1.0)", ["Sub"]),
        ("a = Add(2.5, x) y = Sub(1.0, a)", ["Sub"]),
        ("a = Sub(2.5, x) y = Sub(1.0, a)", ["Add"]),
        ("a = Neg(z) y = Add(a, x)", ["Sub"]),
        ("a = Neg(z) y = Sub(x, a)", ["Add"]),
        ("a = Reciprocal(z) y = Mul(a, x)", ["Div"]),
        ("a = Div(1.0, z) y = Mul(x, a)", ["Div"]),
        ("t = Transpose(x) a = Mul(x, 0.5) b = Mul(t, 0.3) y = MatMul(a, b)", ["Transpose", "Mul", "MatMul"]),
        ("c = Less(x, z) n = Not(c) y = Where(n, x, z)", ["Less", "Where"]),
        ("a = Clip(x, -2.0, -1.0) y = Clip(a, 1.0, 2.0)", ["Clip"]),
        ("a = Clip(x, , 1.0) y = Relu(a)", ["Clip"]),
        ("e = Expand(z, [1,3]) y = Sub(e, x)", ["Sub"]),
        ("s = Shape(x) e = ConstantOfShape(s) y = Sub(e, x)", ["Sub"]),
        ("e = Expand(z, [1,3]) y = Expand(e, [2,1,3])", ["Expand"]),
    ],
)
def test_chains_shrink(body, after):
    check(graph(X, body), PASS, after)


@pytest.mark.parametrize("opset", OPSETS)
def test_clips_at_every_opset(opset):
    check(graph(X, f"r = Relu(x) y = {call('Clip', 'r', opset, min=-1.0, max=1.5)}", opset=opset), PASS, ["Clip"])


def test_integers_merge_only_where_nothing_rounds():
    check(graph("int64[N] x", "a = Add(x, 7) b = Sub(a, 9) c = Mul(b, 3) y = Mul(c, -2)"), PASS, ["Add", "Mul"])
    check_refused(graph("int64[N] x", "a = Div(x, 2) y = Mul(a, 2)"), PASS, "integer division")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("a = Add(x, 1.0) y = Add(a, 1e-9)", "swallow"),
        ("a = Add(x, 12582912.0) y = Sub(a, 12582912.0)", "swallow"),
        ("a = Mul(x, 1.0e30) y = Mul(a, 1.0e30)", "overflow"),
        ("a = Mul(x, 1.0e-30) y = Mul(a, 1.0e-30)", "vanish"),
        ("a = Mul(z, [1.0,2.0]) y = Mul(a, column)", "grow the file"),
        ("a = Mul(x, 2.0) b = Mul(a, wide) y = Add(b, wide)", "grow the file"),
        ("e = Erf(x) p = Add(e, 1.0) m = Mul(x, p) a = Mul(m, 0.5) y = Mul(a, 3.0)", "runtimes fuse"),
        ("h = Cast<to=10>(x) a = Mul(h, half) y = Mul(a, half)", "too coarsely"),
        ("a = Div(2.0, x) y = Div(a, 3.0)", None),
        ("a = Mul(x, 2.0) b = Mul(a, 3.0) y = Add(a, b)", None),
        ("a = Clip(x, 2.0, 1.0) y = Relu(a)", "not in order"),
        ("e = Expand(z, [1,3]) y = Add(e, z)", None),
        ("e = Expand(x, [1,1,3]) y = Add(e, x)", None),
        ("e = Expand(z, [1,3]) y = Add(e, e)", None),
        ("e = Expand(z, [1,3]) y = Expand(e, [2,1,1])", None),
    ],
)
def test_look_alikes_stay(body, reason):
    check_refused(graph(X, body, column=(4, 1, 1), wide=(8, 1, 1), half=np.float16(0.3)), PASS, reason)
