from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.testing import assert_equivalent, check, check_refused, rewrite
from tests.passes.simplify.cases import OPSETS, call, graph

PASS = "sink-transposes"
IN, OUT = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"
X = "float[N,3,4,6] x, float[N,3,4,6] z"


def between(body, outputs="y", **settings):
    return graph(X, f"a = {IN}(x) {body} y = {OUT}(b)", outputs, **settings)


@pytest.mark.parametrize(
    "body",
    [
        "b = Relu(a)",
        "b = Add(a, [1.0,2.0,3.0])",
        "b = PRelu(a, [1.0,2.0,3.0])",
        "s = Sigmoid(a) b = Mul(a, s)",
        f"t = {IN}(z) r = Relu(t) b = Concat<axis=-1>(a, r)",
        "b = Softmax(a)",
        "m = ReduceMean<axes=[1,-1]>(a) b = Sub(a, m)",
        "p, q = Split<axis=2>(a) b = Mul(p, q)",
        "c = Less(a, 0.5) b = Where(c, a, 2.0)",
    ],
)
def test_transposes_cancel(body):
    assert check(between(body), PASS).counts["Transpose"] == 0


@pytest.mark.parametrize("opset", OPSETS)
def test_axes_move_at_every_opset(opset):
    pad = call("Pad", "a", opset, pads=[0, 1, 2, 3, 0, 4, 5, 6])
    cut = call("Slice", "p", opset, starts=[1, 2], ends=[5, -1], axes=[1, 3])
    total = call("ReduceMax", "s", opset, axes=[2])
    check(between(f"p = {pad} s = {cut} b = {total}", opset=opset), PASS, ["Pad", "Slice", "ReduceMax"])


def test_pad_with_axes():
    check(between("b = Pad(a, [1,2], 7.0, [-1])", opset=18), PASS, ["Pad"])


def test_an_inner_output_keeps_its_layout():
    assert check(between("b = Relu(a)", "y b"), PASS).counts["Transpose"] == 1


def test_a_reduction_needs_no_transpose():
    check(graph(X, f"a = {IN}(x) y = ReduceMean<axes=[1,2], keepdims=0>(a)"), PASS, ["ReduceMean"])
    check_refused(graph(X, f"a = {IN}(x) y = ReduceMean<axes=[1], keepdims=0>(a)"), PASS)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (between("b = Softmax<axis=2>(a)", opset=11), None),
        (between("b = Relu(a)", "y a b"), None),
        (between("b = Add(a, w) c = Neg(w)", "y c", w=(6, 3)), "also read elsewhere"),
        (graph(X, f"a = {IN}(x) b = {IN}(z) c = Concat<axis=0>(a, b, a) y = Neg(c)"), None),
    ],
)
def test_transposes_stay_where_moving_them_gains_nothing(model, reason):
    check_refused(model, PASS, reason)


def test_a_long_region_takes_one_rewrite():
    body = "v0 = Neg(a) " + " ".join(f"v{index + 1} = Neg(v{index})" for index in range(1500)) + " b = Neg(v1500)"
    assert rewrite(between(body), PASS).fired == ["cancel-transposes"]


@given(st.integers(0, 2**32))
def test_random_regions(seed):
    rng = Random(seed)
    names, body = ["x", "z"], ""
    steps = ["Transpose<perm=[1,2,0]>({})", "Transpose<perm=[2,0,1]>({})"] * 3 + [
        "Transpose<perm=[0,2,1]>({})",
        "Tanh({})",
        "Sub({}, {})",
        "Mul({}, [1.0,2.0,3.0])",
        "Softmax<axis=1>({})",
        "ReduceMax<axes=[0]>({})",
        "CumSum({}, 1)",
    ]
    for index in range(rng.randint(3, 12)):
        body += f" v{index} = " + rng.choice(steps).format(rng.choice(names[-2:]), rng.choice(names))
        names.append(f"v{index}")
    model = graph("float[3,3,3] x, float[3,3,3] z", body, " ".join(dict.fromkeys([names[-1], rng.choice(names[2:])])))
    outcome = rewrite(model, PASS)
    assert len(outcome.ops) - outcome.counts["Identity"] <= len(model.graph.node)
    assert_equivalent(model, outcome.model)
