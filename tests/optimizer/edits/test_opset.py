import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from optimizer import optimize
from optimizer.edits.opset import convert_opset
from optimizer.errors import UsageError
from optimizer.io.layout import to_model_proto
from optimizer.io.load import load
from optimizer.runtime.onnxruntime.kernels import require_kernel_at
from optimizer.testing import assert_equivalent, interface, parse
from tests.passes.simplify.recognize.spelling import spell


def convert(model, version):
    skeleton = load(model).skeleton
    untouched = skeleton.proto.SerializeToString()
    result = to_model_proto(convert_opset(skeleton, version, require_kernel_at))
    assert skeleton.proto.SerializeToString() == untouched
    return result


def check(model, version):
    result = convert(model, version)
    onnx.checker.check_model(result, full_check=True)
    assert [entry.version for entry in result.opset_import if not entry.domain] == [version]
    assert interface(result) == interface(model)
    assert_equivalent(model, result)
    return result


def single(body, opset, rank=4, **weights):
    return parse(f"g (float[n, 4, 6, 6] x) => (float[{', '.join('?' * rank)}] y) {{ {body} }}", opset, **weights)


def scales(*spatial):
    return {"s": np.float32([1, 1, *spatial])}


@pytest.mark.parametrize(
    ("body", "old", "new", "weights"),
    [
        ("y = Softmax(x)", 11, 13, {}),
        ("y = LogSoftmax <axis = 2> (x)", 9, 23, {}),
        ("y = Hardmax <axis = 0> (x)", 11, 17, {}),
        ("y = Softmax <axis = 3> (x)", 11, 23, {}),
        ("y = Softmax(x)", 13, 9, {}),
        ("y = Resize(x, s)", 10, 11, scales(1.7, 2.5)),
        ("y = Resize(x, s)", 10, 19, scales(0.7, 0.4)),
        ('y = Resize <mode = "linear"> (x, s)', 10, 13, scales(2, 0.6)),
        ('y = Upsample <mode = "linear"> (x, s)', 9, 23, scales(2, 3)),
        ("y = Upsample <scales = [1.0, 1.0, 1.5, 2.0]> (x)", 7, 13, {}),
        ("y = Resize(x, e, e, s)", 11, 18, {"e": np.float32([]), "s": np.int64([1, 4, 9, 9])}),
        ("y = Resize(x, , s)", 18, 11, scales(2, 2)),
        ("a, b = Split <axis = 1> (x) y = Sub(a, b)", 11, 18, {}),
        ("a, b = Split <axis = -3, num_outputs = 2> (x) y = Sub(a, b)", 18, 10, {}),
        ("a, b = Split <axis = 1, split = [1, 3]> (x) y = Sub(a, b)", 11, 23, {}),
        ("y = Pad <pads = [0, 0, 1, 2, 0, 0, 3, 4], value = 1.5> (x)", 9, 23, {}),
        ("y = Clip <max = 0.5> (x)", 9, 23, {}),
        ("r = ReduceMean <axes = [1], keepdims = 0> (x) y = Unsqueeze <axes = [0]> (r)", 11, 23, {}),
        ("r = ReduceSum <keepdims = 0> (x, a) y = Unsqueeze(r, a)", 18, 9, {"a": np.int64([-2])}),
        ("y = Slice <starts = [1], ends = [3], axes = [2]> (x)", 9, 13, {}),
        ("y = GroupNormalization <num_groups = 2> (x, w, b)", 18, 21, {"w": (2,), "b": (2,)}),
        ('y = GridSample <mode = "bicubic"> (c, w)', 16, 20, {"c": (1, 1, 4, 4), "w": (1, 2, 2, 2)}),
        ("y = RoiAlign(x, r, i)", 10, 16, {"r": np.float32([[0, 1, 3, 4]]), "i": np.int64([0])}),
        ("y = Reshape <allowzero = 0> (x, s)", 17, 13, {"s": np.int64([0, 6, 6, 4])}),
    ],
)
def test_ops_that_changed(body, old, new, weights):
    check(single(body, old, **weights), new)


def test_subgraphs_and_functions():
    model = parse("""
        <ir_version: 8, opset_import: ["": 11, "local": 1]>
        g (float[n, 3, 4] x, bool c) => (float[n, 3, 4] y) {
            y = If(c) <
                then_branch = a () => (float[n, 3, 4] t) { t = Softmax(x) },
                else_branch = b () => (float[n, 3, 4] e) { e = local.centre <axes = [1]> (x) }
            >
        }
        <domain: "local", opset_import: ["": 11]>
        centre <axes> (v) => (w) { m = ReduceMean <axes: ints = @axes> (v) w = Sub(v, m) }
    """)
    result = check(model, 23)
    x = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)
    assert_equivalent(model, result, [{"x": x, "c": np.array(taken)} for taken in (True, False)])


def test_everything_else_is_kept():
    model = parse(
        """<ir_version: 7, opset_import: ["": 11, "custom": 2], producer_name: "maker", metadata_props: ["a": "b"]>
        g (float[n, 2048] x, float[1] unused) => (float[n, 1, 2048] y) <float[n, 2048] m> {
            m = custom.Mix <level = 3> (x, w, sparse)
            [named] y = Unsqueeze <axes = [1]> (m)
        }""",
        w=(2048,),
    )
    values, indices = numpy_helper.from_array(np.float32([1]), "sparse"), numpy_helper.from_array(np.int64([2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    model.graph.node[1].doc_string = "opt-mark/1 kept"
    result = convert(model, 18)
    assert result.ir_version == 8
    assert result.graph.node[0] == model.graph.node[0]
    assert (result.graph.node[-1].name, result.graph.node[-1].doc_string) == ("named", "opt-mark/1 kept")
    for each in (model, result):
        each.graph.ClearField("node")
    result.ir_version, result.opset_import[0].version = 7, 11
    assert result == model


def test_only_made_up_names_of_inner_sizes_are_dropped():
    text = "g (float[unk__1, s] x) => (float[unk__1, s] y) <float[unk__1, unk__2] r> { r = Relu(x) y = Neg(r) }"
    [info] = convert(parse(text, 11), 13).graph.value_info
    assert [dim.dim_param for dim in info.type.tensor_type.shape.dim] == ["unk__1", ""]


def test_initializers_of_ir_version_3_stay_constants():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", 7, ir_version=3, w=(2,))
    assert check(model, 8).ir_version == 3
    assert [info.name for info in check(model, 13).graph.input] == ["x"]


@pytest.mark.parametrize(
    ("body", "old", "new", "message"),
    [
        ("y = Relu(x)", 13, 6, "choose one from 7"),
        ("y = Relu(x)", 13, 999, "choose one from 7"),
        ("y = Gelu(x)", 20, 17, "Gelu node 'y' from opset 20 to 17: that opset has no such op"),
        ("y = RandomNormalLike(x)", 15, 23, "RandomNormalLike .* pass --opset 21$"),
        ("y = Swish(x)", 24, 25, "Swish .* pass --opset 24$"),
        ("y = Softmax <axis = 1> (x)", 13, 11, "single axis"),
        ("y = Mod(x, x)", 28, 23, "only integers"),
        ("s = Shape <start = 1> (x) y = Expand(x, s)", 15, 13, "no attribute 'start'"),
        ("i = Cast <to = 6> (x) r = Relu(i) y = Cast <to = 1> (r)", 14, 13, "Relu .* does not take int32"),
        ("a = Shape(x) y = ReduceMax(x, a)", 18, 17, "ReduceMax .* 'a' is not constant"),
    ],
)
def test_failures_name_the_op(body, old, new, message):
    with pytest.raises(UsageError, match=message):
        convert(single(body, old), new)


def test_a_converted_model_gets_the_newer_ops_and_verifies():
    program = "y = Softmax(x @ Transpose(x, perm=[0, 2, 1]) * 0.1, axis=2) @ x"
    result = optimize(spell(program, 11, x=["n", "s", 8]), opset=23)
    assert [node.op_type for node in result.to_proto().graph.node] == ["Attention"]
    assert result.report["verification"]["verdict"] == "passed"
