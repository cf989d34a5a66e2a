import pytest

from tests.harness import check, check_refused
from tests.passes.simplify.recognize.spelling import spell

PASS = "recognize-ops"
X = ["n", 4, "m"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("program", "op"),
    [
        ("e = Exp(x - ReduceMax(x, A)); y = e / ReduceSum(e, A)", "Softmax"),
        ("e = Exp(x); y = Reciprocal(ReduceSum(e, A)) * e", "Softmax"),
        ("e = Exp(x - Unsqueeze(ReduceMax(x, A, keepdims=0), A)); y = e / ReduceSum(e, A)", "Softmax"),
        ("s = x - ReduceMax(x, A); y = s - Log(ReduceSum(Exp(s), A))", "LogSoftmax"),
        ("y = x - ReduceLogSumExp(x, A)", "LogSoftmax"),
        ("y = x / ReduceL2(x, A)", "LpNormalization"),
        ("y = x / Sqrt(ReduceSum(x * x, A))", "LpNormalization"),
        ("y = x * ReduceSumSquare(x, A) ** -0.5", "LpNormalization"),
        ("y = x / ReduceSum(Abs(x), A)", "LpNormalization"),
        ("y = x / ReduceL1(x, A)", "LpNormalization"),
    ],
)
def test_spellings(program, op, axis, dtype):
    check(spell(program.replace(", A", f", [{axis}]"), 18, dtype, x=X), PASS, [op])


def test_old_opsets_have_softmax_on_the_last_axis_only():
    program = "e = Exp(x); y = e / ReduceSum(e, axes=[{}])"
    check(spell(program.format(2), 9, x=X), PASS, ["Softmax"])
    check_refused(spell(program.format(1), 12, x=X), PASS, "pass --opset 13")


def test_a_shift_by_something_else_stays():
    program = "e = Exp(x - ReduceMax(x, [0])); y = e / ReduceSum(e, [1])"
    check(spell(program, x=X), PASS, ["ReduceMax", "Sub", "Softmax"])


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("e = Exp(x); y = e / ReduceSum(e, [1, 2])", None),
        ("e = Exp(x); y = e / ReduceMean(e, [1])", None),
        ("e = Exp(x); y = e / ReduceSum(e, [1], keepdims=0)", None),
        ("e = Exp(x); y = e / (ReduceSum(e, [1]) + 1e-9)", None),
        ("y = x / Clip(ReduceL2(x, [1]), 1e-12)", "lower bound"),
        ("n = x / ReduceL2(x, [1]); y = Where(IsNaN(n), 1, n)", "tests its result for NaN"),
    ],
)
def test_look_alikes_stay(program, reason):
    check_refused(spell(program, x=[4, 4, 4]), PASS, reason)
