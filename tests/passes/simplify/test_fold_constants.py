import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import TensorProto, helper

from optimizer.runtime.child import Runtime
from optimizer.testing import check, check_refused, parse, rewrite
from tests.harness import run

PASS = "fold-constants"


def ints(*items):
    return np.array(items, np.int64)


def graph(body, dims="?,?", dtype="float", **weights):
    return parse(f"g (float[1] x) => ({dtype}[{dims}] y) {{ {body} }}", **weights)


@pytest.fixture
def no_runtime(monkeypatch):
    monkeypatch.delattr(Runtime, "evaluate")


@pytest.mark.parametrize("size", [2, 40])
def test_exact_ops_need_no_runtime(size, no_runtime):
    body = "t = Transpose(W) r = Reshape(t, shape) m = Mul(r, r) s = Sqrt(m) y = Add(x, s)"
    check(graph(body, W=(size, 2 * size), shape=ints(-1, size)), PASS, ["Add"])


def test_other_ops_share_one_run(monkeypatch):
    calls, evaluate = [], Runtime.evaluate
    monkeypatch.setattr(Runtime, "evaluate", lambda *arguments: calls.append(1) or evaluate(*arguments))
    check(graph("a = Exp(A) b = Tanh(B) c = Add(x, a) y = Mul(c, b)", A=(2, 3), B=(2, 3)), PASS, ["Add", "Mul"])
    assert len(calls) == 1


def test_a_node_that_onnxruntime_refuses_does_not_stop_the_others():
    body = "a = Exp(A) b = GatherElements(B, far) c = Add(x, a) y = Mul(c, b)"
    outcome = rewrite(graph(body, A=(1, 1), B=(1, 1), far=[[7]]), PASS)
    assert outcome.ops == ["GatherElements", "Add", "Mul"]
    assert "onnxruntime cannot compute it" in outcome.reasons[0]


def test_a_large_step_toward_a_small_result():
    body = "e = Expand(W, shape) s = ReduceMax <axes = [0]> (e) y = Add(x, s)"
    check(graph(body, W=(1, 4), shape=ints(5000, 4)), PASS, ["Add"])


def test_only_the_part_before_an_expansion_is_folded():
    check(
        graph("a = Exp(W) e = Expand(a, shape) y = Add(x, e)", W=(1, 4), shape=ints(5000, 4)), PASS, ["Expand", "Add"]
    )


def test_slices_that_together_replace_a_weight():
    body = "a, b = Split(W) c = Gather(W, none) t = Concat <axis = 0> (b, c, a) y = Add(x, t)"
    check(graph(body, W=(64, 32), none=ints()), PASS, ["Add"])


def test_small_growths_do_not_add_up():
    parts = " ".join(f"c{i} = Expand(w{i}, shape) s{i + 1} = Add(s{i}, c{i})" for i in range(40))
    model = graph(f"s0 = Neg(x) {parts} y = Neg(s40)", "?", shape=ints(100), **{f"w{i}": (1,) for i in range(40)})
    check_refused(model, PASS, "grow the file")


def test_a_small_growth_is_allowed():
    check(graph("c = ConstantOfShape(size) y = Add(x, c)", "?", size=ints(100)), PASS, ["Add"])


def test_integers_count_as_they_are_stored():
    model = graph("y = Neg(W)", "?", "int64")
    model.graph.initializer.append(helper.make_tensor("W", TensorProto.INT64, [2000], [1] * 2000))
    check_refused(model, PASS, "grow the file")


@pytest.mark.parametrize(
    ("body", "weights", "reason"),
    [
        ("y = ConstantOfShape(s)", {"s": ints(100, 100)}, "grow the file"),
        ("c = ConstantOfShape(s) y = ReduceSum(c)", {"s": ints(10**6, 10**6)}, "past the limit"),
        ("c = ConstantOfShape(s) m = MatMul(c, c) y = ReduceSum(m)", {"s": ints(4000, 4000)}, "limit on folding"),
        ("t = Transpose(W) a = Add(x, W) y = MatMul(a, t)", {"W": (10, 10)}, "tied weight 'W'"),
        ("t = Transpose(W) n = Neg(W) a = Add(x, n) y = MatMul(a, t)", {"W": (10, 10)}, "tied weight 'W'"),
        ("y = DequantizeLinear(W, s)", {"W": np.ones((2, 2), np.int8), "s": np.float32(2)}, "quantized"),
        ("y = Cast <to = 1> (W)", {"W": np.ones((4, 4), np.float16)}, "quantized"),
        ("y = Cast <to = 1> (W)", {"W": np.ones((4, 4), np.uint8)}, "quantized"),
        ("y = RandomUniformLike(W)", {"W": (2, 2)}, "random"),
        ("y = RandomNormal <shape = [1, 1]> ()", {}, "random"),
        ("y = Neg(x)", {"x": (1,)}, "--freeze-initializers"),
        ("y = Div(a, b)", {"a": ints(1), "b": ints(0)}, "by zero"),
        ("y = Div(a, b)", {"a": ints(-(2**63)), "b": ints(-1)}, "overflows"),
        ("y = Cast <to = 2> (a)", {"a": np.float32(-3)}, "undefined"),
        ("y = Cast <to = 10> (a)", {"a": np.float32(-1e30)}, "overflows float16"),
        ("y = Cast <to = 8> (a)", {"a": np.float32(1)}, "not known in advance"),
        ("y = Cast <to = 16> (a)", {"a": np.float32(1)}, "hand over"),
        ("y = Gather(a, b)", {"a": ints(1), "b": np.full(300, 5)}, "fails on its constant inputs"),
        ("y = ReduceSum(a)", {"a": ints(2**60, 1)}, "this large"),
        ("y = Slice(a, z, end, z, back)", {"a": (3,), "z": ints(0), "end": ints(2**63 - 1), "back": ints(-1)}, None),
    ],
)
def test_refusals(body, weights, reason, no_runtime):
    check_refused(graph(body, **weights), PASS, reason)


def test_an_identity_of_a_weight_is_the_weight():
    outcome = check(graph("t = Identity(W) a = Add(x, W) y = MatMul(a, t)", W=(40, 40)), PASS, ["Add", "MatMul"])
    assert len(outcome.model.graph.initializer) == 1


def test_ir_version_3_with_an_integer_result():
    text = """g (float[6] x, int64[1] a) => (float[?,?] y) <int64[1] a = {-1}, int64[1] b = {2}>
        { s = Concat <axis = 0> (a, b) y = Reshape(x, s) }"""
    model = parse(text, opset=8, ir_version=3)
    model.graph.input.append(helper.make_tensor_value_info("b", TensorProto.INT64, [1]))
    check(model, PASS, ["Reshape"])


def test_inside_a_loop_only_constants_are_folded():
    text = """g (float[2] x) => (float[2] y) <int64 n = {3}, float[2] w = {1, 2}> {
        y = Loop (n, "", w) <body = body (int64 i, bool go, float[2] s) => (bool again, float[2] t) {
            again = Identity(go)  c = Neg(w)  u = Mul(s, c)  t = Add(u, x)
        }>
    }"""
    assert check(text, PASS).counts == {"Loop": 1, "Identity": 1, "Mul": 1, "Add": 1}


DTYPES = st.sampled_from(["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"])


def assert_same_bits(body, **weights):
    model = parse(f"g () => (float y) {{ {body} }}", **weights)
    model.graph.output[0].ClearField("type")
    outcome = rewrite(model, PASS)
    if not outcome.ops:
        try:
            [expected] = run(model, {})
        except Exception as error:
            assert "NOT_IMPLEMENTED" in str(error) or "INVALID_GRAPH" in str(error)
        else:
            np.testing.assert_array_equal(run(outcome.model, {})[0], expected, strict=True)
    assert not outcome.ops or outcome.reasons


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Mod", "Mod <fmod = 1>", "Max", "Min", "Less"])
@given(st.data(), DTYPES)
def test_arithmetic_matches_onnxruntime(op, data, dtype):
    a, b = (data.draw(arrays.arrays(dtype, 3)) for _ in range(2))
    assert_same_bits(f"y = {op} (a, b)", a=a, b=b)


@given(st.data(), DTYPES, DTYPES)
def test_casts_match_onnxruntime(data, source, target):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(target))
    assert_same_bits(f"y = Cast <to = {to}> (a)", a=data.draw(arrays.arrays(source, 3)))


@given(st.integers(-7, 7), st.integers(-7, 7), st.sampled_from([-3, -1, 1, 2]))
def test_slices_and_ranges_match_onnxruntime(start, end, step):
    assert_same_bits("y = Slice(a, s, e, z, d)", a=(5,), s=ints(start), e=ints(end), z=ints(0), d=ints(step))
    assert_same_bits("y = Range(s, e, d)", s=np.float32(start / 3), e=np.float32(end), d=np.float32(step / 10))
