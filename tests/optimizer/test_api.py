import onnx
import pytest

from examples.conv_pool import build
from optimizer import MismatchError, UsageError, compare, optimize, plan
from optimizer.rewrite import Pass, rule
from tests.harness import parse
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
    with pytest.raises(UsageError, match="not bytes"):
        optimize(build().SerializeToString())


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
