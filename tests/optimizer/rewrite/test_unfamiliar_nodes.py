"""A rule declines a node with an attribute, input or output that it was not written for."""

import numpy as np
import onnx
import pytest
from onnx import defs, helper

from onnx_opt_passes.tiling.sections.cuts import cuts_of
from optimizer.io.load import load_model
from optimizer.memory.edges import edges_of
from optimizer.ops import features
from optimizer.ops.reviewed import REVIEWED_OPSET
from optimizer.rewrite import Pass, Patch, rule
from optimizer.testing import assert_equivalent, check, check_refused, parse, rewrite
from tests.passes.simplify.cases import graph

DECLINED = "the rule was not written for"


def test_every_op_of_the_installed_onnx_has_been_reviewed():
    """When this fails, check the rules against what onnx has added, and then extend `reviewed_ops`."""
    for schema in defs.get_all_schemas_with_history():
        if schema.domain:
            continue
        known = features.reviewed_signature(schema.name, schema.since_version)
        assert known is not None and schema.since_version <= REVIEWED_OPSET, schema.name
        ports = [port for index, port in enumerate(schema.inputs) if index >= known.inputs]
        ports += [port for index, port in enumerate(schema.outputs) if index >= known.outputs]
        added = {*schema.attributes, *(port.name for port in ports)} - {*known.attributes, "consumed_inputs"}
        assert added <= known.rare, schema.name


def cached_attention(attributes="", opset=25):
    body = f"""keys = Concat<axis=2>(past_k, k) values = Concat<axis=2>(past_v, v)
        y = Attention{attributes}(q, keys, values)"""
    sizes = {"q": 3, "k": 3, "v": 3, "past_k": 6, "past_v": 6}
    inputs = ", ".join(f"float[1,2,{length},4] {name}" for name, length in sizes.items())
    return parse(f"g ({inputs}) => (float[1,2,3,4] y) {{ {body} }}", opset)


@pytest.mark.parametrize("window", ["left_window_size=1", "right_window_size=0", "left_window_size=256"])
def test_attention_with_a_window_absorbs_no_cache(window):
    check_refused(cached_attention(f"<{window}>"), None, f"has {window.partition('=')[0]}, which {DECLINED}")


@pytest.mark.parametrize("attributes", ["<left_window_size=-1, right_window_size=-1>", "<softcap=2.0>", "<scale=0.3>"])
def test_a_default_or_a_known_attribute_is_no_obstacle(attributes):
    check(cached_attention(attributes), None, ["Attention"])


@pytest.mark.parametrize("attributes", ["<is_causal=1>", "<scale=0.0>"])
def test_values_of_known_attributes_that_change_the_rule(attributes):
    check_refused(cached_attention(attributes, opset=23), None)


@pytest.mark.parametrize(
    ("call", "outputs", "feature"),
    [
        ('y = Attention(s, k, v, "", "", "", [2])', "y", "nonpad_kv_seqlen"),
        ('y, "", "", scores = Attention(s, k, v)', "y scores", "qk_matmul_output"),
    ],
)
def test_an_unfamiliar_input_or_output_is_declined(call, outputs, feature):
    inputs = ", ".join(f"float[1,2,3,4] {name}" for name in "qkv")
    check_refused(graph(inputs, f"s = Mul(q, 0.5) {call}", outputs, opset=24), None, f"has {feature}, which")


def with_feature(model, index, **attributes):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.node[index].attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    return model


PATTERNS = [
    ("a = Relu(x) y = Relu(a)", "y", "remove-no-ops"),
    ("a = Neg(x) y = Neg(a)", "a y", "remove-no-ops"),
    ("a = Mul(x, 2.0) y = Mul(a, 3.0)", "y", "merge-chains"),
    ("a = Conv(x, w) b = Mul(a, 2.0) y = Add(b, 1.0)", "y", "fuse-weights"),
    ("a = Pad(x, [0,0,1,1,0,0,1,1]) y = Conv(a, w)", "y", "fuse-weights"),
    ("a = Transpose<perm=[0,2,3,1]>(x) b = Relu(a) y = Transpose<perm=[0,3,1,2]>(b)", "y", "sink-transposes"),
    ("a = Sigmoid(x) y = Mul(x, a)", "y", "recognize-ops"),
    ("a = Slice(x, [0], [1], [1]) b = Slice(x, [1], [4], [1]) y = Concat<axis=1>(a, b)", "a b y", "merge-slices"),
    ("y = Conv<dilations=[2,2]>(x, w)", "y", "dilated-conv-to-dense"),
    ("a = Conv(x, w) b = Relu(a) y = MaxPool<kernel_shape=[2,2]>(b)", "y", "reorder-maxpool"),
]


@pytest.mark.parametrize("onnx_knows_it", [False, True])
@pytest.mark.parametrize(("body", "outputs", "name"), PATTERNS)
def test_a_new_attribute_on_any_node_of_a_pattern_stops_the_rule(body, outputs, name, onnx_knows_it, monkeypatch):
    model = graph("float[1,4,8,8] x", body, outputs, opset=24, w=(4, 4, 3, 3))
    assert rewrite(model, name).fired
    if onnx_knows_it:  # then shapes are inferred, so their absence does not stop the rule
        monkeypatch.setattr("optimizer.shapes.infer.is_reviewed", lambda node: True)
    for index in range(len(model.graph.node)):
        check_refused(with_feature(model, index, future=1), name, skip=["slices-to-split"])


def test_a_new_value_of_an_attribute_is_declined():
    model = graph("float[4] x", "y = Pad(x, [0, 0])")
    check_refused(with_feature(model, 0, mode="mirror"), None, f"has mode=mirror, which {DECLINED}")


def test_a_later_version_of_an_op_is_declined(monkeypatch):
    monkeypatch.setattr(features, "REVIEWED_OPSET", 13)
    monkeypatch.setattr(features, "reviewed_signature", features.reviewed_signature.__wrapped__)
    check_refused(graph("float[4] x", "a = Relu(x) y = Relu(a)", opset=14), None, f"has version 14, which {DECLINED}")


def test_nothing_else_interprets_an_unfamiliar_node():
    model = graph("float[2,4] x", "y = Concat<axis=0>(x, x)")
    [familiar], [unfamiliar] = (load_model(each).graph.nodes for each in (model, with_feature(model, 0, future=1)))
    assert familiar.output.shape == (4, 4) and edges_of(familiar) and cuts_of(familiar)[0]
    assert unfamiliar.output.shape is None
    unfamiliar.output.dtype, unfamiliar.output.shape = familiar.output.dtype, familiar.output.shape
    assert not edges_of(unfamiliar) and DECLINED in cuts_of(unfamiliar)[1]


def test_our_own_kernels_do_not_fold_an_unfamiliar_node(monkeypatch):
    monkeypatch.setattr("optimizer.shapes.infer.is_reviewed", lambda node: True)
    model = graph("float[2] x", "n = Neg([1.0, 2.0]) y = Add(x, n)")
    check_refused(with_feature(model, 0, future=1), "fold-constants", "onnxruntime cannot compute it")


def test_rules_for_any_op_still_apply():
    text = """<ir_version: 10, opset_import: ["": 25, "local": 1]>
        g (float[1,2,3,4] x) => (float[1,2,3,4] y) {
            dead = Attention<right_window_size=1>(x, x, x)
            a = Attention<left_window_size=1>(x, x, x)
            b = local.Windowed(x)
            c = Attention<left_window_size=1>(w, w, w)
            i = Identity(a)
            y = Sum(i, b, c) }
        <domain: "local", opset_import: ["": 25]>
        Windowed (p) => (r) { r = Attention<left_window_size=1>(p, p, p) }"""
    check(parse(text, w=(1, 2, 3, 4)), None, ["Attention", "Sum"])


def _scaled_inside(node):
    if not (product := node.input(0).made_by("Mul")):
        return None
    patch = Patch(node)
    scale = 0.5 * float(product.input(1).const.array())
    return patch.replace_node(node, patch.copy(node, [product.input(0), *node.inputs[1:]], scale=scale))


def _allows_windows(node):
    return (patch := _scaled_inside(node)) and patch.allow("left_window_size")


def _reads_windows(node):
    return _scaled_inside(node) if node.attr("left_window_size") != 0 else None


@pytest.mark.parametrize(("function", "fires"), [(_scaled_inside, 0), (_allows_windows, 1), (_reads_windows, 1)])
def test_a_plugin_is_protected_until_it_names_the_feature(function, fires):
    model = graph("float[1,2,3,4] x", "s = Mul(x, 3.0) y = Attention<left_window_size=1>(s, x, x)", opset=25)
    outcome = rewrite(model, Pass("plugin", "", [rule("Attention")(function)]))
    assert len(outcome.fired) == fires == 1 - sum(DECLINED in reason for reason in outcome.reasons)
    assert_equivalent(model, outcome.model)


def test_a_plugin_does_not_take_old_broadcasting_for_numpys():
    @rule("Sub")
    def add_negation(node):
        patch = Patch(node)
        return patch.replace(node.output, patch.op("Add", node.input(0), patch.op("Neg", node.input(1))))

    text = "g (float[3,3] x) => (float[3,3] y) { y = Sub<broadcast=1, axis=0>(x, w) }"
    check_refused(parse(text, 6, w=np.float32([1, 2, 3])), Pass("plugin", "", [add_negation]), DECLINED)


def test_a_gemm_of_opset_29_is_not_taken_for_a_product_of_matrices():
    model = parse("g (float[2,4,3] x) => (float[2,3,5] y) { y = Gemm<transA=1>(x, w) }", 29, w=(4, 5))
    check_refused(model, "fc-to-conv", "not a matrix")
    assert cuts_of(load_model(model).graph.nodes[0]) == ([], "its first input is not a matrix")
