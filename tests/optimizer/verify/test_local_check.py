"""Where the outputs cannot tell, a right rewrite must still pass and a wrong one still fail."""

import numpy as np
import pytest
from onnx import numpy_helper

from optimizer.testing import parse
from tests.optimizer.verify.support import CUSTOM, assert_blamed, assert_passed, drop, one_rule, swap, verify


def relu_as(floor):
    def replacement(patch, node):
        return patch.op("Max", node.input(0), patch.op("CastLike", np.float32(floor), node.input(0)))

    return one_rule("Relu", replacement)


BLIND = {
    "flat": "g (float[64] x) => (float[64] y) { a = Relu(x)  y = Sub(a, a) }",
    "partly flat": """g (float[64] x) => (float[1] y, float[63] z) {
        s = Constant<value_ints = [63, 1]>()  a = Relu(x)  z, b = Split(a, s)  y = Sub(b, b) }""",
    "saturated": """g (float[64] x) => (float[64] y) {
        k = Constant<value_float = 1e6>()  a = Relu(x)  b = Mul(a, k)  y = Softmax(b) }""",
    "all NaN": "g (float[64] x) => (float[64] y) { a = Relu(x)  z = Sub(a, a)  y = Div(z, z) }",
    "NaN upstream": "g (float[64] x) => (float[64] y) { z = Sub(x, x)  n = Div(z, z)  m = Add(n, x)  y = Relu(m) }",
    "discrete": "g (float[4, 64] x) => (int64[4, 1] y) { a = Relu(x)  y = ArgMax<axis = 1>(a) }",
    "quantized": """g (float[64] x) => (uint8[64] y) {
        s = Constant<value_float = 0.5>()  a = Relu(x)  y = QuantizeLinear(a, s) }""",
    "branch never taken": """g (float[64] x) => (float[64] y) {
        m = ReduceMax<keepdims = 0>(x)  k = Constant<value_float = 1e30>()  c = Greater(m, k)
        y = If(c) <then_branch = t () => (float[64] a) { n = Neg(x)  a = Relu(n) },
                   else_branch = e () => (float[64] b) { b = Sin(x) }> }""",
    "loop never entered": """g (float[64] x) => (float[64] y) {
        n = Constant<value_int = 0>()
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[64] s) => (bool d, float[64] t) {
            d = Identity(c)  u = Add(s, x)  t = Relu(u) }> }""",
    "scan": """g (float[64] x, float[T, 64] xs) => (float[64] y) {
        y = Scan(x, xs) <num_scan_inputs = 1, body = b (float[64] s, float[64] e) => (float[64] t) {
            u = Add(s, e)  t = Relu(u) }> }""",
    "before a custom op": CUSTOM + "g (float[64] x) => (float[64] y) { a = Relu(x)  y = my.Op(a) }",
    "after a custom op": CUSTOM + "g (float[64] x) => (float[64] y) { a = my.Op(x)  b = Relu(a)  y = Neg(b) }",
    "no kernel": "g (double[1, 1, 64] x, double[1, 1, 3] w) => (double[1, 1, 62] y) { a = Conv(x, w)  y = Relu(a) }",
    "bfloat16": "g (bfloat16[64] x) => (bfloat16[64] y) { a = Neg(x)  y = Relu(a) }",
}


@pytest.mark.parametrize("case", BLIND)
def test_a_right_rewrite_is_confirmed_locally(case):
    assert_passed(verify(BLIND[case], relu_as(0)), local=1, end_to_end=0)


@pytest.mark.parametrize("case", BLIND)
def test_a_wrong_rewrite_never_passes(case):
    if case == "NaN upstream":
        assert verify(BLIND[case], relu_as(0.5))["verdict"] != "passed"
    else:
        assert_blamed(verify(BLIND[case], relu_as(0.1 if case == "bfloat16" else 0.001)))


def chaotic():
    steps = "  ".join(f"m{i} = Mul(s{i}, k)  s{i + 1} = Sin(m{i})" for i in range(12))
    text = f"g (float[256] x) => (float[256] y) {{ s0 = Div(x, three)  {steps}  y = Relu(s12) }}"
    return parse(text, k=np.float32(9), three=np.float32(3))


def times(factor):
    return one_rule("Div", lambda patch, node: patch.op("Mul", node.input(0), np.float32(factor)))


def test_a_chaotic_model_passes_on_its_rewrites():
    verification = verify(chaotic(), times(1 / 3))
    assert_passed(verification, local=1)
    assert verification["outputs"][0]["status"] == "amplifies rounding"
    assert verification["outputs"][0]["max_rel_error"] > 0.1


def test_chaos_excuses_no_wrong_rewrite():
    assert_blamed(verify(chaotic(), times(1.0002 / 3)))
    verification = verify(chaotic(), times(1 / 3), relu_as(0.001))
    assert_blamed(verification)
    assert verification["culprit"]["rewrite"] == 2


def test_chaos_does_not_override_a_tolerance_that_was_asked_for():
    assert verify(chaotic(), times(1 / 3), rtol=1e-3)["verdict"] == "failed"


def test_cancellation_beyond_the_tolerance_confirms_nothing():
    text = "g (float[256] x) => (float[256] y) { a = Tanh(x)  b = Add(a, big)  c = Sub(b, big)  y = Sub(c, c) }"
    undo = one_rule("Sub", lambda patch, node: node.input(0).producer.input(0) if node.input(1).const else None)
    assert_passed(verify(parse(text, big=np.float32(8)), undo), local=1)
    assert verify(parse(text, big=np.float32(1e5)), undo)["verdict"] != "passed"


@pytest.mark.parametrize("seed", range(4))
def test_a_result_that_is_nothing_but_rounding_convicts_no_rewrite(seed):
    text = """g (float[N, T] x) => (float[N, T] y) {
        t = Tanh(x)  e = Exp(t)  s = ReduceSum(e, last)  l = Log(s)  y = Sub(t, l) }"""
    verification = verify(parse(text, last=[1]), seed=seed)
    assert_passed(verification)
    assert {"x": [1, 1]} in verification["input_shapes"]


def test_float16_is_judged_at_its_own_precision():
    model = parse("g (float16[256] x) => (float[256] y) { a = Div(x, k)  y = Cast<to = 1>(a) }", k=np.float16(3))

    def half_times(factor):
        return one_rule("Div", lambda patch, node: patch.op("Mul", node.input(0), np.float16(factor)))

    assert_passed(verify(model, half_times(1 / 3)), local=1)
    assert_blamed(verify(model, half_times(0.34)))


@pytest.mark.parametrize("declared", ["", "<float[N, 6, H, W] c>"])
def test_a_model_is_optimized_on_both_sides_of_a_custom_op(declared):
    text = f"""g (float[N, 3, 8, 8] x) => (float[N, 5, H, W] y) {declared} {{
        a = Conv(x, w1)  b = BatchNormalization(a, s1, b1, m1, v1)
        c = my.Op(b)
        d = Conv(c, w2)  e = BatchNormalization(d, s2, b2, m2, v2)  y = Identity(e) }}"""
    norms = {f"{name}{i}": (channels,) for i, channels in ((1, 4), (2, 5)) for name in "sbm"}
    ones = {"v1": np.ones(4, np.float32), "v2": np.ones(5, np.float32)}
    verification = verify(parse(CUSTOM + text, w1=(4, 3, 3, 3), w2=(5, 6, 3, 3), **norms, **ones))
    assert_passed(verification, local=2)
    assert verification["runs"] == 0


def test_a_rewritten_custom_op_is_inconclusive_and_names_the_flags():
    verification = verify(CUSTOM + "g (float[8] x) => (float[8] y) { a = my.Op(x)  y = Neg(a) }", drop("my::Op"))
    assert verification["verdict"] == "inconclusive"
    assert "--custom-op-library" in verification["message"] and "--skip suspect" in verification["message"]
    assert verification["coverage"]["uncovered"][0]["rule"] == "suspect"


def test_a_branch_that_is_inlined_with_a_custom_op_is_proven():
    model = """g (float[8] x) => (float[8] y) { c = Constant<value = bool {1}>()
        y = If(c) <then_branch = t () => (float[8] a) { a = my.Op(x) },
                   else_branch = e () => (float[8] b) { b = Sin(x) }> }"""
    assert_passed(verify(CUSTOM + model, "fold-control-flow"), proven=1)


def test_a_branch_with_a_custom_op_is_checked_through_its_condition():
    model = """g (float[8] x) => (float[8] y) { n = Size(x)  k = Constant<value_int = 8>()  c = Equal(n, k)
        y = If(c) <then_branch = t () => (float[8] a) { a = my.Op(x) },
                   else_branch = e () => (float[8] b) { b = Sin(x) }> }"""

    def taking(branch):
        return one_rule("If", lambda patch, node: patch.inline(node.attr(branch))[0])

    assert_passed(verify(CUSTOM + model, taking("then_branch")), local=1)
    assert_blamed(verify(CUSTOM + model, taking("else_branch")))


def test_an_op_without_a_kernel_is_computed_by_the_reference_evaluator():
    model = parse("g (float[64] x) => (float[64] y) { y = Swish(x) }", opset=25)

    def gated(gate):
        return one_rule("Swish", lambda patch, node: patch.op("Mul", node.input(0), patch.op(gate, node.input(0))))

    assert_passed(verify(model, gated("Sigmoid")), local=1)
    assert_blamed(verify(model, gated("HardSigmoid")))


def test_a_mask_value_does_not_widen_the_tolerance():
    model = parse(
        "g (float[64] x) => (float[64] y) { a = Add(x, mask)  y = Sub(a, a) }",
        mask=np.tile(np.float32([0, -3e38]), 32),
    )
    assert_blamed(verify(model, one_rule("Add", lambda p, n: p.op("Sum", p.op("Abs", n.input(0)), n.input(1)))))
    assert_passed(verify(model, swap("Add", "Sum")))


def test_rounding_is_not_simulated_in_the_scales_of_a_resize():
    model = chaotic()
    for index in range(8):
        last = model.graph.node[-1].output
        last[0] = f"a{index}"
        model.graph.node.add(op_type="Identity", input=["one"], output=[f"scale{index}"])
        model.graph.node.add(op_type="Resize", input=[last[0], "", f"scale{index}"], output=[f"r{index}"])
        model.graph.node.add(op_type="Add", input=[f"r{index}", "x"], output=["y"])
    model.graph.initializer.append(numpy_helper.from_array(np.ones(1, np.float32), "one"))
    assert_passed(verify(model, times(1 / 3), drop("Identity")))
