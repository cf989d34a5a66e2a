import numpy as np
import pytest

from optimizer.testing import assert_close, parse, random_feeds, rewrite
from tests.harness import open_session, run
from tests.passes.simplify.recognize.spelling import spell

QUANTIZED = {"s": np.float32(0.25), "z": np.int8(3)}
EMPTY = "t = Slice(x, [1, 0], [9, 0], [1, 0]); s0 = Shape(t); h = Gather(s0, [0]) * Gather(s0, [1])"


@pytest.mark.parametrize(
    ("program", "shape"),
    [
        ("y = Reshape(Flatten(DequantizeLinear(QuantizeLinear(x, s, z), s, z)), [-1])", [2, 3, 4]),
        ("y = Abs(Expand(Neg(x), Concat(Shape(e, end=1), Shape(x, start=1), axis=0)))", [1, "n"]),
        (f"{EMPTY}; y = Reshape(t, Concat(h, Gather(s0, [2]), axis=0))", [1, 1, "m"]),
    ],
)
def test_results_run_with_the_runtimes_optimizations(program, shape):
    model = spell(program, weights=QUANTIZED, x=shape, e=[0, "k"])
    feeds = random_feeds(model)
    [actual] = open_session(rewrite(model, None).model, optimized=True).run(None, feeds)
    assert_close(run(model, feeds)[0], actual)


@pytest.mark.parametrize(
    "start",
    [
        "t = Relu(x); y = Identity(t); u = Transpose(t)",
        "y = Relu(x); u = Transpose(y) ** 1",
        "y = Neg(x); u = Transpose(Transpose(y, perm=[1, 0]), perm=[0, 1])",
    ],
)
def test_an_output_is_not_rounded_with_its_quantized_copy(start):
    program = f"{start}; d = DequantizeLinear(QuantizeLinear(u, s, z), s, z)"
    model = spell(program, 13, outputs="y d", weights=QUANTIZED | {"z": np.uint8(3)}, x=[3, 4])
    feeds = random_feeds(model)
    actual, _ = open_session(rewrite(model, None).model, optimized=True).run(None, feeds)
    assert_close(run(model, feeds)[0], actual)


def test_moved_int8_keeps_the_second_reader_that_lets_it_load():
    program = "t = Unsqueeze(DequantizeLinear(QuantizeLinear(x, s, z), s, z), [0]); y = Sign(t); u = Identity(Sign(t))"
    model = spell(program, outputs="y u", weights=QUANTIZED, x=[6])
    feeds = random_feeds(model)
    for each in (model, rewrite(model, None).model):
        assert_close(run(model, feeds), open_session(each, optimized=True).run(None, feeds))


def test_the_half_in_a_gelu_gets_no_second_reader():
    gate = "1 + Tanh((x + x ** 3 * 0.044715) * 0.7978846)"
    model = spell(f"h = x * 0.5; y = Neg(Max(h) * ({gate})); u = Abs(h)", 17, outputs="y u", x=["n", 9])
    feeds = random_feeds(model)
    for each in (model, rewrite(model, None).model):
        assert_close(run(model, feeds), open_session(each, optimized=True).run(None, feeds))


def test_a_quantized_product_of_no_terms_keeps_the_reader_that_prevents_its_fusion():
    left, right, result = (f"DequantizeLinear(QuantizeLinear({name}, s, z), s, z)" for name in "xwp")
    weights = QUANTIZED | {"z": np.uint8(3), "w": (0, 4)}
    model = spell(f"p = {left} @ {right}; y = {result}; n = Shape(p)", 15, outputs="y n", weights=weights, x=[3, 0])
    assert "no terms" in " ".join(rewrite(model, None).reasons)


FLOAT_SCALE = {"s": np.float32(0.25), "z": np.uint8(3), "flat": [-1]}


@pytest.mark.parametrize(
    ("text", "opset", "weights"),
    [
        (
            """g (int32[4,3] x, int32[4,1] z) => (y, u) {
                d = Add(z, two) i = Div(one, d) m = Add(x, two) a = Mul(m, i) b = Mul(i, m) y = Neg(a) u = Abs(b)
            }""",
            17,
            {"one": np.int32(1), "two": np.int32(2)},
        ),
        (
            "g (float16[2,3,4] x) => (y) { t = Transpose<perm=[1,0,2]>(x) i = Max(t) y = MatMul(i, w) }",
            17,
            {"w": np.ones((4, 2), np.float16)},
        ),
        (
            """g (float[2,3,4] x) => (y) {
                t = Transpose<perm=[2,1,0]>(x) i = Sum(t) u = Transpose<perm=[1,0,2]>(i) c = Cast<to=11>(u)
                e = Sum(c) y = MatMul(e, w)
            }""",
            17,
            {"w": np.ones((2, 2))},
        ),
        (
            "g (float16[2,3,4] x) => (y) { r = Reshape(x, flat) f = Flatten(r) y = QuantizeLinear(f, s, z) }",
            23,
            FLOAT_SCALE,
        ),
        (
            """g (float[n,4] x) => (y, d, k) {
                y = Neg(x) m = Transpose(y) q = QuantizeLinear(m, s, z) d = DequantizeLinear(q, s, z)
                h = Shape(y) k = Gather(h, flat)
            }""",
            13,
            FLOAT_SCALE,
        ),
    ],
    ids=["integer inverse", "float16 product", "cast product", "quantized float16", "measured output"],
)
def test_no_pattern_appears_that_the_runtime_cannot_optimize(text, opset, weights):
    model = parse(text, opset, **weights)
    feeds = random_feeds(model)
    for each in (model, rewrite(model, None).model):
        assert_close(run(model, feeds), open_session(each, optimized=True).run(None, feeds))


@pytest.mark.parametrize("pool", ["AveragePool", "LpPool", "MaxPool"])
def test_the_input_of_a_pool_whose_size_onnx_misjudges_stays_unknown_to_it(pool):
    model = parse(
        f"""g (float[1,1,8,8] x) => (y) {{
            s = Shape(x) a = Abs(s) r = Reshape(x, a)
            p = {pool}<kernel_shape=[2,2], dilations=[2,2], auto_pad="SAME_UPPER">(r) y = Add(p, c)
        }}""",
        19,
        c=(7, 7),
    )
    feeds = random_feeds(model)
    assert_close(run(model, feeds), run(rewrite(model, None).model, feeds))


def test_int8_from_a_branch_that_the_runtime_resolves_is_not_moved():
    text = """g (float[3,4] x) => (y) <bool c = {1}> {
        d = If(c) <
            then_branch = a () => (p) { q = QuantizeLinear(x, s, z) p = DequantizeLinear(q, s, z) },
            else_branch = b () => (e) { e = Neg(x) }>
        i = Max(d) y = Transpose(i)
    }"""
    model = parse(text, 23, **QUANTIZED)
    feeds = random_feeds(model)
    for each in (model, rewrite(model, "remove-no-ops").model):
        assert_close(run(model, feeds), open_session(each, optimized=True).run(None, feeds))


def test_a_pad_that_may_be_all_of_an_image_keeps_its_second_reader():
    text = """g (float[1,1,n] x) => (y, u) {
        p = Pad(x, pads) y = AveragePool<kernel_shape=[2]>(p) a = AveragePool<kernel_shape=[2]>(p) u = Neg(a)
    }"""
    model, feeds = parse(text, pads=[0, 0, 1, 0, 0, 1]), {"x": np.zeros((1, 1, 0), np.float32)}
    for each in (model, rewrite(model, None).model):
        assert_close(run(model, feeds), open_session(each, optimized=True).run(None, feeds))


def test_the_size_of_a_slice_that_onnx_misjudges_stays_hidden():
    text = """g (float[2,4] x) => (y) {
        r = Slice(x, one, last, one, back) q = SplitToSequence<keepdims=0>(r) j = ConcatFromSequence<axis=0>(q)
        y = Add(j, c)
    }"""
    model = parse(text, one=[1], last=[2**63 - 1], back=[-1], c=(4,))
    feeds = random_feeds(model)
    assert_close(run(model, feeds), run(rewrite(model, None).model, feeds))
