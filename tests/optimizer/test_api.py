import pickle
import re
import subprocess
import sys
from functools import partial

import onnx
import pytest

from examples.conv_pool import build
from optimizer import MismatchError, ModelError, UsageError, compare, inspect, optimize, plan
from optimizer.keywords import BenchKeywords, OptimizeKeywords
from optimizer.rewrite import Pass, Patch, graph_rule, require, rule
from optimizer.settings import Settings
from optimizer.testing import parse
from tests.wrong_pass import WRONG


def test_a_proto_is_optimized_without_being_changed(tmp_path):
    model = build()
    result = optimize(model, passes=["split-conv-pool"])
    result.save(tmp_path / "out.onnx")
    assert model == build()
    assert result.report["verification"]["verdict"] == "passed"
    assert result.to_proto() == onnx.load(tmp_path / "out.onnx") != model
    assert compare(model, tmp_path / "out.onnx")


def test_a_mismatch_raises_with_its_report(tmp_path):
    with pytest.raises(MismatchError) as caught:
        optimize(build(), [WRONG], failing_inputs=tmp_path / "bad.npz")
    assert (caught.value.exit_code, caught.value.report["verification"]["verdict"]) == (1, "failed")
    wrong = optimize(build(), [WRONG], verify=False).to_proto()
    assert not compare(build(), wrong, failing_inputs=tmp_path / "bad.npz")


def test_a_rule_that_raises_is_reported_and_harms_nothing():
    @rule("Relu")
    def broken(node):
        return 1 / 0

    result = optimize(build(), [Pass("fragile", "Raises.", [broken])])
    assert "ZeroDivisionError" in result.report["warnings"][0]
    assert result.to_proto() == build()


def test_a_mistyped_keyword():
    with pytest.raises(UsageError, match="did you mean 'input_shapes'"):
        optimize(build(), input_shape="1,16,8,8")


def test_plans():
    assert plan(build()) == optimize(build(), [], plan=True, verify=False).plan


def test_none_is_the_default_and_any_collection_is_a_list():
    result = optimize(build(), iter(["split-conv-pool"]), skip={"split-conv-pool"}, state=None, seed=None, target=None)
    assert result.to_proto() == build()


def test_what_is_no_model_is_refused():
    with pytest.raises(UsageError, match="not GraphProto"):
        optimize(build().graph)


def test_an_opset_from_the_future_is_not_rewritten():
    model = parse("g (float[2] x) => (float[2] y) { i = Identity(x) y = Relu(i) }", opset=999)
    result = optimize(model, verify=False)
    assert result.to_proto() == model
    assert "opset 999" in result.report["warnings"][0]


def test_weights_that_training_may_update_are_not_fused():
    model = build()
    model.training_info.add().update_binding.add(key="filters", value="new_filters")
    result = optimize(model, verify=False)
    assert result.to_proto() == model
    assert "training_info" in result.report["warnings"][0]


def test_a_scale_that_only_an_annotation_names_is_kept():
    model = build()
    model.graph.quantization_annotation.add(tensor_name="image").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="scale"
    )
    kept = {tensor.name for tensor in optimize(model).to_proto().graph.initializer}
    assert kept & {"scale", "shift"} == {"scale"}


CHAIN = parse("g (float[2000] x) => (float[2000] y) { i = Identity(x) y = Add(i, w) }", w=(2000,))


@pytest.mark.parametrize(
    ("call", "keyword"),
    [
        (plan, "memory_budget"),
        (plan, "opset"),
        (inspect, "output"),
        (inspect, "rtol"),
        (partial(compare, CHAIN), "target"),
        (partial(compare, CHAIN), "verify"),
        (optimize, "timeline"),
    ],
)
def test_a_keyword_that_a_function_does_not_honour_is_rejected(call, keyword):
    with pytest.raises(UsageError, match=f"'{keyword}' would have no effect"):
        call(CHAIN, **{keyword: "1KB"})


def test_every_setting_is_a_keyword_or_the_command_s_own():
    keywords = OptimizeKeywords.__annotations__ | BenchKeywords.__annotations__
    assert {*keywords, "passes", "timeline", "command_inputs"} == set(Settings._fields)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_and_results_are_models(kind):
    result = optimize(kind(CHAIN.SerializeToString()))
    assert result.to_proto() == optimize(CHAIN).to_proto()
    assert compare(kind(CHAIN.SerializeToString()), result) and inspect(result)["ops"] == {"Add": 1}
    again = optimize(result, opset=21).report
    assert again["before"] == result.report["after"] and again["after"]["opset"] == 21


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"model.onnx", "not an ONNX model")])
def test_bytes_that_are_no_model(content, cause):
    with pytest.raises(ModelError, match=cause):
        optimize(content)


def test_a_result_that_holds_its_weights_is_a_model_without_its_source(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    onnx.save(model, source := tmp_path / "m.onnx")
    result = optimize(source)
    source.unlink()
    assert compare(model, result) and optimize(result).to_proto() == model


def test_a_small_source_that_is_replaced_during_the_job_is_not_overwritten(tmp_path):
    onnx.save(CHAIN, source := tmp_path / "m.onnx")

    def replace_source(stage):
        if stage == "writing":
            source.write_bytes(b"newer")

    with pytest.raises(ModelError, match="changed after it was loaded"):
        optimize(source, output=source, verify=False, progress=replace_source)
    assert source.read_bytes() == b"newer"


def test_a_pickled_result_opens_in_another_process_without_its_files(tmp_path):
    onnx.save(CHAIN, tmp_path / "m.onnx")
    result = optimize(tmp_path / "m.onnx", plan=True)
    expected, pickled = (result.report, result.plan, result.to_proto()), pickle.dumps(result)
    (tmp_path / "m.onnx").unlink()
    script = "import pickle, sys; r = pickle.load(sys.stdin.buffer); r.save(sys.argv[1]); "
    script += "pickle.dump((r.report, r.plan), sys.stdout.buffer)"
    answer = subprocess.run([sys.executable, "-c", script, tmp_path / "o.onnx"], input=pickled, capture_output=True)
    assert (*pickle.loads(answer.stdout), onnx.load(tmp_path / "o.onnx")) == expected
    for use in (pickle.dumps, optimize):
        with pytest.raises(ModelError, match="weights are gone"):
            use(result)


def wrong_value(node):
    return node.input()


def wrong_item(graph, context):
    yield graph


def no_generator(graph, context):
    return Patch(graph)


@pytest.mark.parametrize(
    ("wrong", "warning"),
    [
        (rule("Add")(wrong_value), "rule wrong-value failed on node 'y' .* returned Value, not a Patch"),
        (graph_rule(wrong_item), "rule wrong-item failed .* yielded Graph, not a Patch"),
        (graph_rule(no_generator), "rule no-generator failed .* returned Patch, and has to yield"),
    ],
)
def test_a_rule_that_returns_the_wrong_type_is_named(wrong, warning):
    [given] = optimize(CHAIN, Pass("wrong", "", [wrong])).report["warnings"]
    assert re.search(warning, given), given


def test_a_near_miss_says_as_data_what_would_lift_it():
    @rule("Add")
    def needs_more(node):
        require(False, "it is too old", opset=19)

    report = optimize(CHAIN, Pass("needy", "", [needs_more])).report
    [miss] = report["passes"][0]["missed"]
    assert (miss["flag"], miss["opset"], miss["reason"]) == ("--opset", 19, "it is too old; pass --opset 19")
    assert report["hints"] == ["--opset 19 would allow 1 more rewrite"]
