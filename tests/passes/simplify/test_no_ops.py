import numpy as np
import pytest
from onnx import TensorProto, helper

from optimizer.testing import check, check_refused, parse
from tests.passes.simplify.cases import OPSETS, call, graph

PASS = "remove-no-ops"
X = "float[N,1,1,4] x"
END = 2**63 - 1


@pytest.mark.parametrize(
    "body",
    [
        "t = Identity(x)",
        "t = Dropout(x)",
        "t, mask = Dropout(x, 0.5)",
        "t = Cast<to=1>(x)",
        "t = CastLike(x, 1.0)",
        "t = Reshape(x, [0,1,1,4])",
        "t = Expand(x, [1,4])",
        "t = Tile(x, [1,1,1,1])",
        "t = Transpose<perm=[0,1,2,3]>(x)",
        "t = Transpose<perm=[0,2,1,3]>(x)",
        't = Pad<mode="edge">(x, [0,0,0,0,0,0,0,0])',
        f"t = Slice(x, [0,-9], [{END},4], [0,-1])",
        "t = Gather<axis=-1>(x, [0,1,2,-1])",
        "t = Concat<axis=0>(x)",
        "t = Sum(x)",
        "t = Split(x)",
        "t = Add(0.0, x)",
        "t = Sub(x, [0.0,0.0,0.0,0.0])",
        "t = Mul(x, 1.0)",
        "t = Div(x, 1.0)",
        "t = Pow(x, 1)",
        "t = Max(-inf, x)",
        "t = Min(x, x)",
        "s = Shape(x) z = ConstantOfShape(s) t = Add(x, z)",
        "n = Neg(x) t = Neg(n)",
        "c = Less(x, 0.0) t = Where(c, x, x)",
        "t = Where(yes, x, 3.0)",
        "t = Clip(x, -inf, inf)",
        "t = ReduceMean<axes=[1,-2]>(x)",
        "t = ReduceSum<noop_with_empty_axes=1, keepdims=0>(x)",
        "t = Resize(x, , [1.0,1.0,1.0,1.0])",
        "s = Shape(x) t = Resize(x, , , s)",
        "t = AveragePool<kernel_shape=[1,1]>(x)",
        "e = Slice(x, [0], [0], [3]) t = Concat<axis=3>(x, e)",
    ],
)
def test_no_ops_go(body):
    model = graph(X, body + " y = Relu(t)", yes=np.array(True))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * 4))
    check(model, PASS, ["Relu"])


@pytest.mark.parametrize("opset", OPSETS)
def test_operands_in_either_form(opset):
    pad, cut = call("Pad", "x", opset, pads=[0] * 8), call("Slice", "p", opset, starts=[0], ends=[END], axes=[0])
    check(graph(X, f"p = {pad} s = {cut} d = Dropout(s) r = Relu(d) y = Relu(r)", opset=opset), PASS, ["Relu"])


@pytest.mark.parametrize("inputs", ["float x", "double[0,3] x", "float16[N] x", "int32[2] x"])
def test_scalars_empty_tensors_and_other_types(inputs):
    one = np.ones((), {"float": "f", "double": "d", "float16": "e", "int32": "i"}[inputs.split("[")[0].split()[0]])
    check(graph(inputs, "a = Mul(x, one) y = Abs(a)", one=one), PASS)


def test_a_vector_has_only_one_shape():
    model = graph("float[3] x, int64[1] s", "r = Reshape(x, s) y = Relu(x) z = Add(r, y)", "y")
    model.graph.output.append(helper.make_tensor_value_info("z", TensorProto.FLOAT, [3]))
    check(model, PASS, ["Relu", "Add"], feeds={"x": np.ones(3, "f"), "s": np.array([-1])})


def test_integer_clip_without_effect():
    check(graph("uint8[3] x", "c = Clip(x, low) y = Abs(c)", low=np.uint8(0)), PASS, ["Abs"])


def test_an_output_keeps_its_name():
    check(graph(X, "y = Mul(x, 1.0)"), PASS, ["Identity"])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Add(x, 1e-9)", None),
        ("y = Sub(0.0, x)", None),
        ("y = Div(1.0, x)", None),
        ("y = Mul(x, wide)", "may widen"),
        ("y = Mul(x, deep)", "may widen"),
        ("y = Where(yes, x, wide)", "may widen"),
        ("y = Dropout(x, 0.5, yes)", "training"),
        ("t, m = Dropout(x) y = Where(m, t, 1.0)", "mask"),
        ("y = Slice(x, [0], [512], [0])", None),
        (f"y = Slice(x, [-1], [{-END}], [3], [-1])", None),
        ("y = Gather<axis=3>(x, [1,0,2,3])", None),
        ("y = Pad(x, [0,0,0,1,0,0,0,-1])", None),
        ("y = Expand(x, [2,1,1,1])", None),
        ("y = Clip(x)", None),
        ("y = ReduceL2<axes=[1]>(x)", None),
        ("y = ReduceMax<axes=[1], keepdims=0>(x)", None),
        ("y = Resize(x, , [1.0,1.0,1.0,1.2])", None),
        ('y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, roi, [1.0,1.0,1.0,1.0])', "crops"),
        ("y = MaxPool<kernel_shape=[1,1]>(x)", "NaN and -inf"),
        ("y = MaxPool<kernel_shape=[1,1], strides=[1,2]>(x)", None),
    ],
)
def test_look_alikes_stay(body, reason):
    constants = {"wide": np.ones((3, 4), "f"), "deep": np.ones((1,) * 5, "f"), "yes": np.array(True), "roi": (8,)}
    check_refused(graph(X, body, **constants), PASS, reason)


def test_unnamed_sizes_are_not_equal():
    check_refused(graph("float[?,?] x", "y = Transpose(x)"), PASS)


def test_a_default_is_no_constant():
    check_refused(graph("float[2] x, int64[2] p", "y = Pad(x, p)", p=np.zeros(2, np.int64)), PASS, "--freeze-init")


def test_a_large_constant_is_neutral_only_throughout():
    zeros = np.zeros((64, 256), "f")
    check(graph("float[64,256] x", "t = Add(x, w) y = Relu(t)", w=zeros), PASS, ["Relu"])
    zeros[40, 7] = 1
    check_refused(graph("float[64,256] x", "y = Add(x, w)", w=zeros), PASS)


def test_no_ops_go_from_subgraphs():
    branch = "g () => (float[N] r) { t = Mul(x, one) r = Identity(t) }"
    text = f"g (float[N] x, bool c) => (float[N] y) {{ y = If<then_branch={branch}, else_branch={branch}>(c) }}"
    assert check(parse(text, one=np.float32(1)), PASS).counts == {"If": 1, "Identity": 2}


@pytest.mark.parametrize(
    ("inputs", "axes", "reason"),
    [("float[] x", "-1, 0", "unknown rank"), (X, "0, 4", "has no axis 4"), (X, "3, -1", "malformed")],
)
def test_slices_that_cannot_be_read(inputs, axes, reason):
    bounds = f"int64[2] s = {{0, 0}}, int64[2] e = {{{END}, {END}}}, int64[2] a = {{{axes}}}"
    check_refused(f"g ({inputs}) => (float[] y) <{bounds}> {{ y = Slice(x, s, e, a) }}", PASS, reason)
