import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.testing import check, check_refused
from tests.passes.simplify.recognize.spelling import spell

PASS = "recognize-ops"
X = ["n", 9]
GELU = "y = x * (1 + Erf(x / 1.4142135623730951)) * 0.5"
ROOT = 0.7978845608028654


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("program", "ops"),
    [
        (GELU, "Gelu"),
        ("y = (0.5 * x) * (Erf(0.7071067811865476 * x) + 1)", "Gelu"),
        ("y = x * (0.5 + Erf(x / 1.4142135623730951) / 2)", "Gelu"),
        ("h = x * 0.5; y = h + h * Erf(x * 0.7071067811865476)", "Gelu"),
        (f"y = 0.5 * x * (1 + Tanh({ROOT} * (x + 0.044715 * x**3)))", "Gelu"),
        (f"y = x * (0.5 * (Tanh((x * (x * (0.044715 * x)) + x) * {ROOT}) + 1))", "Gelu"),
        (f"y = 0.5 * x * (1 + Tanh(x * {ROOT} * (1 + 0.044715 * x * x)))", "Gelu"),
        ("y = x * (1 + Erf(x / 1.4142135623730951)) * 3", "Gelu Mul"),
        (f"{GELU} * 3", "Gelu Mul"),
        ("y = x * Clip(x + 3, 0, 6) / 6", "HardSwish"),
        ("y = (Clip(3 + x, 0, 6) * 0.16666666666666666) * x", "HardSwish"),
        ("y = HardSigmoid(x, alpha=0.16666666666666666) * x", "HardSwish"),
        ("y = Clip(x + 3, 0, 6) / 6", "HardSigmoid"),
        ("y = Clip(x * 0.2 + 0.5, 0, 1)", "HardSigmoid"),
        ("y = x * Sigmoid(x)", "Swish"),
        ("y = Sigmoid(1.702 * x) * x", "Swish"),
        ("y = Log(Exp(Neg(Abs(x))) + 1)", "Abs Neg Softplus"),
        ("y = x * Tanh(Log(1 + Exp(x)))", "Mish"),
        ("y = Relu(x) - 0.25 * Relu(Neg(x))", "LeakyRelu"),
    ],
)
def test_spellings(program, ops, dtype):
    check(spell(program, 24, dtype, x=X), PASS, ops.split())


@given(st.permutations(["x", "0.5", "(1 + Erf(x / 1.4142135623730951))"]), st.booleans())
def test_any_order_and_bracketing(factors, from_the_left):
    program = "y = ({} * {}) * {}" if from_the_left else "y = {} * ({} * {})"
    check(spell(program.format(*factors), x=X), PASS, ["Gelu"])


def test_hard_swish_is_two_ops_before_opset_14():
    outcome = check(spell("y = x * Clip(x + 3, 0, 6) / 6", 11, x=X), PASS, ["HardSigmoid", "Mul"])
    assert outcome.reasons == ["it is HardSwish, which opset 11 lacks; pass --opset 14"]


def test_arithmetic_on_either_side_stays():
    program = "u = x * 2 + 1; y = u * (1 + Erf(u / 1.4142135623730951)) * 0.5 * x + x"
    check(spell(program, x=X), PASS, ["Mul", "Add", "Gelu", "Mul", "Add"])


@pytest.mark.parametrize(
    "program",
    [
        "y = x * (1 + Erf(x / 1.4142)) * 0.5",
        "y = x * (1.0001 + Erf(x / 1.4142135623730951)) * 0.5",
        "y = z * (1 + Erf(x / 1.4142135623730951)) * 0.5",
        f"y = 0.5 * x * (1 + Tanh({ROOT} * (x + 0.0447 * x**3)))",
        "y = x * Clip(x + 3, 0, 5) / 6",
        "y = x * Clip(x + 2, 0, 4) / 4",
        "y = x * Clip(x + 3, -1, 6) / 6",
        "y = x * Sigmoid(x + 1e-9)",
        "y = x * Sigmoid(x + z - z)",
        "y = Log(Exp(x) + 2)",
        "y = x * (wide + Erf(x / 1.4142135623730951)) * 0.5",
    ],
)
def test_look_alikes_stay(program):
    check_refused(spell(program, 24, weights={"wide": np.ones((1, 1, 1), np.float32)}, x=X, z=X), PASS)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (spell(GELU, 19, x=X), "it is Gelu, which opset 19 lacks; pass --opset 20"),
        (spell("y = x * Sigmoid(x)", 23, x=X), "pass --opset 24"),
        (spell("y = x * Sigmoid(x)", 25, x=X), "at opset 24 only"),
        (spell(GELU, dtype="float64", x=X), "does not compute in float64"),
        (spell("y = Log(Exp(x) + 1)", x=X), "may overflow"),
        (spell("e = Exp(x); y = Log(e + 1)", outputs="y e", x=X), "'e' has another reader"),
        (spell("y = Clip(x - 1000, 0, 1)", x=X), "lose digits"),
    ],
)
def test_refusals(model, reason):
    check_refused(model, PASS, reason)
