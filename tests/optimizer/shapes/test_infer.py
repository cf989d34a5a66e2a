import numpy as np
import pytest
from onnx import TensorProto

from optimizer.graph.dims import depends_on_data, origins, symbol
from optimizer.graph.dims.order import maximum, minimum
from optimizer.io.load import load_model
from optimizer.shapes import find_contradiction, infer_node
from optimizer.testing import parse, random_feeds
from tests.harness import run
from tests.optimizer.shapes.soundness import assert_sound

n, m = symbol("n"), symbol("m")


def inferred(text, **settings):
    return {value.name: value for value in load_model(parse(text, **settings)).graph.values()}


def program(body, inputs="float[n, m, 12] x"):
    constants = (
        "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] last = {-1}, int64[1] cap = {512}"
    )
    return f"g ({inputs}) => (float[] y) <{constants}> {{ {body} }}"


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Slice(x, zero, cap)", (minimum(n, 512), m, 12)),
        ("y = Slice(x, two, cap, two)", (n, m, 10)),
        ("y = Slice(x, zero, last)", (maximum(n - 1, 0), m, 12)),
        ("y = Concat<axis = 1>(x, x)", (n, 2 * m, 12)),
        ("y = Reshape(x, last)", (12 * n * m,)),
        ('y = Einsum<equation = "a...c,a...d->...cd">(x, x)', (m, 12, 12)),
        ("w = ConstantOfShape(cap) t = Transpose(x) y = Add(t, w)", (12, m, 512)),
        ("y = ReduceMax<keepdims = 0, axes = [1]>(x)", (n, 12)),
        ("y = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1>(x)", (n, m, 6)),
        ("y = Squeeze(x)", None),
    ],
)
def test_shapes(body, shape):
    assert inferred(program(body))["y"].shape == shape


@pytest.mark.parametrize(
    ("body", "data"),
    [
        ("r = Shape<start = 1>(x)", (m, 12)),
        ("r = ReduceProd(s)", (12 * n * m,)),
        ("r = Equal(s, last)", (0, 0, 0)),
        ("r = Div(s, two)", (n // 2, m // 2, 6)),
        ("t = Neg(s) r = Div(t, two)", (-(n // 2), -(m // 2), -6)),
        ("r = Cast<to = 6>(s)", (n, m, 12)),
        ("t = Gather(s, two) f = Cast<to = 1>(t) q = Sqrt(f) r = Cast<to = 7>(q)", (3,)),
        ("t = Gather(s, zero) r = Cast<to = 3>(t)", None),
        ("t = Gather(s, zero) f = Cast<to = 10>(t) r = Cast<to = 7>(f)", None),
        ("t = Gather(s, two) u = Mul(t, cap) r = Cast<to = 3>(u)", None),
    ],
)
def test_values_computed_from_shapes(body, data):
    assert inferred(program(f"s = Shape(x) y = Identity(x) {body}"))["r"].data == data


def test_unnamed_sizes_are_each_their_own():
    proto = parse("g (float[a, b, c, d, e, a] x) => (float[] y) { y = Relu(x) }")
    dims = proto.graph.input[0].type.tensor_type.shape.dim
    dims[1].dim_param, dims[2].dim_param, dims[3].dim_param, dims[4].dim_value = "?", "?", "None", -1
    shape = load_model(proto).graph.outputs[0].shape
    assert len(set(shape)) == 6
    assert origins(shape[4]) == {"x[4]": ("x", 4)}


def test_declarations_and_overridable_initializers_prove_nothing():
    values = inferred("g (float[n] x, int64[2] s = {2, 3}) => (float[2, 3] y) { y = Reshape(x, s) }")
    assert all(map(depends_on_data, values["y"].shape))


def test_a_custom_op_gives_its_declared_type_alone():
    text = """<ir_version: 10, opset_import: ["": 17, "my": 1]>
        g (float[n] x) => (float[] y) <float[2, 3] t> { t = my.Op(x) y = Relu(t) }"""
    y = inferred(text)["y"]
    assert (y.dtype, y.shape) == (TensorProto.FLOAT, None)


def test_a_size_that_may_be_zero_may_copy_another():
    text = program("s = Shape(z) y = Reshape(x, s)", "float[n, 4] x, float[m, 4] z")
    assert inferred(text)["y"].shape == (n, 4)
    assert_sound(parse(text), {"x": np.ones((3, 4), np.float32), "z": np.ones((0, 4), np.float32)})


def test_a_later_node_may_rule_out_that_zero():
    body = """s = Shape<start = 1, end = 2>(x) t = Concat<axis = 0>(last, s)
        u = Transpose<perm = [1, 0, 2]>(x) y = Reshape(u, t)
        flat = Reshape(x, last) v = Concat<axis = 0>(last, one, s) r = Reshape(flat, v) z = Neg(r)"""
    assert inferred(program(body))["y"].shape == (12 * n, m)


def test_calls_of_functions():
    text = """<ir_version: 10, opset_import: ["": 17, "my": 1]>
        g (float[n, m] x) => (float[] y) { y = my.twice<along = 1>(x) }
        <domain: "my", opset_import: ["": 17]> twice <along> (a) => (b) { b = Concat<axis: int = @along>(a, a) }"""
    assert inferred(text)["y"].shape == (n, 2 * m)


def test_a_branch_keeps_what_it_learns_to_itself():
    values = inferred(
        program(
            """t = If(c) <then_branch = a () => (float[] p) { e = Gather(x, two) p = Add(x, e) },
                          else_branch = b () => (float[] q) { q = Concat<axis = 1>(x, x) }>
               y = Slice(x, zero, two)""",
            "float[n, m, 12] x, bool c",
        )
    )
    assert values["t"].shape[::2] == (n, 12) and depends_on_data(values["t"].shape[1])
    assert values["y"].shape[0] == minimum(n, 2)


def test_a_branch_that_cannot_run_gives_no_result():
    body = """y = If(c) <then_branch = a () => (float[] p) { p = Squeeze(x, two) },
                         else_branch = b () => (float[] q) { q = Neg(x) }>"""
    assert inferred(program(body, "float[n, m, 12] x, bool c"))["y"].shape == (n, m, 12)


def test_a_node_that_would_fail_on_a_small_size_rules_it_out():
    assert inferred(program("e = Gather(x, two) t = Slice(x, zero, two) y = Add(t, e)"))["t"].shape[0] == 2


LOOP = """g (float[n, 3] x) => (float[] kept, float[] grown, float[] steady, float[] changing) <int64 trips = {3}> {
    kept, grown, steady, changing = Loop(trips, "", x, x) <body = b (int64 i, bool go, float[n, 3] p, float[n, 3] q)
        => (bool on, float[] p2, float[] q2, float[] s, float[] c) {
        on = Identity(go) p2 = Relu(p) q2 = Concat<axis = 0>(q, p) s = Neg(p)
        w = NonZero(p2) c = Cast<to = 1>(w) }> }"""


def test_loop_carried_shapes_may_change():
    values = inferred(LOOP)
    assert values["kept"].shape == (n, 3)
    assert values["steady"].shape == (3, n, 3)
    assert depends_on_data(values["grown"].shape[0]) and values["grown"].shape[1] == 3
    loop = values["kept"].producer
    assert values["changing"].shape[2] != loop.subgraphs[0].outputs[4].shape[1]
    assert infer_node(loop) == []
    assert_sound(parse(LOOP), {"x": np.ones((2, 3), np.float32)})


def test_scan():
    text = """g (float[3] h, float[3, n] x) => (float[] last, float[] all) {
        last, all = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1],
            body = b (float[3] s, float[3] e) => (float[3] t, float[3] o) { t = Add(s, e) o = Neg(t) }> }"""
    values = inferred(text)
    assert (values["last"].shape, values["all"].shape) == ((3,), (n, 3))
    assert_sound(parse(text), random_feeds(parse(text)))


def test_inferring_again_keeps_unknowns_and_takes_better_facts():
    values = inferred(program("w = NonZero(x) y = Cast<to = 1>(w)"))
    w, y = values["w"], values["y"]
    assert infer_node(w.producer) == []
    w.shape = None
    assert infer_node(y.producer) == [] and y.rank == 2
    w.shape = (3, n)
    assert infer_node(y.producer) == [y] and y.shape == (3, n)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Reshape(x, cap)", "the Reshape node 'y' cannot run: [2, 3] cannot be reshaped to [512]"),
        ("y = MatMul(x, x)", "the inner sizes must be equal, but are 3 and 2"),
        ("t = Transpose(x) y = Add(x, t)", "[2, 3] and [3, 2] do not broadcast"),
        ("y = Gather(x, two)", "index 2 of an axis of size 2"),
        ("y = Concat<axis = 5>(x, x)", "has no axis 5"),
    ],
)
def test_contradictions(body, message):
    assert message in find_contradiction(load_model(parse(program(body, "float[2, 3] x"))))


@pytest.mark.parametrize("body", ["y = Transpose<perm = [7, 1, 0]>(x)", "y = Tile(x, two)", "y = LSTM(zero, x, x)"])
def test_invalid_nodes_give_no_facts(body):
    assert inferred(program(body))["y"].shape is None


def test_a_name_that_one_input_repeats_does_not_make_its_sizes_equal():
    batch, height, width = inferred(program("y = Relu(x)", "float[n, size, size] x"))["y"].shape
    assert batch == n and height != width


@pytest.mark.parametrize(
    ("op", "width"),
    [
        ("Scaler<offset = [1.0], scale = [2.0]>", 2),
        ('Normalizer<norm = "L1">', 2),
        ("Imputer<imputed_value_floats = [1.0]>", 2),
        ("LinearRegressor<coefficients = [1.0, 2.0]>", 1),
    ],
)
def test_classical_ops_that_onnx_gives_no_shape(op, width):
    header = '<ir_version: 10, opset_import: ["": 17, "ai.onnx.ml": 3]>'
    text = f"{header} g (float[n, 2] x) => (float[] y) {{ y = ai.onnx.ml.{op}(x) }}"
    y = inferred(text)["y"]
    assert (y.dtype, y.shape) == (TensorProto.FLOAT, (n, width))
    assert_sound(parse(text), random_feeds(parse(text)))


def test_a_pool_of_nothing_in_an_empty_batch():
    model = parse("g (float[0,2,0] x) => (y) { y = AveragePool<kernel_shape=[3], pads=[1,0], strides=[2]>(x) }")
    assert load_model(model).graph.outputs[0].shape == run(model, random_feeds(model))[0].shape == (0, 2, 0)


def test_no_rank_is_assumed_where_runtimes_disagree_on_the_pieces_of_a_sequence():
    text = "g (float[1,3] x) => (y) { q = SplitToSequence<keepdims=0>(x, one) y = SequenceAt(q, zero) }"
    model = parse(text, one=np.int64(1), zero=np.int64(0))
    assert run(model, random_feeds(model))[0].shape == (3,)
    assert load_model(model).graph.outputs[0].shape is None
