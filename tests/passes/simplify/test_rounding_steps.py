"""No rule rounds differently before a step, however far away that is."""

import numpy as np
import pytest

from optimizer import optimize
from optimizer.pipeline import load_target
from optimizer.testing import check_refused, parse, rewrite
from tests.harness import run
from tests.passes.simplify.cases import graph

PIXELS = np.arange(256, dtype=np.float32)
NUMBERS = {"top": 255, "two": 2, "one": 1, "scale": 2 / 255, "half": 127.5, "level": np.float32(3) / 255 * 2}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()} | {"zero": np.int8(0), "trips": 3}
HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "ai.onnx.ml": 3, "local": 1]>'
NORMALIZE = "a = Div(x, top) b = Mul(a, two) t = Sub(b, one)"
QUANTIZE = "QuantizeLinear({}, scale, zero)"


def assert_identical(model, feeds, reason="whole step"):
    outcome = rewrite(model, None)
    np.testing.assert_array_equal(run(outcome.model, feeds)[0], run(model, feeds)[0])
    assert any(reason in each for each in outcome.reasons), outcome.reasons


@pytest.mark.parametrize(
    ("dtype", "step"),
    [
        ("int8", "y = QuantizeLinear(t, scale, zero)"),
        ("int8", "y = com.microsoft.QuantizeLinear(t, scale, zero)"),
        ("uint8", "y, s, z = DynamicQuantizeLinear(t)"),
        ("float", "u = Mul(t, k) y = Round(u)"),
        ("bool", "y = Greater(b, level)"),
        ("float", "y = ai.onnx.ml.Binarizer<threshold=0.023529412>(b)"),
        ("int8", "y = local.Quantize(t, scale, zero)"),
    ],
)
def test_normalized_pixels_keep_their_levels(dtype, step):
    text = f"""{HEADER} g (float[n] x, float k) => ({dtype}[n] y) {{ {NORMALIZE} {step} }}
        <domain: "local", opset_import: ["": 21]> Quantize (v, s, z) => (q) {{ q = QuantizeLinear(v, s, z) }}"""
    model = parse(text, **CONSTANTS)
    feeds = {"x": PIXELS, "k": np.array(127.5, np.float32)}
    assert_identical(model, feeds)
    assert "merge-factors" not in rewrite(model, None, skip=["inline-functions"]).fired


FAR = " ".join(f"t{index + 1} = Max(t{index}, floor)" for index in range(100))


@pytest.mark.parametrize(
    "way",
    [
        f"t0 = Identity(t) {FAR} y = {QUANTIZE.format('t100')}",
        f"""p = Pad(t, pads) l = SequenceConstruct(p, x) i = Cast<to=7>(c) u = SequenceAt(l, i)
            y = {QUANTIZE.format("u")}""",
        f"""y = If(c) <then_branch = p () => (int8[n] q) {{ q = {QUANTIZE.format("x")} }},
            else_branch = e () => (int8[n] r) {{ r = {QUANTIZE.format("t")} }}>""",
        f"""u = If(c) <then_branch = p () => (float[n] q) {{ q = Neg(x) }},
            else_branch = e () => (float[n] r) {{ d = Div(x, top) m = Mul(d, two) r = Sub(m, one) }}>
            y = {QUANTIZE.format("u")}""",
        f"""first = {QUANTIZE.format("x")}
            last, y = Loop(trips, "", x, first) <body = l (int64 i, bool go, float[n] v, int8[n] w)
                => (bool on, float[n] next, int8[n] q) {{
                on = Identity(go) q = {QUANTIZE.format("v")} d = Div(x, top) m = Mul(d, two) next = Sub(m, one) }}>""",
    ],
    ids=["long chain", "sequence", "into a branch", "out of a branch", "next iteration"],
)
def test_a_step_is_found_at_any_distance(way):
    text = f"{HEADER} g (float[n] x, float floor, bool c) => (int8[m] y) {{ {NORMALIZE} {way} }}"
    feeds = {"x": PIXELS, "floor": np.array(-2, np.float32), "c": np.array(False)}
    assert_identical(parse(text, **CONSTANTS, pads=[1, 0]), feeds)


WEIGHTS = {"w": (4, 4, 3, 3), "m": (8, 8), "bias": (8,), "gain": (4,), "var": np.float32([0.5, 1, 2, 3])}
NORM = "BatchNormalization({}, gain, gain, gain, var)"
REROUNDED = {
    "merge-offsets": "a = Add(x, 0.3) t = Add(a, 0.4)",
    "absorb-reciprocal": "a = Reciprocal(x) t = Mul(a, 3.0)",
    "merge-matmul-scales": "a = Mul(x, 0.3) b = Mul(x, 0.7) t = MatMul(a, b)",
    "merge-reductions": "a = ReduceSum(x, [3]) t = ReduceSum(a, [2])",
    "reduce-before-transpose": "a = Transpose<perm=[0,1,3,2]>(x) t = ReduceSum<keepdims=0>(a, [2])",
    "cancel-transposes": "a = Transpose<perm=[0,1,3,2]>(x) b = Softmax(a) t = Transpose<perm=[0,1,3,2]>(b)",
    "fuse-scale-after": f"a = Conv(x, w) t = {NORM.format('a')}",
    "fuse-scale-before": "a = Add(x, 0.3) t = Conv(a, w)",
    "fuse-scale-before-batch-norm": f"a = Mul(x, 0.3) t = {NORM.format('a')}",
    "fuse-bias-into-gemm": "a = Reshape(x, [32, 8]) b = MatMul(a, m) t = Add(b, a)",
    "fuse-transpose-into-gemm": "a = Reshape(x, [8, 32]) b = Transpose(a) t = MatMul(b, a)",
    "swish-from-sigmoid": "a = Sigmoid(x) t = Mul(x, a)",
    "hard-sigmoid-from-clip": "a = Add(x, 3.0) b = Clip(a, 0.0, 6.0) t = Div(b, 6.0)",
    "prelu-from-choice": "a = Mul(x, 0.3) b = Mul(a, 0.7) t = Max(x, b)",
    "attention-from-softmax": "k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) p = Softmax(s) t = MatMul(p, x)",
    "absorb-into-attention": "a = Mul(x, 0.3) t = Attention(a, x, x)",
}


@pytest.mark.parametrize("name", REROUNDED)
def test_each_rule_that_rounds_differently_waits_for_a_step(name):
    def fired(tail, outputs):
        model = graph("float[1,4,8,8] x", f"{REROUNDED[name]} {tail}", outputs, 24, **WEIGHTS)
        return rewrite(model, None, load_target("cpu")._replace(avoid=()), ["remove-dead", "merge-duplicates"]).fired

    assert name in fired("", "t")
    assert name in fired("y = Floor(x)", "t y"), "a step beside the pattern is no obstacle"
    assert fired("u = CumSum(t, 0) y = QuantizeLinear(u, 0.001)", "y") == []


def test_numpy_does_not_fold_a_sine_before_a_step():
    model = graph("float[256] x", "s = Sin(w) a = Add(s, x) b = CumSum(a, 0) y = QuantizeLinear(b, 0.1)", w=PIXELS)
    [folded] = [each for each in rewrite(model, None).model.graph.initializer if each.name == "s"]
    assert folded.raw_data == run(graph("float[256] x", "y = Sin(x)"), {"x": PIXELS})[0].tobytes()


@pytest.mark.parametrize(
    "ending",
    [
        "y = ArgMax<axis=1>(r)",
        "v, y = TopK<axis=1>(r, [2])",
        "s = Sigmoid(r) y = Greater(s, 0.5)",
        "y = NonZero(r)",
        "s = Sigmoid(r) y = Round(s)",
    ],
)
def test_a_trained_network_that_ends_in_a_decision_is_still_fused(ending):
    body = f"""a = Div(x, 255.0) b = Mul(a, 2.0) c = Conv(b, w) d = {NORM.format("c")} e = Relu(d)
        f = Conv(e, w2) g = Mul(f, 0.3) r = Relu(g) {ending}"""
    outcome = rewrite(graph("float[1,4,8,8] x", body, **WEIGHTS, w2=(4, 4, 1, 1)), None)
    assert outcome.ops[:4] == ["Conv", "Relu", "Conv", "Relu"]


@pytest.mark.parametrize(
    "body",
    [
        "s = Conv(x, ones) m = Div(s, 9.0) y = GreaterOrEqual(m, 7.0)",
        "a = Mul(x, 13.0) b = Div(a, 11.0) s = Conv(b, ones) y = GreaterOrEqual(s, 117.0)",
        "s = Conv(x, w) c = Clip(s, -11.0, 11.0) a = Mul(c, 13.0) b = Div(a, 11.0) y = GreaterOrEqual(b, 13.0)",
    ],
    ids=["box filter", "through a box filter", "saturated"],
)
def test_a_threshold_that_values_can_hit_exactly_is_a_step(body):
    model = graph("float[n,1,3,3] x", body, ones=np.ones((1, 1, 3, 3), np.float32), w=(2, 1, 3, 3))
    assert_identical(model, {"x": PIXELS.repeat(9).reshape(-1, 1, 3, 3)})


@pytest.mark.parametrize(("source", "fires"), [("Conv(x, w)", True), ("Abs(x)", False)])
def test_on_request_an_op_is_recognized_where_only_chance_brings_values_to_an_edge(source, fires):
    body = f"c = {source} a = Sigmoid(c) t = Mul(c, a) y = QuantizeLinear(t, 0.1)"
    model = graph("float[1,4,8,8] x", body, opset=24, w=(4, 4, 3, 3))
    assert "Swish" not in rewrite(model, None).ops
    assert ("Swish" in rewrite(model, "recognize-ops").ops) == fires
    assert any("one step" in hint for hint in optimize(model, passes=["recognize-ops"]).report["hints"]) == fires


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("t = Gemm<alpha=0.1>(x, ones)", "fc-to-conv"),
        ("u = Unsqueeze(x, [0]) t = ConvTranspose(u, taps)", "deconv-to-conv"),
    ],
)
def test_a_lowering_keeps_sums_that_can_land_on_an_edge(body, name):
    weights = {"ones": np.ones((4, 4), np.float32), "taps": np.full((4, 1, 3), 0.1, np.float32)}
    check_refused(graph("float[4,4] x", f"{body} y = Floor(t)", **weights), name, "whole step")
