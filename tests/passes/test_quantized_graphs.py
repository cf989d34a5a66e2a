"""A quantized graph keeps its layout. The judge is onnxruntime: its quantizer, and the kernels that it chooses."""

import logging
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import pytest

from optimizer.rewrite import QUANTIZED_UNITS, Pass, Patch, rule
from optimizer.testing import check, check_refused, parse, random_feeds, rewrite
from tests.harness import onnxruntime
from tests.passes.simplify.cases import graph

CNN = graph(
    "float[n,4,8,8] x",
    """a = Div(x, 255.0) b = Mul(a, 2.0) c = Conv<pads=[1,1,1,1]>(b, w1) d = Relu(c)
    e = Conv<group=2, pads=[1,1,1,1]>(d, w2) f = Conv<dilations=[2,2], pads=[2,2,2,2]>(d, w1) g = Add(e, f)
    low = Slice(g, [0], [1], [1]) high = Slice(g, [1], [4], [1]) h = Concat<axis=1>(high, low, d) i = Relu(h)
    j = MaxPool<kernel_shape=[2,2], strides=[2,2]>(i) s = Shape(f) flat = Flatten(j) m = MatMul(flat, w3)
    y = Add(m, bias)""",
    "y s",
    w1=(4, 4, 3, 3),
    w2=(4, 2, 3, 3),
    w3=(128, 8),
    bias=(8,),
)
TRANSFORMER = graph(
    "float[b,n,16] x",
    """q = MatMul(x, w1) k = MatMul(x, w2) v = MatMul(x, w3) qb = Add(q, bias)
    size = Shape(qb) lead = Slice(size, [0], [2]) split = Concat<axis=0>(lead, [2, 8])
    qs = Reshape(qb, split) qt = Transpose<perm=[0,2,1,3]>(qs)
    ks = Reshape(k, split) kt = Transpose<perm=[0,2,1,3]>(ks) ktt = Transpose<perm=[0,1,3,2]>(kt)
    vs = Reshape(v, split) vt = Transpose<perm=[0,2,1,3]>(vs)
    s = MatMul(qt, ktt) d = Div(s, 3.0) p = Softmax(d) o = MatMul(p, vt) y = Transpose<perm=[0,2,1,3]>(o)""",
    w1=(16, 16),
    w2=(16, 16),
    w3=(16, 16),
    bias=(16,),
)
STYLES = {
    "per tensor": {},
    "per channel": {"per_channel": True},
    "pairs": {"extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
    "contrib": {"extra_options": {"UseQDQContribOps": True, "DedicatedQDQPair": True}},
    "products only": {"op_types_to_quantize": ["Conv", "MatMul"]},
    "operators": {"quant_format": "QOperator"},
    "dynamic": None,
}


def quantized(model, style, folder):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([random_feeds(model)])

        def get_next(self):
            return next(self.feeds, None)

    source, path, unsigned = folder / "float.onnx", folder / "quantized.onnx", quantization.QuantType.QUInt8
    onnx.save(model, source)
    if (options := STYLES[style]) is None:
        quantization.quantize_dynamic(source, path, weight_type=unsigned)
    else:
        form = quantization.QuantFormat[options.get("quant_format", "QDQ")]
        quantization.quantize_static(
            source, path, Samples(), activation_type=unsigned, **options | {"quant_format": form}
        )
    return onnx.load(path)


def run_optimized(model, feeds, folder):
    """The outputs, and the integer kernels that computed them."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "kernels.onnx")
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    ops = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    return outputs, Counter(
        op for op in ops if op.startswith(("QLinear", "QGemm", "DynamicQuantizeM", "MatMulNBits")) or "Integer" in op
    )


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("network", [CNN, TRANSFORMER], ids=["cnn", "transformer"])
def test_integer_kernels_and_outputs_stay(network, style, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    model, feeds = quantized(network, style, tmp_path), random_feeds(network, 1)
    expected, kernels = run_optimized(model, feeds, tmp_path)
    assert kernels
    for target in ("cpu", "onnxruntime", "vpu", "cldnn", "gna"):
        # A device that lacks an op has to round in another way.
        outcome = rewrite(model, None, target, skip=["lower-ops"] if target in ("vpu", "gna") else [])
        actual, kept = run_optimized(outcome.model, feeds, tmp_path)
        assert kept == kernels, target
        np.testing.assert_array_equal(actual[0], expected[0], target)
        assert outcome.counts["QuantizeLinear"] == sum(
            node.op_type == "QuantizeLinear" and not node.domain for node in model.graph.node
        )


def test_equal_blocks_of_weights_stay_apart(tmp_path):
    text = """g (float[3,32] x) => (float[3,32] y) {
        a = DequantizeLinear<axis=0, block_size=16>(w1, s1) b = DequantizeLinear<axis=0, block_size=16>(w2, s2)
        t = MatMul(x, a) u = Sin(t) y = MatMul(u, b) }"""
    weights, scales = np.ones((32, 32), ml_dtypes.int4), np.ones((2, 32), np.float32)
    model = parse(text, 21, w1=weights, w2=weights, s1=scales, s2=scales)
    assert run_optimized(rewrite(model, None).model, random_feeds(model), tmp_path)[1] == {"MatMulNBits": 2}


def pair(source, result):
    return f"{result}_q = QuantizeLinear({source}, s, z) {result} = DequantizeLinear({result}_q, s, z)"


def layers(body, outputs="y", inputs="float[n,4,8,8] x", **weights):
    quantization = {"s": np.float32(0.05), "z": np.uint8(128), "wq": np.full((4, 4, 1, 1), 140, np.uint8)}
    used = {name: weight for name, weight in quantization.items() if name != "wq" or "wq" in body}
    return graph(inputs, body, outputs, **used, **weights)


@pytest.mark.parametrize("move", ["Identity(w)", "Transpose(w)", "Reshape(w, [8, 8])", "Mul(w, 0.5)"])
def test_weights_are_folded_up_to_their_quantization(move):
    model = layers(f"m = {move} {pair('m', 'd')} y = MatMul(x, d)", w=(8, 8))
    check(model, None, ["QuantizeLinear", "DequantizeLinear", "MatMul"])


@pytest.mark.parametrize(
    "body",
    [
        f"{pair('x', 'a')} {pair('x', 'b')} r = Relu(a) y = Add(r, b)",
        "q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) b = DequantizeLinear(q, s, z) y = Add(a, b)",
        f"{pair('x', 'a')} b = Sigmoid(a) c = Sigmoid(a) {pair('b', 'd')} {pair('c', 'e')} y = Add(d, e)",
        f"""{pair("x", "a")} b = Slice(a, [0], [3], [-1]) c = Slice(a, [3], [8], [-1])
            {pair("b", "d")} {pair("c", "e")} y = Concat<axis=3>(e, d)""",
        f"{pair('x', 'a')} b = Neg(x) c = Add(a, b) {pair('c', 'y')}",
        f"{pair('x', 'a')} b = AveragePool<kernel_shape=[1,1]>(a) y = QuantizeLinear(b, s, z)",
        f"{pair('x', 'a')} b = Reshape(a, [0, 4, 8, 8]) y = QuantizeLinear(b, 0.1, z)",
        f"f = Flatten<axis=3>(x) {pair('f', 'a')} {pair('w', 'b')} m = MatMul(a, b) y = Add(m, f)",
    ],
    ids=["own pair", "own DQ", "own op", "no Split", "other op", "no-op", "other scale", "no Gemm"],
)
def test_units_stay_whole(body):
    check_refused(
        layers(body, **({"w": (8, 8)} if "(w," in body else {})),
        None,
        "quantized pattern",
        skip=["merge-equal-weights"],
    )


def test_a_requantization_that_gives_a_reader_its_own_pair_stays():
    check_refused(layers(f"{pair('x', 'a')} {pair('a', 'b')} y = Add(a, b)"), None, "a pair of its own")


@pytest.mark.parametrize("between", ["Relu(c)", "MaxPool<kernel_shape=[1,3], pads=[0,1,0,1]>(c)"])
def test_no_shape_is_moved_into_a_unit(between):
    conv = "w = DequantizeLinear(wq, s, z) c = Conv<strides=[2,2]>(a, w)"
    check_refused(layers(f"{pair('x', 'a')} {conv} r = {between} {pair('r', 'd')} y = Shape(d)", "d y"), None)


def test_pairs_stay_in_subgraphs():
    text = f"""g (float[4] x, bool c) => (float[4] a, float[4] y) {{ {pair("x", "a")}
        y = If(c) <then_branch = t () => (float[4] b) {{ {pair("x", "b")} }},
            else_branch = e () => (float[4] d) {{ d = Neg(x) }}> }}"""
    check_refused(parse(text, s=np.float32(0.05), z=np.uint8(128)), None, "quantized pattern")


def test_float_work_around_units_is_still_simplified():
    body = f"""a = Transpose(x) b = Transpose(a) {pair("b", "c")} i = Identity(c) w = DequantizeLinear(wq, s, z)
        d = Conv(i, w) {pair("d", "e")} f = Mul(e, 2.0) y = Mul(f, 3.0)"""
    outcome = check(layers(body), None)
    assert outcome.counts == {"QuantizeLinear": 2, "DequantizeLinear": 3, "Conv": 1, "Mul": 1}


@pytest.mark.parametrize("allowed", [(), (QUANTIZED_UNITS,)])
def test_a_plugin_breaks_a_unit_only_on_purpose(allowed):
    @rule("Add")
    def add_to_sum(node):
        patch = Patch(node).allow(*allowed)
        return patch.replace(node.output, patch.op("Sum", *node.inputs))

    model = layers(f"{pair('x', 'a')} b = Add(a, a) {pair('b', 'y')}")
    assert bool(rewrite(model, Pass("plugin", "", [add_to_sum])).fired) == bool(allowed)
