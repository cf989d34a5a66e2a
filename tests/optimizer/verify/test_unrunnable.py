"""Only a missing kernel for a custom op excuses a model from running."""

import numpy as np
import onnx
import pytest

import optimizer
from optimizer import compare, optimize
from optimizer.errors import InconclusiveError, OptError
from optimizer.runtime.child import Runtime
from optimizer.testing import parse
from tests.harness import run
from tests.optimizer.verify.support import (
    CUSTOM,
    NEG_AS_MUL,
    assert_blamed,
    assert_passed,
    drop,
    one_rule,
    swap,
    verify,
)

OUT_OF_RANGE = "i = Identity(x)  n = Neg(i)  a = CumSum(n, far)"
BROKEN = {
    "standard ops": f"g (float[3] x) => (float[3] a) {{ {OUT_OF_RANGE} }}",
    "before a custom op": f"g (float[3] x) => (float[3] y) {{ {OUT_OF_RANGE}  y = my.Op(a) }}",
    "beside a custom op": f"g (float[3] x) => (float[3] y) {{ c = Plugin(x)  {OUT_OF_RANGE}  y = Add(c, a) }}",
    "behind a declared result": f"g (float[3] w) => (float[3] a) <float[3] x> {{ x = my.Op(w)  {OUT_OF_RANGE} }}",
    "behind a missing kernel": f"g (double[3] w) => (double[3] a) {{ x = Erf(w)  {OUT_OF_RANGE} }}",
}
WAYS = {
    "identical": {"passes": [swap("Sin", "Cos")]},
    "proven": {"passes": [drop("Identity")]},
    "local": {"passes": [NEG_AS_MUL]},
    "converted": {"passes": [swap("Sin", "Cos")], "opset": 18},
}


def broken(case):
    return parse(CUSTOM + BROKEN[case], far=7)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", BROKEN)
def test_a_model_that_does_not_run_never_passes(case, way):
    if (case, way) == ("behind a missing kernel", "local"):
        way = "proven"  # the rule writes float32
    with pytest.raises(InconclusiveError, match="CumSum"):
        optimize(broken(case), **WAYS[way])


@pytest.mark.parametrize("case", BROKEN)
def test_a_model_that_does_not_run_equals_nothing(case):
    comparison = compare(broken(case), broken(case))
    assert comparison.verdict == "inconclusive" and "CumSum" in comparison.message


def test_a_plan_is_not_vouched_for_without_a_run():
    with pytest.raises(InconclusiveError, match="CumSum"):
        optimizer.plan(broken("standard ops"))


def test_a_batch_that_a_constant_state_forbids_is_refused():
    text = """g (float[5, 1, 4] x) => (float[5, 1, 1, 3] y) {
        i = Identity(x)  y = LSTM<hidden_size = 3>(i, w, r, "", "", h, h) }"""
    with pytest.raises(OptError, match=r"initial_h|cannot run") as refusal:
        optimize(parse(text, w=(1, 12, 4), r=(1, 12, 3), h=(1, 1, 3)), input_shapes="5,2,4")
    assert refusal.value.exit_code in (2, 3)


@pytest.mark.parametrize("last", ["y = Identity(m)", "y = my.Op(m)"])
def test_an_onnxruntime_that_cannot_find_the_weights_verifies_nothing(last, tmp_path, monkeypatch):
    request = Runtime._request

    def without_the_folder(runtime, method, *arguments, **options):
        arguments = (arguments[0], None, *arguments[2:]) if method == "load" else arguments
        return request(runtime, method, *arguments, **options)

    monkeypatch.setattr(Runtime, "_request", without_the_folder)
    model = parse(CUSTOM + f"g (float[2, 64] x) => (float[2, 64] y) {{ m = MatMul(x, w)  {last} }}", w=(64, 64))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InconclusiveError, match=r"m\.onnx"):
        optimize(tmp_path / "m.onnx", drop("Identity"))


def test_an_old_onnxruntime_is_named_after_its_crash_or_error(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("__version__ = '1.17.3'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InconclusiveError, match=r"onnxruntime 1\.17\.3 is older than the 1\.23 that opt needs"):
        optimize(parse("g (float[3] x) => (float[3] y) { y = Neg(x) }"))


def test_an_identical_result_counts_its_run():
    verification = verify("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    assert_passed(verification)
    assert (verification["runs"], verification["outputs"][0]["status"]) == (1, "identical")


@pytest.mark.parametrize("dtype", ["double", "bfloat16"])
def test_a_standard_op_without_a_kernel_is_really_run(dtype):
    text = f"g ({dtype}[1, 1, 64] x, {dtype}[1, 1, 3] w) => ({dtype}[1, 1, 62] y) {{ a = Conv(x, w)  y = Identity(a) }}"
    for settings in ({}, {"opset": 23}):
        verification = verify(parse(text, opset=22), **settings)
        assert_passed(verification)
        assert verification["runs"] and verification["outputs"][0]["telling"]


def test_a_random_op_without_a_kernel_is_really_run():
    text = "g (float[64] x) => (float[64] y) { r = RandomNormalLike(x)  n = Neg(r)  y = Add(n, x) }"
    assert verify(parse(text, opset=22), NEG_AS_MUL)["runs"]


def test_an_op_whose_newest_revision_has_no_kernel_runs_as_the_one_before():
    text = """g (float[1, 2, 200, 200] x, float[3, 4] boxes) => (float[3, 2, 1, 1] y) {
        n = Neg(x)  y = RoiAlign(n, boxes, first) }"""
    assert verify(parse(text, opset=22, first=[0, 0, 0]), NEG_AS_MUL)["runs"]


def test_an_attribute_newer_than_onnxruntime_is_a_missing_kernel():
    text = """g (float[2, 3, 4, 4] x) => (float[2, 3, 4, 4] y) {
        n = Neg(x)  y = MeanVarianceNormalization<epsilon = 0.5>(n) }"""
    assert verify(parse(text, opset=29, ir_version=onnx.IR_VERSION), NEG_AS_MUL)["runs"]


def test_a_standard_op_that_nothing_can_compute_is_inconclusive():
    text = "g (int16[70000] x) => (int16[70000] y) { a = Identity(x)  y = Max(a, x) }"
    verification = verify(text, drop("Identity"))
    assert verification["verdict"] == "inconclusive" and "implementation for Max" in verification["message"]


def test_a_guess_at_a_custom_result_that_does_not_fit_is_no_fault_of_the_model():
    verification = verify(parse(CUSTOM + f"g (float[3] w) => (float[3] a) {{ x = my.Op(w)  {OUT_OF_RANGE} }}", far=7))
    assert_passed(verification)
    assert "op 'my::Op'" in verification["message"] and "as far as node 'a'" in verification["message"]


def test_a_result_too_large_to_make_up_is_inconclusive():
    text = "g (float[3] x) => (float[?, ?] y) <float[4000000000, 4000000000] c> { c = my.Op(x)  y = Neg(c) }"
    assert verify(CUSTOM + text, NEG_AS_MUL)["verdict"] == "inconclusive"


PLUGIN = 'c = Plugin_TRT<plugin_version = "1">(n)'
PLUGINS = {
    "graph": f"g (float[8] x) => (float[8] y) {{ n = Neg(x)  {PLUGIN}  y = Relu(c) }}",
    "branch": f"""g (float[8] x, bool b) => (float[8] y) {{ n = Neg(x)  y = Relu(z)
        z = If(b) <then_branch = t () => (float[8] c) {{ {PLUGIN} }},
                   else_branch = e () => (float[8] s) {{ s = Sin(n) }}> }}""",
    "function": f"""g (float[8] x) => (float[8] y) {{ m = Neg(x)  z = my.F(m)  y = Relu(z) }}
        <domain: "my", opset_import: ["": 17]> F (n) => (c) {{ {PLUGIN} }}""",
}


@pytest.mark.parametrize("place", PLUGINS)
def test_an_unknown_op_in_the_default_domain_is_a_custom_op(place):
    model = parse(CUSTOM + PLUGINS[place])
    assert_passed(verify(model))
    assert_passed(verify(model, NEG_AS_MUL), local=1)
    assert_blamed(verify(model, swap("Relu", "Abs")))
    assert compare(model, optimize(model, NEG_AS_MUL).to_proto())
    assert "--custom-op-library" in verify(model, opset=18)["message"]
    assert optimizer.inspect(model)["nodes"]


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("float", "max_output_boxes = 5, class_agnostic = 1"),
        ("double", "max_output_boxes = 5"),
        ("float", "max_output_boxes = 0"),
    ],
    ids=["attribute", "type", "inference"],
)
def test_a_plugin_is_not_held_to_the_signature_that_onnxruntime_has_for_it(dtype, attributes):
    text = f"""g ({dtype}[1, 8, 4] x) => (int32[1, 1] n, float[1, 5, 4] b, float[1, 5] s, int32[1, 5] c) {{
        r = Relu(x)  n, b, s, c = EfficientNMS_TRT<{attributes}, plugin_version = "1", background_class = -1,
            box_coding = 0, iou_threshold = 0.5, score_activation = 0, score_threshold = 0.2>(r, r) }}"""
    assert_passed(verify(text))
    assert_blamed(verify(text, swap("Relu", "Abs")))


def test_nothing_is_assumed_of_an_unknown_op_in_the_default_domain():
    branches = """<then_branch = t () => (float[8] p) { p = Plugin(k) },
        else_branch = e () => (float[8] q) { q = Neg(x) }>"""
    text = f"""g (float[8] x, bool c) => (float[8] y) {{
        a = Plugin(k)  b = Plugin(k)  i = If(c) {branches}  y = Sum(a, b, i) }}"""
    result = optimize(parse(text, k=(8,))).to_proto()
    assert [node.op_type for node in result.graph.node] == ["Plugin", "Plugin", "If", "Sum"]


def test_an_op_that_only_onnxruntime_has_in_the_default_domain_is_run():
    text = "g (float[2, 8] x) => (float[2, 8] y) { n = Neg(x)  y = SimplifiedLayerNormalization(n, w) }"
    model, x = parse(text, w=(8,)), np.arange(16, dtype=np.float32).reshape(2, 8)
    result = optimize(model, NEG_AS_MUL, opset=21)
    assert result.report["verification"]["runs"]
    np.testing.assert_array_equal(run(result.to_proto(), {"x": x}), run(model, {"x": x}))


def test_a_fault_in_the_result_is_found_beside_an_unknown_op():
    def with_stray_attribute(patch, node):
        new = patch.node("Neg", node.input(0), name="done")
        new.proto.attribute.append(onnx.helper.make_attribute("surplus", 1))
        return new.output

    assert verify(CUSTOM + PLUGINS["graph"], one_rule("Neg", with_stray_attribute))["verdict"] == "failed"
