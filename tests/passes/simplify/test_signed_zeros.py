import numpy as np
import pytest

from optimizer.testing import check, check_refused, parse, rewrite
from tests.harness import run
from tests.passes.simplify.recognize.spelling import spell

ZEROS = {"x": np.float32([[-0.0, 0.0], [-0.0, -0.0]])}


@pytest.mark.parametrize(
    "program",
    [
        "t = x + 0",
        "t = x - -0.0",
        "t = ReduceSum(Unsqueeze(x, [0]), [0])",
        "t = ReduceSum(ReduceSum(x, [1]), [0])",
        "t = Where(Not(Less(x, 1)), x * 2, x)",
        "t = Relu(x) + Relu(Neg(x)) * 2",
        "t = Neg(x @ w)",
        "h = x * 0.5 - 50; t = h * 0.5 + h * 0.5 * Erf(h / 1.4142135623730951)",
    ],
)
@pytest.mark.parametrize("reader", ["1 / t", "t ** -1", "Reciprocal(" + "Tanh(" * 40 + "t" + ")" * 41])
def test_a_divisor_keeps_its_sign(program, reader):
    model = spell(f"{program}; y = {reader}", weights={"w": np.eye(2, dtype=np.float32)}, x=[2, 2])
    [expected] = run(model, ZEROS)
    assert np.isinf(expected).all()
    np.testing.assert_array_equal(run(rewrite(model, None).model, ZEROS)[0], expected)


@pytest.mark.parametrize(
    "program",
    [
        "y = 1 / (x - 0)",
        "y = 1 / (x + -0.0)",
        "y = (x + 0) / x",
        "y = 1 / (x + 0 + 1e-5)",
        "y = 1 / Abs(x + 0)",
        "y = 1 / (x + 0) ** 2",
        "y = 1 / Clip(x + 0, 1e-9)",
        "y = 1 / Max(x + 0, 1e-9)",
        "y = 1 / Cast(Cast(x + 0, to=6), to=1)",
    ],
)
def test_a_sign_that_nothing_can_tell_does_not_matter(program):
    check(spell(program, x=[2, 2]), "remove-no-ops", feeds=ZEROS)


LOOP = """y = Loop(n, "", {start}) <body = b (int64 i, bool go, float[2] s) => (bool again, float[2] next) {{
    again = Identity(go) {body} }}>"""


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Add(x, z) " + LOOP.format(start="t", body="next = Reciprocal(s)"),
        "t = Add(x, z) " + LOOP.format(start="x", body="next = Div(s, t)"),
        LOOP.format(start="x", body="r = Reciprocal(s) u = Mul(r, x) next = Add(u, z)"),
        LOOP.format(start="x", body="next = Add(s, z)").replace("y =", "t =", 1) + " y = Reciprocal(t)",
    ],
)
def test_a_sign_is_followed_through_subgraphs(nodes):
    model = parse(f"g (float[2] x, int64 n) => (float[2] y) {{ {nodes} }}", z=np.float32(0))
    check_refused(model, "remove-no-ops", "sign of a zero")


def test_a_divisor_that_a_rewrite_brings_near_counts():
    model = spell("a = Tanh(x) + 0; y = Tanh(x) + 0; r = 1 / a", outputs="y r", x=[2, 2])
    assert check(model, None, feeds=ZEROS).ops == ["Tanh", "Add", "Div"]
