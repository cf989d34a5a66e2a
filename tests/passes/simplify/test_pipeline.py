"""Models on which a plausible rewrite goes wrong, through the whole default pipeline."""

import numpy as np
import pytest

from optimizer.testing import assert_equivalent, check, parse, rewrite
from tests.harness import run


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(x, a) t = Div(s, b)",
        "s = Add(x, c) t = Sub(s, d)",
        "s = Reciprocal(x) t = Mul(s, e)",
        "s = Clip(x, z, e) u = Div(s, e) t = Mul(u, e)",
    ],
)
@pytest.mark.parametrize("step", ["f = Floor(t) y = Cast <to = 7> (f)", "n = Neg(t) y = Cast <to = 7> (n)"])
def test_arithmetic_before_a_step_keeps_its_rounding(body, step):
    numbers = {"a": 13, "b": 11, "c": 0.1, "d": 2.1, "e": 41, "z": 0}
    weights = {name: np.float32(number) for name, number in numbers.items()}
    model = parse(f"g (float[n] x) => (int64[n] y) {{ {body} {step} }}", **weights)
    outcome = rewrite(model, None)
    assert_equivalent(model, outcome.model, {"x": np.arange(1, 500, dtype=np.float32)})
    assert any("whole step" in reason for reason in outcome.reasons)


def test_many_short_ranges_do_not_grow_the_file():
    count = 40
    body = " ".join(f"r{i} = Range(n{i}, n{i + 64}, n1) x{i + 1} = Add(x{i}, r{i})" for i in range(count))
    weights = {f"n{i}": np.array(i) for i in range(count + 64)}
    model = parse(f"g (int64[64] x0) => (int64[64] x{count}) {{ {body} }}", **weights)
    assert rewrite(model, None).model.ByteSize() <= model.ByteSize() + 4096


def test_a_stale_rank_after_a_custom_op_is_not_folded():
    text = """<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[a,b,c] x) => (int64 y) <float[2,3] t> { t = com.microsoft.Gelu(x) s = Shape(t) y = Size(s) }"""
    model = parse(text)
    assert_equivalent(model, rewrite(model, None).model)


def test_a_flag_that_chose_a_failing_branch_still_fails():
    text = """g (float[2,3] x, bool c) => (float[2,3] y) {
        t = If (c) <then_branch = a () => (float[] p) { p = Unsqueeze(x, axes) },
                    else_branch = b () => (float[] q) { q = Neg(x) }>
        y = Gemm(t, w) }"""
    model = parse(text, axes=[0], w=(3, 3))
    for branch in model.graph.node[0].attribute:
        branch.g.output[0].type.tensor_type.ClearField("shape")
    feeds = {"x": np.ones((2, 3), np.float32), "c": np.array(False)}
    outcome = check(model, None, feeds=feeds)
    with pytest.raises(Exception, match="unsupported_branch"):
        run(outcome.model, feeds | {"c": np.array(True)})


def test_a_box_filter_on_whole_numbers_stays_exact():
    text = "g (float[n,1,7,7] x) => (float[n,1,1,1] y) { s = Conv(x, w) m = Div(s, area) y = Floor(m) }"
    model = parse(text, w=np.ones((1, 1, 7, 7), np.float32), area=np.float32(49))
    pixels = np.arange(256, dtype=np.float32).repeat(49).reshape(-1, 1, 7, 7)
    assert_equivalent(model, rewrite(model, None).model, {"x": pixels})


@pytest.mark.parametrize(
    "body",
    [
        "n = ReduceL2 <axes = [1]> (x) d = Div(x, n) t = Neg(d) c = IsNaN(t)",
        "n = ReduceL2 <axes = [1]> (x) t = Div(x, n) c = Equal(t, t)",
        "e = Exp(x) s = Add(e, one) t = Log(s) c = IsInf(t)",
    ],
)
def test_a_result_that_is_tested_for_nan_keeps_it(body):
    model = parse(f"g (float[2,2] x) => (bool[2,2] c) {{ {body} }}", one=np.float32(1))
    assert_equivalent(model, rewrite(model, None).model, {"x": np.float32([[0, 0], [1, 1000]])})


def test_half_precision_arithmetic_before_a_step_is_folded_as_onnxruntime_computes_it():
    """In float16 the difference rounds to 2; onnxruntime keeps it in float32, just under."""
    model = parse(
        "g (int64[1] x) => (int64[1] y) { t = Sub(d, c) n = Abs(t) i = Cast <to = 7> (n) y = Add(x, i) }",
        c=np.float16([0.1]),
        d=np.float16([2.1]),
    )
    assert_equivalent(model, rewrite(model, None).model)
