"""--rtol and --atol judge the outputs. They excuse no rewrite."""

import numpy as np
import pytest

from optimizer import compare
from optimizer.rewrite import Pass, graph_rule
from optimizer.testing import parse
from tests.optimizer.verify.support import assert_blamed, assert_passed, drop, one_rule, swap, verify
from tests.optimizer.verify.test_local_check import BLIND, chaotic, times

LEAKY = swap("Relu", "LeakyRelu", alpha=0.01)
MODELS = {
    "small": "g (float[64] x) => (float[64] y) { y = Relu(x) }",
    "large": "g (float[2048, 2048] x) => (float[64] y) { a = Relu(x)  s = Slice(a, at, to)  y = Reshape(s, flat) }",
    "diluted": "g (float[64] x) => (float[64] y) { a = Relu(x)  b = Mul(x, many)  y = Add(a, b) }",
    "integer": "g (float[64] x) => (int32[64] y) { a = Relu(x)  b = Mul(a, many)  y = Cast<to = 6>(b) }",
    **{case: BLIND[case] for case in ("discrete", "branch never taken", "after a custom op", "no kernel")},
}


@pytest.mark.parametrize("limit", [{"rtol": 0.03}, {"atol": 1e9}], ids=str)
@pytest.mark.parametrize("case", MODELS)
def test_a_wrong_rule_fails_under_any_tolerance(case, limit):
    model = parse(MODELS[case], at=[0, 0], to=[1, 64], flat=[64], many=np.float32(1000))
    assert_blamed(verify(model, LEAKY, **limit))


def test_integers_that_a_rule_changes_must_stay_exact():
    model = parse("g (int64[64] x) => (int64[64] y) { y = Add(x, one) }", one=1)
    assert_blamed(verify(model, drop("Add"), rtol=10, atol=10))


def test_a_tiny_term_is_still_missed_under_a_wide_tolerance():
    model = parse("g (float[64] x) => (float[64] y) { a = Abs(x)  b = Add(a, e)  y = Log(b) }", e=np.float32(1e-6))
    assert_blamed(verify(model, drop("Add"), rtol=1e3, atol=1e3))


def test_a_wide_tolerance_hides_no_change_made_behind_the_log():
    @graph_rule
    def meddle(graph, context):
        graph.nodes[0].proto.op_type = "Softplus"
        return ()

    assert verify(MODELS["small"], Pass("meddle", "Changes a node in place.", [meddle]), rtol=10)["verdict"] == "failed"


def test_a_wide_tolerance_admits_what_right_rewrites_add_up_to():
    verification = verify(chaotic(), times(1 / 3), atol=2)
    assert_passed(verification, local=1)
    assert (verification["outputs"][0]["status"], verification["outputs"][0]["tolerance"]) == ("agrees", 2)


def test_a_narrow_tolerance_does_not_reach_inner_tensors():
    text = "g (float[64] x) => (float[64] y) { a = Div(x, k)  y = Sub(a, a) }"
    by_inverse = one_rule("Div", lambda patch, node: patch.op("Mul", node.input(0), patch.constant(1 / 3, 1)))
    assert_passed(verify(parse(text, k=np.float32(3)), by_inverse, rtol=0, atol=0), local=1)


def test_two_models_are_as_equal_as_the_tolerance_says():
    first, second = (parse(f"g (float[64] x) => (float[64] y) {{ y = {op}(x) }}") for op in ("Erf", "Tanh"))
    assert compare(first, second, rtol=0.2) and not compare(first, second, rtol=0.01)
