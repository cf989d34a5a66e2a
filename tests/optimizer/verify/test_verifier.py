import json

import numpy as np
import onnx
import psutil
import pytest

from optimizer import optimize
from optimizer.errors import MismatchError
from optimizer.rewrite import Pass, graph_rule
from optimizer.testing import parse
from tests.optimizer.verify.support import (
    CRASHES,
    CUSTOM,
    HANGS,
    NEG_AS_MUL,
    assert_blamed,
    assert_passed,
    drop,
    one_rule,
    swap,
    verify,
)

CHAIN = "g (float[N, 64] x) => (float[N, 64] y) { a = Neg(x)  [culprit] b = Relu(a)  c = Neg(b)  y = Add(c, x) }"


def test_right_rewrites_pass_end_to_end():
    verification = verify(CHAIN, NEG_AS_MUL)
    assert_passed(verification, end_to_end=2, local=0)
    assert len({shapes["x"][0] for shapes in verification["input_shapes"]}) > 1


def test_the_first_wrong_rewrite_is_named_and_its_inputs_reproduce_it(tmp_path):
    saved = tmp_path / "failing.npz"
    verification = verify(CHAIN, NEG_AS_MUL, swap("Relu", "Abs"), swap("Add", "Sub"), failing_inputs=saved)
    assert_blamed(verification)
    culprit = verification["culprit"]
    assert (culprit["rewrite"], culprit["removed"], culprit["tensor"]) == (3, ["culprit"], "b")
    assert str(saved) in verification["message"]
    json.dumps(verification, allow_nan=False)
    assert verify(CHAIN, swap("Relu", "Abs"), input_data=saved)["runs"] == 1
    assert_passed(verify(CHAIN, swap("Relu", "Abs"), skip="suspect"))


def test_a_mismatch_writes_nothing(tmp_path):
    with pytest.raises(MismatchError):
        optimize(parse(CHAIN), swap("Relu", "Abs"), output=tmp_path / "out.onnx", failing_inputs=tmp_path / "f.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["f.npz"]


@pytest.mark.parametrize("size", [1, 2])
def test_a_frozen_dimension_is_caught(size):
    model = "g (float[N, 4, 2] x) => (float[N, 8] y) { y = Flatten(x) }"
    frozen = one_rule("Flatten", lambda patch, node: patch.op("Reshape", node.input(0), np.array([size, -1])))
    assert_blamed(verify(model, frozen))


def test_a_bound_beyond_the_usual_sizes_is_reached():
    model = parse("g (float[1, T] x) => (float[1, U] y) { y = Slice(x, s, e, a) }", s=[0], e=[512], a=[1])
    assert_blamed(verify(model, drop("Slice")))


def test_a_far_threshold_is_reached():
    model = parse('g (float[256] x) => (float[256] y) { y = Clip(x, "", top) }', top=np.float32(300))
    assert_blamed(verify(model, drop("Clip")))


def test_a_tie_is_tried():
    model = parse("g (float[256] x) => (bool[256] y) { y = Greater(x, zero) }", zero=np.float32(0))
    assert_blamed(verify(model, swap("Greater", "GreaterOrEqual")))


def test_a_small_output_gets_a_small_tolerance():
    model = parse("g (float[64] x) => (float[64] y) { a = Relu(x)  y = Mul(a, tiny) }", tiny=np.float32(1e-12))
    assert_blamed(verify(model, drop("Relu")))


def test_a_fault_within_the_tolerance_of_a_large_output_is_caught():
    model = parse(
        "g (float[64] x) => (float[128] y) { a = Mul(x, k)  b = Erf(x)  y = Concat<axis = 0>(a, b) }", k=np.float32(1e3)
    )
    assert_blamed(verify(model, swap("Erf", "Tanh")))


def test_a_tiny_term_that_matters_downstream_is_caught():
    model = parse("g (float[64] x) => (float[64] y) { a = Relu(x)  b = Add(a, e)  y = Log(b) }", e=np.float32(1e-9))
    assert_blamed(verify(model, drop("Add")))


def test_rounding_that_adds_up_beyond_the_tolerance_asked_for_is_bisected():
    model = parse("g (float[64] x) => (float[64] y) { a = Neg(x)  y = Div(a, k) }", k=np.float32(3))
    by_inverse = one_rule("Div", lambda patch, node: patch.op("Mul", node.input(0), patch.constant(1 / 3, 1)))
    assert_passed(verify(model, NEG_AS_MUL, by_inverse))
    verification = verify(model, NEG_AS_MUL, by_inverse, rtol=0, atol=0)
    assert_blamed(verification)
    assert verification["culprit"]["rewrite"] == 2


def test_a_default_that_is_taken_for_a_constant_is_caught():
    model = parse("g (float[8] x, float[8] w) => (float[8] y) { y = Mul(x, w) }", w=np.ones(8, np.float32))
    assert_blamed(verify(model, drop("Mul")))


RANDOM = """g (float[64] x) => (float[64] y) {
    i = Identity(x)  a = RandomNormalLike(i)  b = RandomNormalLike(i)  c = Sub(a, b)  y = Add(c, x)
}"""


def test_random_ops_draw_the_same_in_both_models():
    afresh = one_rule("RandomNormalLike", lambda p, n: None if n.name else p.op(n.op, n.input(0), name="new"))
    assert_passed(verify(RANDOM, drop("Identity"), afresh))
    result = optimize(parse(RANDOM)).to_proto()
    assert not any(node.attribute for node in result.graph.node)


def test_merged_random_ops_are_caught():
    def first_draw(patch, node):
        return node.input(0).readers[0].output if node.output.name == "b" else None

    assert_blamed(verify(RANDOM, one_rule("RandomNormalLike", first_draw)))


def test_a_change_made_behind_the_log_is_caught():
    @graph_rule
    def meddle(graph, context):
        graph.nodes[1].proto.op_type = "Abs"
        return ()

    verification = verify(CHAIN, Pass("meddle", "Changes a node in place.", [meddle]))
    assert verification["verdict"] == "failed"


def test_a_new_violation_of_the_checker_fails():
    def with_stray_attribute(patch, node):
        new = patch.node("Abs", node.input(0), name="stray")
        new.proto.attribute.append(onnx.helper.make_attribute("surplus", 1))
        return patch.op("Max", node.input(0), patch.op("Min", new.output, node.input(0)), patch.constant(0, 1))

    assert_blamed(verify(CHAIN, one_rule("Relu", with_stray_attribute)))


def test_an_old_violation_of_the_checker_is_allowed():
    model = parse(CHAIN)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(model)
    assert_passed(verify(model, NEG_AS_MUL))


def test_a_changed_interface_fails():
    @graph_rule
    def rename(graph, context):
        graph.output_infos[0].type.tensor_type.shape.dim[0].dim_param = "M"
        graph.model.changed = True
        return ()

    verification = verify(CHAIN, Pass("rename", "Renames a dimension.", [rename]))
    assert verification["verdict"] == "failed" and "interface" in verification["message"]


def test_an_opset_newer_than_onnxruntime_knows_is_verified():
    model = parse(CHAIN, opset=onnx.defs.onnx_opset_version(), ir_version=onnx.IR_VERSION)
    assert_passed(verify(model, NEG_AS_MUL), end_to_end=2)
    assert_blamed(verify(model, swap("Relu", "Abs")))


def test_conversion_to_another_opset_needs_a_run():
    assert_passed(verify(CHAIN, NEG_AS_MUL, opset=18))
    assert verify(CUSTOM + "g (float[3] x) => (float[3] y) { y = my.Op(x) }", opset=18)["verdict"] == "inconclusive"


@pytest.mark.parametrize("passes", [[drop("Identity")], [NEG_AS_MUL]])
@pytest.mark.parametrize(("model", "cause"), [(CRASHES, "crashed (SIGSEGV)"), (HANGS, "did not finish within 2 s")])
def test_a_crash_or_hang_is_inconclusive_and_leaves_no_process(model, cause, passes):
    before = set(psutil.Process().children())
    verification = verify(model, *passes, timeout=2)
    assert verification["verdict"] == "inconclusive" and cause in verification["message"]
    assert set(psutil.Process().children()) <= before


def test_a_loop_that_converges_only_on_positive_inputs_is_no_hang_or_crash():
    square_root = """g (float[16] x) => (float[16] y) <bool go = {1}, float two = {2}, float small = {0.001}> {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[16] s) => (bool d, float[16] t) {
            q = Div(x, s)  n = Neg(q)  u = Sub(s, n)  t = Div(u, two)
            step = Sub(t, s)  size = ReduceL1<keepdims = 0>(step)  done = Less(size, small)  d = Not(done)
        }>
    }"""
    assert_passed(verify(square_root, NEG_AS_MUL, timeout=12))


def test_a_far_threshold_is_reached_on_a_scalar():
    model = parse('g (float x) => (float y) { y = Clip(x, "", top) }', top=np.float32(300))
    assert_blamed(verify(model, drop("Clip")))


@pytest.mark.parametrize("exists", [False, True])
def test_only_the_owner_can_read_the_saved_inputs(tmp_path, exists):
    saved = tmp_path / "failing.npz"
    if exists:
        saved.touch(0o644)
    verify(CHAIN, swap("Relu", "Abs"), failing_inputs=saved)
    assert saved.stat().st_size and saved.stat().st_mode & 0o777 == 0o600


def test_a_default_keeps_its_size_whatever_its_dimension_is_called():
    text = """g (float[N] x, float[N] w) => (int64[2] y) { a = Shape(x)  b = Shape(w)  y = Concat<axis = 0>(a, b) }"""
    assert_passed(verify(parse(text, w=np.ones(3, np.float32))))


@pytest.mark.parametrize("seed", range(6))
def test_a_scalar_gets_both_signs(seed):
    assert_blamed(verify("g (float x) => (float y) { y = Abs(x) }", drop("Abs"), seed=seed))


@pytest.mark.parametrize("top", [6, 100])
def test_a_threshold_that_a_rewrite_brings_in_is_reached(top):
    clipped = one_rule("Relu", lambda patch, node: patch.op("Clip", node.input(0), np.float32(0), np.float32(top)))
    assert_blamed(verify("g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }", clipped))


def test_a_bound_that_a_rewrite_brings_in_is_reached():
    cut = one_rule("Identity", lambda patch, node: patch.op("Slice", node.input(0), *np.array([[0], [512], [1]])))
    assert_blamed(verify("g (float[1, T] x) => (float[1, U] y) { y = Identity(x) }", cut))


def test_a_threshold_behind_a_scaling_is_reached():
    text = 'g (float[64] x) => (float[64] y) { a = Div(x, k)  y = Clip(a, "", top) }'
    assert_blamed(verify(parse(text, k=np.float32(255), top=np.float32(6)), drop("Clip")))


@pytest.mark.parametrize("x", [np.zeros((2, 64)), np.full((2, 64), np.nan), np.zeros((0, 64))])
def test_placeholder_data_does_not_vouch_for_a_rewrite(x):
    assert_blamed(verify(CHAIN, swap("Relu", "Abs"), input_data=[{"x": x}]))
