"""An edit of the input shapes is held against the model that was given."""

import numpy as np
import onnx
import pytest

from optimizer import UsageError, compare, inspect, optimize, plan
from optimizer.errors import InconclusiveError
from optimizer.testing import parse
from tests.harness import run

CONSTANTS = {
    "w": (4, 4),
    "k": (2, 1, 3, 3),
    "W": (1, 12, 4),
    "R": (1, 12, 3),
    "state": np.zeros((1, 1, 3), np.float32),
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "two": np.int64([2]),
    "last": np.int64([-1]),
    "row": np.int64([1, -1]),
    "two_rows": np.int64([2, -1]),
    "rows": np.int64([-1, 4]),
    "steps": np.int64([-1, 1, 4]),
    "first": np.int64(0),
    "many": np.int64([16]),
    "far": np.float32(1e6),
}
LSTM = "LSTM <hidden_size = 3>"
FOLDED = "m = MatMul(x, w) r = Reshape(m, row) y = Softmax <axis = 1> (r)"
DETECTOR = """n = NonMaxSuppression(x, s, two)
    places = Gather <axis = 1> (n, picks) found = GatherND(x, places)"""


def graph(inputs, outputs, body, **weights):
    used = {
        name: each
        for name, each in CONSTANTS.items()
        if name in body.replace(",", " ").replace(")", " ").replace("(", " ").split()
    }
    header = '<ir_version: 10, opset_import: ["": 17, "ai.onnx.ml": 3, "custom": 1]>'
    return parse(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}", **used, **weights)


def shapes_of(model):
    ports = (*model.graph.input, *model.graph.output)
    return {i.name: [dim.dim_param or dim.dim_value or None for dim in i.type.tensor_type.shape.dim] for i in ports}


def message(model, shapes, **settings):
    return optimize(model, input_shapes=shapes, **settings).report["verification"]["message"]


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("shape", ["batch,4", "?,4", "2,4"])
def test_samples_that_a_reshape_folds_together_are_refused(shape, verify, tmp_path):
    model = graph("float[1,4] x", "float[1,4] y", FOLDED)
    with pytest.raises(UsageError, match=r"output 'y' .* Reshape node 'r' .* Softmax node 'y'"):
        optimize(model, input_shapes=shape, verify=verify, output=tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("inputs", "outputs", "body", "shapes", "cause"),
    [
        ("float[1,4] x", "float[1,4] y", "y = Reshape(x, row)", "n,4", "Reshape node 'y'"),
        ("float[1,4] x", "float[4] y", "y = Gather(x, first)", "n,4", "Gather node 'y' keeps only some"),
        ("float[1,4] x", "float y", "y = ReduceMean <keepdims = 0> (x)", "n,4", "ReduceMean node 'y'"),
        ("float[1,4] x", "float[1,4] y", "m = ReduceMax(x) y = Div(x, m)", "3,4", "ReduceMax node 'm'"),
        ("float[1,4] x", "float[1,4] y", "m = ReduceL2(x) d = Max(m, far) y = Div(x, d)", "n,4", "ReduceL2 node 'm'"),
        (
            *("float[1,4] x", "float[1,4] y"),
            *('m = Einsum <equation = "ab->"> (x) d = Max(m, far) y = Div(x, d)', "n,4", "Einsum node 'm'"),
        ),
        (
            *("float[1,4] x", "float[1,4] y"),
            "n = IsNaN(x) i = Cast <to = 7> (n) s = ReduceSum(i) b = Cast <to = 9> (s) y = Where(b, far, x)",
            *("n,4", "ReduceSum node 's'"),
        ),
        ("float[1,4] x", "float[1,4] y", "y = Slice(x, zero, many)", "n,4", "Slice node 'y' keeps only some"),
        ("float[1,4] x", "uint8[1,4] y", "y, s, z = DynamicQuantizeLinear(x)", "n,4", "DynamicQuantizeLinear"),
        ("float[2,4] x", "float[2,4] y", "r = Reshape(x, two_rows) y = Softmax(r)", "4,4", "groups of 2: .* 'r'"),
        ("float[2,4] x", "float[2,4] y", "y = Softmax <axis = 0> (x)", "batch,4", "Softmax node 'y'"),
        ("float[1,4] x", "float[1,1,1,3] y", f"r = Reshape(x, steps) y = {LSTM}(r, W, R)", "n,4", "LSTM node 'y'"),
        ("float[5,1,4] x", "float[5,1,1,3] y", f"y = {LSTM}(x, W, R, , , state)", "5,2,4", "batches of its input"),
        ("float[5,1,4] x", "float[5,1,1,3] y", f"y = {LSTM}(x, W, R, , , state)", "t,?,4", "axis 1 of 'x' cannot"),
        (
            *("float[5,1,4] x", "float[1,3] y"),
            *(f"o, h = {LSTM}(x, W, R) r = Reshape(h, row) y = Softmax(r)", "5,2,4", "axis 1 of 'x'.* 'r'"),
        ),
    ],
)
def test_what_shapes_show_is_refused(inputs, outputs, body, shapes, cause, verify):
    with pytest.raises(UsageError, match=cause):
        optimize(graph(inputs, outputs, body), input_shapes=shapes, verify=verify)


@pytest.mark.parametrize(
    ("inputs", "outputs", "body", "shapes", "cause"),
    [
        ("float[1,1,4] x", "int64[1,1,2] y", "p, y = MaxPool <kernel_shape = [3]> (x)", "n,1,4", "MaxPool node"),
        ("float[1,4] x", "float[1,4] y", "f = Slice(x, zero, one) y = Add(x, f)", "n,4", "Slice node 'f'"),
        ("float[1,4] x", "float[1,4] y", "t = Transpose(x) r = Reshape(t, rows) y = Relu(r)", "n,4", "node 'r'"),
        ("float[1,4] x", "float[1,4] y", "n = Size(x) f = Cast <to = 1> (n) y = Div(x, f)", "n,4", "Div node 'y'"),
        (
            "float[1,4] x",
            "int64[1] y",
            "t = Transpose(x) r = Reshape(t, rows) y = ArgMax <axis = 1, keepdims = 0> (r)",
            "n,4",
            "node 'r'",
        ),
        ("float[5,1,4] x", "float[5,4] y", "r = Reshape(x, rows) y = CumSum(r, first)", "5,2,4", "CumSum node 'y'"),
        ("float[1,4] x, float[1,4] z", "float[1,8] y", "y = Concat <axis = 1> (x, z)", "x:n,4", "cannot"),
        ("float[1,4] x", "float[1,4] y", "y = Gather <axis = 1> (x, i)", "1,2", "cannot run at the input shapes"),
        ("float[1,n] x", "float[1,4] y", "y = Gather <axis = 1> (x, i)", "1,2", "cannot run at the input shapes"),
    ],
)
def test_what_runs_show_is_refused(inputs, outputs, body, shapes, cause):
    with pytest.raises(UsageError, match=cause):
        optimize(graph(inputs, outputs, body, i=np.int64([0, 1, 2, 3])), input_shapes=shapes)


@pytest.mark.parametrize(
    ("inputs", "outputs", "body", "shapes"),
    [
        ("float[1,4] x", "float[1,4] y", "r = Reshape(x, row) s = Tanh(r) y = Reshape(s, rows)", "n,4"),
        ("float[1,4] x", "float[4,1] y", "y = Transpose(x)", "n,4"),
        ("float[1,4] x", "float[4] y", "y = Reshape(x, last)", "n,4"),
        ("float[1,4] x", "float[4] y", "y = Squeeze(x)", "3,4"),
        ("float[1,4] x", "int64[1,1] y, int64[2] n", "y = ArgMax <axis = 1> (x) n = Shape(x)", "n,4"),
        ("float[1,4] x, float[4,4] v", "float[1,4] y, float[4,4] u", "y = MatMul(x, v) u = Neg(v)", "x:n,4"),
        ("float[1,4] x, float[n,4] z", "float[1,4] y", "y = Add(x, z)", ["x:3,4", "z:3,4"]),
        ("float[1,4] x, float[1,4] z", "float[1,8] y", "y = Concat <axis = 1> (x, z)", ["x:a,4", "z:b,4"]),
        ("float[1,4] x, float[1,4] z", "float[1,1] y", "y = Gemm <transB = 1> (x, z)", ["x:a,4", "z:b,4"]),
        ("float[2,4] x", "float[2,4] y", "y = Softmax(x)", "3,4"),
        ("float[2,4] x", "float[2,4] y", "y = Softmax(x)", "1,4"),
        ("float[1,4] x", "float[1,4] y", "r = RandomNormalLike(x) y = Add(x, r)", "n,4"),
        ("float[1,4] x", "float[1,4] y", "a = Abs(x) n = Neg(a) y = Relu(n)", "n,4"),
        (
            "float[1,4] x",
            "seq(map(int64, float)) y",
            "y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1, 2, 3]> (x)",
            "n,4",
        ),
        ("float[5,1,4] x", "float[5,3] y", f"o = {LSTM}(x, W, R) y = Reshape(o, threes)", "7,2,4"),
        (
            "float[5,1,4] x, float[1,1,3] h",
            "float[5,1,1,3] y, float[1,1,3] g",
            f"y, g = {LSTM}(x, W, R, , , h)",
            ["x:5,2,4", "h:1,2,3"],
        ),
        (
            "float[1,5,4] x, float[1,1,3] h",
            "float[1,1,3] g",
            f"t = Transpose <perm = [1, 0, 2]> (x) y, g = {LSTM}(t, W, R, , , h)",
            ["x:2,7,4", "h:1,2,3"],
        ),
        ("float[1,6,4] x, float[1,1,6] s", "int64[?,3] n, float[?,4] found", DETECTOR, ["x:b,6,4", "s:b,1,6"]),
    ],
)
def test_batches_that_keep_their_samples_apart_pass(inputs, outputs, body, shapes):
    model = graph(inputs, outputs, body, picks=np.int64([0, 2]), threes=np.int64([-1, 3]))
    assert "equals the original's samples" in message(model, shapes)
    optimize(model, input_shapes=shapes, verify=False)


def test_a_new_batch_gives_the_samples_of_the_original():
    model = graph("float[1,1,5,5] x", "float[1,18] y", "c = Conv(x, k) f = Flatten(c) y = Softmax(f)")
    result = optimize(model, input_shapes="batch,1,5,5").to_proto()
    x = np.random.default_rng(0).standard_normal((4, 1, 5, 5)).astype(np.float32)
    expected = np.concatenate([run(model, {"x": sample[None]})[0] for sample in x])
    np.testing.assert_allclose(run(result, {"x": x})[0], expected, rtol=1e-4)
    assert shapes_of(result)["y"] == ["batch", 18]


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("inputs", "outputs", "body", "shapes", "declared"),
    [
        ("float[1,1,5,5] x", "float[1,18] y", "c = Conv(x, k) r = Reshape(c, row) y = Softmax(r)", "1,1,6,7", [1, 40]),
        ("float[1,1,5,5] x", "float[1,2,3,3] y", "y = Conv(x, k)", "1,1,h,w", [1, 2, None, None]),
        ("float[5,1,4] x", "float[5,1,1,3] y", f"y = {LSTM}(x, W, R, , , state)", "9,1,4", [9, 1, 1, 3]),
        ("float[1,1,4] x", "float[1,1,1,3] y", f"y = {LSTM}(x, W, R)", "n,1,4", ["n", 1, 1, 3]),
        ("float[6,4] x", "float[6,4] y", "y = Softmax <axis = 0> (x)", "n,4", ["n", 4]),
        ("float[6,4] x", "float[1,4] y", "y = ReduceMax <axes = [0]> (x)", "9,4", [1, 4]),
        ("float[6,4] x", "float[6,4] y", "y = CumSum(x, first)", "?,4", [None, 4]),
        ("float[1,4] x", "float[1,4] y", "y = CumSum(x, first)", "length,4", ["length", 4]),
        ("float[2,1,4] x", "float[2,1,4] y", "y = Softmax <axis = 1> (x)", "2,5,4", [2, 5, 4]),
    ],
)
def test_other_axes_need_only_run_and_be_declared_rightly(inputs, outputs, body, shapes, declared, verify):
    result = optimize(graph(inputs, outputs, body), input_shapes=shapes, verify=verify).to_proto()
    onnx.checker.check_model(result, full_check=True)
    assert shapes_of(result)["y"] == declared


def test_a_leading_axis_that_is_no_batch_can_be_named_and_fixed():
    model = graph("float[1,4] x", "float[1,4] y", "y = CumSum(x, first)")
    assert shapes_of(optimize(model, input_shapes="length,4", dims="length=3").to_proto())["y"] == [3, 4]


def test_an_axis_that_runs_at_one_size_only_is_not_freed():
    body = "m = ArgMax(x) c = Mul(m, zero) d = ReduceSum <keepdims = 0> (c) s = Add(d, sizes) y = Reshape(x, s)"
    model = graph("float[1,4] x", "float[1,4] y", body, sizes=np.int64([1, 4]))
    with pytest.raises(UsageError, match="axis 1 of 'x' cannot be made dynamic"):
        optimize(model, input_shapes="1,n")


@pytest.mark.parametrize(
    ("body", "shapes", "cause"),
    [
        ("y = custom.Op(x)", "n,4", "--custom-op-library"),
        ("y = custom.Op(x)", "1,8", "--custom-op-library"),
        ("n = RandomNormalLike(x) y = Trilu(n, first)", "n,4", "is random"),
        ("z = Sub(x, x) y = Trilu(z, first)", "n,4", "is the same for all"),
    ],
)
def test_what_cannot_be_established_is_inconclusive(body, shapes, cause):
    with pytest.raises(InconclusiveError, match=cause):
        optimize(graph("float[1,4] x", "float[1,4] y", body), input_shapes=shapes)


def test_given_samples_settle_an_output_that_noise_leaves_flat():
    body = 'e = Exp(x) t = Mul(e, tiny) f = Floor(t) y = Einsum <equation = "ab->ab"> (f)'
    model = graph("float[1,4] x", "float[1,4] y", body, tiny=np.float32(1e-30))
    samples = [{"x": np.float32([[70, 71, 72, 73]]) + shift} for shift in (0, 1)]
    with pytest.raises(InconclusiveError, match="--input-data"):
        optimize(model, input_shapes="n,4")
    assert "equals the original's samples" in message(model, "n,4", input_data=samples)


def test_a_model_that_amplifies_rounding_passes_if_no_node_can_mix_its_samples():
    body = "m = MatMul(x, deep) s = Mul(m, large) y = Sin(s)"
    model = graph("float[1,999] x", "float[1,33] y", body, deep=(999, 33), large=np.float32(1e5))
    assert "equals the original's samples" in message(model, "n,999", passes=[])


def test_a_size_that_only_rounds_or_broadcasts_to_the_old_one_frees_no_axis():
    body = "p = MaxPool <kernel_shape = [1], strides = [2]> (x) y = Add(p, table)"
    for model in (
        graph("float[1,1,100] x", "float[1,1,50] y", body, table=(50,)),
        graph("float[1,1,2] x", "float[1,1,2] y", "y = Add(x, table)", table=(2,)),
    ):
        with pytest.raises(UsageError, match="cannot be made dynamic"):
            optimize(model, input_shapes="1,1,n")


def test_a_model_with_a_loop_gets_a_new_batch():
    body = """y = Loop(trips, , x) <body = b (int64 i, bool go, float[1,4] s) => (bool again, float[1,4] t) {
        again = Identity(go) t = Sin(s) }>"""
    model = graph("float[1,4] x", "float[1,4] y", body, trips=np.int64(9))
    assert "equals the original's samples" in message(model, "3,4", passes=[])


def test_an_op_without_a_kernel_is_computed_in_another_way():
    model = graph("double[1,1,5,5] x", "double[1,2,3,3] y", "y = Conv(x, d)", d=np.arange(18.0).reshape(2, 1, 3, 3))
    assert "equals the original's samples" in message(model, "n,1,5,5")


def test_every_command_refuses():
    model = graph("float[1,4] x", "float[1,4] y", FOLDED)
    for command in (plan, inspect, lambda each, **settings: compare(each, each, **settings)):
        with pytest.raises(UsageError, match="Reshape node 'r'"):
            command(model, input_shapes="2,4")


def test_a_name_on_an_output_is_not_taken_for_its_size():
    model = graph("float[n] x", "int64[1,n] y", "r = Relu(x) y = NonZero(r)")
    assert shapes_of(optimize(model, dims="n=3").to_proto())["y"] == [1, "n"]


def test_the_tensors_in_a_sequence_get_no_stale_size():
    model = graph("float[1,4] x", "seq(float[1,4]) y", "n = Neg(x) y = SequenceConstruct(x, n)")
    [output] = optimize(model, input_shapes="3,4").to_proto().graph.output
    assert not output.type.sequence_type.elem_type.tensor_type.shape.dim[0].HasField("dim_value")


FLATTENED = "r = Reshape(x, rows) y = MatMul(r, w)"


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("shape", ["1,1,4,4", "1,1,h,w", "batch,1,2,4"])
def test_an_image_size_that_a_reshape_turns_into_more_samples_is_refused(shape, verify):
    with pytest.raises(UsageError, match=r"Reshape node 'r' .* output 'y' no longer has one row for each sample"):
        optimize(graph("float[1,1,2,2] x", "float[1,4] y", FLATTENED), input_shapes=shape, verify=verify)


@pytest.mark.parametrize(
    ("old", "settings", "rows"),
    [
        ("1,1,4", {"input_shapes": "1,5,4"}, 5),
        ("1,3,4", {"input_shapes": "1,5,4"}, 5),
        ("1,2,2", {"input_shapes": "1,1,4"}, 1),
        ("1,2,2", {"input_shapes": "length,4,4", "dims": {"length": 1}}, 4),
    ],
)
def test_rows_that_are_no_samples_may_multiply(old, settings, rows):
    result = optimize(graph(f"float[{old}] x", "float[?,4] y", FLATTENED), **settings).to_proto()
    [y] = run(result, {"x": np.ones(shapes_of(result)["x"], np.float32)})
    assert y.shape == (rows, 4)
