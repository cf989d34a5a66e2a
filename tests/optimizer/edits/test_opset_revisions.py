"""Each revision of an op either keeps a node's meaning, or the conversion is refused."""

import warnings
from itertools import product

import numpy as np
import onnx
import pytest
from onnx import defs, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from optimizer import optimize
from optimizer.edits.opset import revisions
from optimizer.edits.opset.draft import ADAPTERS
from optimizer.edits.opset.nodes import revisions_of
from optimizer.errors import UsageError
from optimizer.graph.schemas import attribute_defaults, attribute_types, find_schema
from optimizer.testing import parse
from tests.harness import run
from tests.optimizer.edits.test_opset import convert
from tests.passes.test_node_collection import as_array, assert_expected, with_constant_inputs
from tests.passes.test_node_collection import run as run_any_type

OPS = sorted({schema.name for schema in defs.get_all_schemas_with_history() if not schema.domain})
REVISIONS = [(op, revision) for op in OPS for revision in revisions_of(op)]
INF, LARGEST = np.inf, np.finfo(np.float32).max


def checked(model, version):
    result = convert(model, version)
    onnx.checker.check_model(result, full_check=True)
    return result


def node_of(model, op):
    [node] = [node for node in model.graph.node if node.op_type == op]
    return node


def attributes_of(model, op):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node_of(model, op).attribute}


def test_every_revision_is_either_plain_or_adapted():
    assert [each for each in REVISIONS if (each in ADAPTERS) == revisions.is_plain(*each)] == []
    assert set(ADAPTERS) <= set(REVISIONS)


def test_plain_revisions_keep_attributes_and_their_defaults():
    for op, revision in REVISIONS:
        if revisions.is_plain(op, revision) and revision > 7:
            assert attribute_types(op, revision - 1).items() <= attribute_types(op, revision).items(), op
            assert attribute_defaults(op, revision - 1).items() <= attribute_defaults(op, revision).items(), op
            assert not find_schema(op, revision).deprecated


def test_an_unknown_revision_is_refused(monkeypatch):
    monkeypatch.delitem(revisions._PLAIN, 14)
    with pytest.raises(UsageError, match=r"Relu node 'y' .* opset 14 changed that op"):
        convert(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", 13), 17)


SCALES = {"s": np.float32([1, 2]), "z": np.uint8([0, 1])}
SCATTERED = {"i": np.int64([[0, 1], [1, 0]])}


@pytest.mark.parametrize(
    ("body", "old", "new", "weights", "message"),
    [
        ("y = QuantizeLinear(x, s, z)", 13, 12, SCALES, "one scale for the whole tensor"),
        ("y = DequantizeLinear <axis = 0> (z, s, z)", 19, 10, SCALES, "one scale for the whole tensor"),
        ("y = QuantizeLinear(k, s)", 13, 19, {"k": np.int32([1]), "s": np.float32(2)}, "must have one type"),
        ('y = ScatterElements <reduction = "max"> (x, i, x)', 18, 16, SCATTERED, "max needs opset 18"),
        ('y = ScatterElements <reduction = "mean"> (x, i, x)', 29, 18, SCATTERED, "mean needs opset 29"),
        ('y = ScatterElements <reduction = "add"> (x, i, x)', 18, 13, SCATTERED, "no attribute 'reduction'"),
        ('y = ScatterND <reduction = "min"> (x, i, s)', 18, 17, SCATTERED | SCALES, "min needs opset 18"),
        (
            "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Transpose(d)",
            *(19, 23, {"s": np.float32(2), "z": np.int8(1)}, "pass --opset 20$"),
        ),
        ("y = QuantizeLinear(h, h)", 23, 21, {"h": np.float16(2)}, "divides in float32"),
        ("y = Clip(d, d, d)", 13, 11, {"d": np.float64(1)}, "on float64 only from opset 12"),
        ("y = Pow(h, x)", 13, 11, {"h": np.float16(2)}, "one type there, but are float16 and float32"),
        ("y = BatchNormalization(x, h, h, s, s)", 15, 14, SCALES | {"h": np.float16([1, 2])}, "one type"),
        ("y, m, v = BatchNormalization(x, s, s, s, s)", 9, 14, SCALES, "training mode"),
        ("y = BatchNormalization <spatial = 0> (x, s, s, s, s)", 7, 9, SCALES, "for each position"),
        ("y = Cast <to = 16> (x)", 13, 12, {}, "does not give bfloat16"),
        ("y = Cast <to = 18> (x)", 23, 24, {}, "infinity becomes NaN"),
        ("y = Erf(k)", 9, 13, {"k": np.int32([1])}, "does not take int32"),
        ("y = Max(x, s)", 8, 7, SCALES, "does not broadcast"),
        ("y = Gemm(s, x)", 29, 28, SCALES, "only matrices"),
        ("y = HammingWindow(n)", 29, 28, {"n": np.int64(4)}, "alpha is always"),
        ("y = MeanVarianceNormalization <axes = [0]> (x)", 29, 28, {}, "variance"),
        ("y = GridSample(v, v)", 20, 19, {"v": (1, 1, 1, 1, 3)}, "two spatial axes"),
        ("y = OneHot(x, n, s)", 11, 10, SCALES | {"n": np.int64(3)}, "may be negative"),
        ("y = ReduceL1 <noop_with_empty_axes = 1> (x)", 18, 17, {}, "no attribute 'noop_with_empty_axes'"),
        ("y = Slice(x, a, a, a, a)", 10, 9, {"a": np.int64([-1])}, "no steps"),
        ("y = Clip(d, d, d)", 11, 10, {"d": np.float64(0.1)}, "cannot hold 0.1"),
        ("y = Dropout(x, , t)", 12, 11, {"t": np.array(True)}, "no training mode"),
        ("d, y = Dropout(x)", 9, 13, {}, "its mask is used"),
        ("y, i = MaxPool <kernel_shape = [1]> (v)", 8, 7, {"v": (1, 1, 2)}, "no place for the output 'i'"),
        ("y = OptionalHasElement()", 18, 17, {}, "needs the input"),
        ("q = SequenceConstruct(x) y = Identity(q)", 14, 13, {}, r"does not take seq\(tensor\(float\)\)"),
        ("y = Gelu(x)", 17, 20, {}, "custom op"),
        ("y = ImageScaler(x)", 9, 13, {}, "pass --opset 9"),
        ("u = Unheard(x) y = Relu(u)", 14, 13, {}, "type of 'u' is not known"),
        ("y = Dropout(x)", 6, 7, {}, "training mode"),
        ("y = Relu(x)", 99, 23, {}, "knows up to"),
        (
            """y = If(t) <then_branch = a () => (float[2, 2] p) { p = Relu(x) },
                          else_branch = b () => (float[2] q) { q = Relu(s) }>""",
            *(11, 10, SCALES | {"t": np.array(True)}, "must give one shape"),
        ),
    ],
)
def test_what_an_opset_lacks_is_refused(body, old, new, weights, message):
    model = parse(f"g (float[2, 2] x) => (float[2, 2] y) {{ {body} }}", old, **weights)
    model.graph.output[0].ClearField("type")
    with pytest.raises(UsageError, match=message):
        convert(model, new)


@pytest.mark.parametrize(
    ("dtype", "attributes", "expected"),
    [
        (np.float32, "<max = inf>", [INF, -LARGEST, np.nan, 1]),
        (np.float32, "<min = -inf, max = 0.5>", [0.5, -INF, np.nan, 0.5]),
        (np.float16, "<min = 0.0>", [INF, 0, np.nan, 1]),
        (np.float64, "<min = 0.0>", [LARGEST, 0, np.nan, 1]),
    ],
)
def test_clip_keeps_its_bounds(dtype, attributes, expected):
    kind = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
    model = parse(f"g ({kind}[4] x) => ({kind}[4] y) {{ y = Clip {attributes} (x) }}", 10)
    result = optimize(model, opset=13, verify=False).to_proto()
    np.testing.assert_array_equal(run(result, {"x": dtype([INF, -INF, np.nan, 1])})[0], dtype(expected))


@pytest.mark.parametrize("version", [10, 11])
def test_clip_of_float16_keeps_its_default_bounds(version):
    model = parse("g (float16[2] x) => (float16[2] y) { y = Clip(x) }", 13)
    assert run(checked(model, version), {"x": np.float16([INF, -INF])})[0].tolist() == [65504, -65504]


@pytest.mark.parametrize("version", [7, 10])
@pytest.mark.parametrize("size", ["3", "n"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_gather_gets_no_negative_indices_below_opset_11(version, size, is_constant):
    feeds = {"x": np.float32([[1, 2, 3]]), "i": np.int32([-1, 0, -3, 1])}
    model = parse(f"g (float[1, {size}] x, int32[4] i) => (float[1, 4] y) {{ y = Gather <axis = -1> (x, i) }}", 13)
    if is_constant:
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop("i"), model.graph.input.pop().name))
    result = checked(model, version)
    result.graph.output.add(name=result.graph.node[-1].input[1])
    y, indices = run(result, feeds)
    assert (y.tolist(), indices.tolist()) == ([[3, 1, 1, 2]], [2, 0, 0, 1])


def test_negative_axes_are_counted_from_the_front_below_opset_11():
    text = """g (float[2, 3] x) => (float[3, 1] y) {
        s = Slice(x, zero, one, back)
        y = Scan <num_scan_inputs = 1, scan_input_axes = [-1], scan_output_axes = [-2],
                  body = b (float[1] v) => (float[1] w) { w = Concat <axis = -1> (v) }> (s)
    }"""
    result = checked(parse(text, 13, zero=np.int64([0]), one=np.int64([1]), back=np.int64([-2])), 10)
    scan = attributes_of(result, "Scan")
    assert (scan["scan_input_axes"], scan["scan_output_axes"], scan["body"].node[0].attribute[0].i) == ([1], [0], 0)
    assert numpy_helper.to_array(attributes_of(result, "Constant")["value"]).tolist() == [0]
    assert run(result, {"x": np.float32([[1, 2, 3], [4, 5, 6]])})[0].tolist() == [[1], [2], [3]]


def test_ceil_mode_adds_no_window_below_opset_22():
    body = "y = MaxPool <kernel_shape = [1, 2], strides = [2, 3], ceil_mode = 1> (x)"
    model = parse(f"g (float[1, 1, 4, w] x) => (float[1, 1, 2, ?] y) {{ {body} }}", 22)
    result = checked(model, 19)  # onnx's inference at that opset would count three rows
    for width in range(2, 8):
        feeds = {"x": -np.arange(4 * width, dtype=np.float32).reshape(1, 1, 4, width)}
        np.testing.assert_array_equal(run(result, feeds)[0], run(model, feeds)[0], strict=True)


def test_conv_transpose_spells_out_its_padding_below_opset_11():
    body = 'y = ConvTranspose <strides = [2], auto_pad = "SAME_UPPER"> (x, w)'
    result = checked(parse(f"g (float[1, 1, n] x) => (float[1, 1, ?] y) {{ {body} }}", 11, w=(1, 1, 3)), 10)
    assert attributes_of(result, "ConvTranspose") == {"kernel_shape": [3], "strides": [2], "pads": [0, 1]}


def test_a_hamming_window_keeps_its_coefficients():
    model = parse("g (int64 n) => (float[?] y) { y = HammingWindow(n) }", 17)
    feeds = {"n": np.array(5)}
    np.testing.assert_allclose(ReferenceEvaluator(checked(model, 29)).run(None, feeds), run(model, feeds), 1e-5)


@pytest.mark.parametrize(("old", "new", "length", "seen"), [(24, 23, 2, 2), (23, 24, 1, 3)])
def test_a_short_attention_mask_keeps_its_meaning(old, new, length, seen):
    text = f"g (float[1, 1, 3, 1] v, float[3, {length}] m) => (float[1, 1, 3, 1] y) {{ y = Attention(q, q, v, m) }}"
    result = checked(parse(text, old, q=np.zeros((1, 1, 3, 1), np.float32)), new)
    v = np.float32([1, 2, 6])
    [y] = run(result, {"v": v.reshape(1, 1, 3, 1), "m": np.zeros((3, length), np.float32)})
    np.testing.assert_allclose(y, v[:seen].mean(), 1e-6)


def test_a_softmax_over_several_axes_still_takes_an_empty_tensor():
    model = parse("g (float[2, n, 2, 3] x) => (float[2, n, 2, 3] y) { y = Softmax <axis = 2> (x) }", 11)
    assert run(checked(model, 13), {"x": np.zeros((2, 0, 2, 3), np.float32)})[0].shape == (2, 0, 2, 3)


@pytest.mark.parametrize("version", [13, 14])
@pytest.mark.parametrize("node", ["Softmax(x)", "LogSoftmax <axis = 0> (x)", "Hardmax(x)"])
def test_a_softmax_over_dynamic_axes_takes_a_zero_in_any_of_them(node, version):
    model = parse(f"g (float[n, h, w] x) => (float[n, h, w] y) {{ y = {node} }}", 11)
    result = optimize(model, opset=version, verify=False).to_proto()
    for shape in product((0, 3), (0, 1, 2), (0, 4)):
        feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        np.testing.assert_allclose(run(result, feeds)[0], run(model, feeds)[0], 1e-6, strict=True)


def test_quantizing_float16_keeps_its_levels():
    model = parse("g (float16[64] x) => (uint8[64] y) { y = QuantizeLinear(x, s) }", 19, s=np.float16(0.3))
    x = np.arange(49, 51, 1 / 32).astype(np.float16)
    levels = np.rint(x.astype(np.float32) / np.float16(0.3))
    assert (levels != np.rint(x / np.float16(0.3))).any()
    raised = checked(model, 23)
    for each in (model, raised, checked(raised, 21)):
        np.testing.assert_array_equal(run(each, {"x": x})[0], levels)


def test_group_normalization_keeps_double_precision():
    text = "g (double[1, 2, 2] x) => (double[1, 2, 2] y) { y = GroupNormalization <num_groups = 1> (x, s, s) }"
    result = convert(parse(text, 18, s=np.float64([1])), 21)
    assert attributes_of(result, "GroupNormalization")["stash_type"] == onnx.TensorProto.DOUBLE


@pytest.mark.parametrize("version", [7, 13])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Add <broadcast = 1, axis = 1> (x, w)", lambda x: x + np.float32([[2], [3]])),
        ("y = Mul <broadcast = 1> (x, w)", lambda x: x * np.float32([2, 3])),
        ("y = PRelu(x, w)", lambda x: np.where(x < 0, x * np.float32([[2], [3]]), x)),
        ("y = Reshape <shape = [1, 2, 2], consumed_inputs = [0]> (x)", lambda x: x),
    ],
)
def test_opsets_before_7(body, expected, version):
    model = parse(f"g (float[1, 2, 2] x) => (float[1, 2, 2] y) {{ {body} }}", 4, w=np.float32([2, 3]))
    x = np.float32([[[-1, -2], [-3, 4]]])
    np.testing.assert_array_equal(run(checked(model, version), {"x": x})[0], expected(x))


FUNCTIONS = """
    <ir_version: 10, opset_import: ["": 13, "local": 1]>
    g (float[1, 2, 1] x) => (float[1, 2, 1] y) {{ y = local.outer(x) }}
    <domain: "local", opset_import: ["": 13, "local": 1]>
    outer <absent, slope: float = 0.5> (v) => (w) {{
        u = LeakyRelu <alpha: float = @slope> (v)
        w = local.inner <slope: float = @absent> (u)
    }}
    <domain: "local", opset_import: ["": {opset}]>
    inner <slope: float = 0.25> (v) => (w) {{ w = {body} }}
"""


def test_functions_keep_the_defaults_of_their_attributes():
    result = checked(parse(FUNCTIONS.format(opset=13, body="LeakyRelu <alpha: float = @slope> (v)")), 17)
    assert run(result, {"x": np.float32([[[-8], [1]]])})[0].ravel().tolist() == [-1, 1]


def test_a_function_whose_op_means_something_else_in_the_model_is_refused():
    with pytest.raises(UsageError, match="'inner' has Softmax of opset 11"):
        convert(parse(FUNCTIONS.format(opset=11, body="Softmax(v)")), 17)


def test_node_cases_give_their_outputs_on_each_side_of_a_revision():
    """Each is converted to the oldest opset that takes it, and from there to every later revision of its op."""
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if len(case.model.graph.node) == 1]
    compared = 0
    for case in cases:
        op = case.model.graph.node[0].op_type
        inputs, outputs = case.data_sets[0]
        feeds = {info.name: as_array(item) for info, item in zip(case.model.graph.input, inputs, strict=False)}
        versions = sorted(
            {each for r in revisions_of(op) if (op, r) in ADAPTERS for each in (r - 1, r) if 7 < each < 29}
        )
        if not versions or not passes_in_onnxruntime(case, feeds):
            continue
        model, feeds = with_constant_inputs(case.model, feeds)
        oldest = None
        for version in versions:
            try:
                result = checked(oldest or model, version)
            except UsageError:
                continue
            oldest = oldest or result
            assert_expected(outputs, run_any_type(result, feeds), case)
            compared += 1
    assert compared > 1200


def passes_in_onnxruntime(case, feeds):
    try:
        assert_expected(case.data_sets[0][1], run_any_type(case.model, feeds), case)
    except Exception:  # onnxruntime's errors have no common base
        return False
    return True
