import numpy as np
import pytest

import optimizer
from optimizer.testing import check, check_refused, random_feeds
from tests.harness import run
from tests.passes.simplify.recognize.spelling import spell

PASS = "recognize-ops"
X = ["n", 4, "m"]


SHIFTED = "e = Exp(x - ReduceMax(x, A)); y = e / ReduceSum(e, A)"
LOG_SHIFTED = "s = x - ReduceMax(x, A); y = s - Log(ReduceSum(Exp(s), A))"
EXTREMES = np.float32([[np.inf, 1, 2], [1, 2, np.nan], [100, 1, -np.inf], [-200, -200, -201]])[None]


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("program", "ops"),
    [
        (SHIFTED, "Softmax"),
        ("e = Exp(x - Unsqueeze(ReduceMax(x, A, keepdims=0), A)); y = e / ReduceSum(e, A)", "Softmax"),
        (LOG_SHIFTED, "LogSoftmax"),
    ],
)
def test_spellings(program, ops, axis):
    model = spell(program.replace(", A", f", [{axis}]"), 18, x=X)
    check(model, PASS, ops.split(), feeds=[random_feeds(model), {"x": EXTREMES}, {"x": EXTREMES[:0]}])


@pytest.mark.parametrize(
    ("program", "op"),
    [
        ("e = Exp(t); y = Reciprocal(ReduceSum(e, [1])) * e", "Softmax"),
        ("y = t - Log(ReduceSum(Exp(t), [1]))", "LogSoftmax"),
        ("y = t - ReduceLogSumExp(t, [1])", "LogSoftmax"),
    ],
)
def test_without_a_shift_the_input_must_be_moderate(program, op):
    check(spell(f"t = Tanh(x); {program}", x=X), PASS, ["Tanh", op], feeds={"x": EXTREMES})
    check_refused(spell(program, t=X), PASS, "subtracts no maximum")


def test_only_softmax_is_computed_in_float64():
    check(spell(SHIFTED.replace(", A", ", [1]"), dtype="float64", x=X), PASS, ["Softmax"])
    check_refused(spell(LOG_SHIFTED.replace(", A", ", [1]"), dtype="float64", x=X), PASS)


def test_old_opsets_have_softmax_on_the_last_axis_only():
    check(spell(SHIFTED.replace(", A", ", axes=[2]"), 9, x=X), PASS, ["Softmax"])
    check_refused(spell(SHIFTED.replace(", A", ", axes=[1]"), 12, x=X), PASS, "pass --opset 13")


@pytest.mark.parametrize(
    "total",
    [
        "ReduceSum(e, [0])",
        "ReduceSum(e, [1, 2])",
        "ReduceMean(e, [1])",
        "ReduceSum(e, [1], keepdims=0)",
        "(ReduceSum(e, [1]) + 1e-9)",
    ],
)
def test_look_alikes_stay(total):
    check_refused(spell(f"e = Exp(x - ReduceMax(x, [1])); y = e / {total}", x=[4, 4, 4]), PASS)


def test_a_zero_vector_over_its_norm_stays_nan():
    program = "n = Identity(x) / ReduceL2(x, [1]); s = ReduceSum(Tanh(n @ w) @ w, [1]); y = Where(IsNaN(s), 7, s)"
    model = spell(program, weights={"w": (4, 4)}, x=["n", 4])
    assert run(check(model, None).model, {"x": np.zeros((1, 4), np.float32)})[0].tolist() == [[7]]


def test_settings_that_skip_a_dropped_rule_still_work():
    skip = ["lp-normalization-from-norm", "group-normalization-from-instances"]
    report = optimizer.optimize(spell("y = Neg(Identity(x))", x=X), skip=skip, verify=False).report
    assert report["after"]["ops"] == {"Neg": 1}
