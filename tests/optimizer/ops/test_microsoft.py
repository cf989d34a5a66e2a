"""Each entry is held against what onnxruntime's own kernel gives."""

from fractions import Fraction

import numpy as np
import pytest
from onnx import helper, numpy_helper

from onnx_opt_passes.tiling.emit.patch import Tiling, tile_graph
from onnx_opt_passes.tiling.sections.cuts import cuts_of
from onnx_opt_passes.tiling.sections.section import sections_ending_at
from onnx_opt_passes.tiling.sections.timeline import Timeline
from optimizer import inspect, optimize, plan
from optimizer.io.load import load_model
from optimizer.ops.registry import OPS
from optimizer.rewrite import Pass, graph_rule
from optimizer.testing import assert_close, parse
from tests.harness import run

RNG = np.random.default_rng(0)
SCALE, ZERO, SIGNED_ZERO = np.float32(0.05), np.uint8(120), np.int8(0)
QUANTIZED = SCALE, ZERO


def f(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def u(*shape):
    return RNG.integers(0, 256, shape).astype(np.uint8)


def s(*shape):
    return RNG.integers(-60, 60, shape).astype(np.int8)


def i(*shape):
    return RNG.integers(0, 2, shape).astype(np.int32)


def case(op, *inputs, outputs=1, fed=1, macs=0, **attributes):
    """The first `fed` inputs are the model's. `macs` is worked out by hand."""
    label = "-".join([op, *attributes, str(len(inputs))])
    return pytest.param(op, inputs, outputs, fed, macs, attributes, id=label)


def grouped(query, key, past, total, **settings):
    lengths = np.int32([total - 1] * 2), np.int32(total)
    return case("GroupQueryAttention", query, key, key, past, past, *lengths, num_heads=4, kv_num_heads=2, **settings)


IMAGE, LAST = u(1, 4, 9, 8), u(1, 9, 8, 4)
POOL = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
PACKED = {"K": 32, "N": 5, "bits": 4, "block_size": 16}
CASES = [
    case("Gelu", f(2, 6, 8)),
    case("QuickGelu", f(2, 6, 8), alpha=1.0),
    case("BiasGelu", f(2, 6, 8), f(8)),
    case("FastGelu", f(2, 6, 8)),
    case("FastGelu", f(2, 6, 8), f(8)),
    case("QLinearLeakyRelu", IMAGE, *QUANTIZED, *QUANTIZED),
    case("QLinearSigmoid", IMAGE, *QUANTIZED, *QUANTIZED),
    case("QLinearAdd", u(4, 1, 8), *QUANTIZED, IMAGE, *QUANTIZED, *QUANTIZED),
    case("QLinearMul", IMAGE, *QUANTIZED, u(4, 1, 1), *QUANTIZED, *QUANTIZED),
    case("QLinearWhere", i(9, 1) > 0, IMAGE, *QUANTIZED, u(8), *QUANTIZED, *QUANTIZED),
    case("QLinearConcat", *QUANTIZED, IMAGE, *QUANTIZED, u(1, 3, 9, 8), *QUANTIZED, fed=0, axis=1),
    case("QLinearSoftmax", IMAGE, *QUANTIZED, np.float32(1 / 256), np.uint8(0), axis=-1, opset=13),
    case("QuantizeLinear", f(6, 4), SCALE, SIGNED_ZERO),
    case("QuantizeLinear", f(6, 4), np.abs(f(4)), u(4), axis=1),
    case("DequantizeLinear", IMAGE, *QUANTIZED),
    case("FusedConv", f(1, 4, 9, 8), f(6, 2, 3, 3), f(6), macs=6 * 7 * 6 * 18, group=2, activation="Relu"),
    case("FusedConv", f(1, 4, 9, 8), f(6, 4, 1, 1), f(6), f(1, 6, 9, 8), macs=6 * 72 * 4, activation="Relu"),
    case("QLinearConv", IMAGE, *QUANTIZED, u(6, 4, 3, 3), *QUANTIZED, *QUANTIZED, macs=6 * 42 * 36),
    case("QLinearConv", LAST, *QUANTIZED, u(6, 4, 3, 3), *QUANTIZED, *QUANTIZED, macs=6 * 42 * 36, channels_last=1),
    case("QLinearAveragePool", IMAGE, *QUANTIZED, *QUANTIZED, **POOL),
    case("QLinearAveragePool", IMAGE, *QUANTIZED, *QUANTIZED, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    case("QLinearAveragePool", LAST, *QUANTIZED, *QUANTIZED, channels_last=1, **POOL),
    case("QLinearGlobalAveragePool", IMAGE, *QUANTIZED, *QUANTIZED),
    case("QLinearGlobalAveragePool", LAST, *QUANTIZED, *QUANTIZED, channels_last=1),
    case("NhwcMaxPool", LAST, **POOL),
    case("SkipLayerNormalization", f(2, 6, 8), f(2, 6, 8), f(8), f(8), f(8), outputs=(1, 0, 0, 1), fed=2),
    case("SkipLayerNormalization", f(2, 6, 8), f(6, 8), f(8)),
    case("SkipSimplifiedLayerNormalization", f(2, 6, 8), f(2, 6, 8), f(8), outputs=(1, 0, 0, 1)),
    case("SimplifiedLayerNormalization", f(2, 6, 8), f(8), outputs=2),
    case("SimplifiedLayerNormalization", f(2, 6, 8), f(6, 8), axis=1),
    case("EmbedLayerNormalization", i(2, 6), i(2, 6), f(9, 8), f(7, 8), f(2, 8), f(8), f(8), i(2, 6), outputs=3, fed=2),
    case("EmbedLayerNormalization", i(2, 6), None, f(9, 8), f(7, 8), None, f(8), f(8), outputs=2),
    case(
        "QEmbedLayerNormalization",
        *(i(2, 6), i(2, 6), u(9, 8), u(7, 8), u(2, 8), u(8), u(8), i(2, 6), *[SCALE] * 5, *[ZERO] * 5),
        outputs=2,
    ),
    case("FusedMatMul", f(2, 6, 8), f(8, 5), macs=2 * 6 * 8 * 5, alpha=0.5),
    case("FusedMatMul", f(2, 8, 6), f(2, 5, 8), macs=2 * 6 * 8 * 5, transA=1, transB=1),
    case("FusedMatMul", f(6, 2, 3, 8), f(5, 2, 3, 8), macs=6 * 6 * 8 * 5, transBatchA=1, transBatchB=1, transB=1),
    case("TransposeMatMul", f(8), f(5, 8), macs=40, transA=1, transB=1),
    case("FusedGemm", f(6, 8), f(5, 8), f(5), macs=240, transB=1, activation="Relu"),
    case("QGemm", u(6, 8), *QUANTIZED, s(8, 5), np.abs(f(5)), np.zeros(5, np.int8), i(5), macs=240),
    case("QGemm", u(8, 6), *QUANTIZED, u(8, 5), *QUANTIZED, None, np.float32(2), ZERO, macs=240, transA=1),
    case("MatMulIntegerToFloat", u(2, 6, 8), s(8, 5), SCALE, np.abs(f(5)), ZERO, None, f(5), macs=480),
    case("DynamicQuantizeMatMul", f(2, 6, 8), s(8, 5), SCALE, macs=480),
    case(
        "DynamicQuantizeLSTM",
        *(f(6, 2, 8), s(1, 8, 12), s(1, 3, 12), *[None] * 5, *(np.float32([0.1]), np.int8([0])) * 2),
        outputs=3,
        macs=12 * (96 + 36),
        hidden_size=3,
    ),
    case("MatMulNBits", f(2, 6, 32), u(5, 2, 8), f(5, 2), macs=12 * 32 * 5, **PACKED),
    case("MatMulNBits", f(6, 32), u(5, 2, 8), f(5, 2), u(5, 1), None, f(5), macs=960, accuracy_level=4, **PACKED),
    case("MatMulBnb4", f(2, 6, 32), u(80), f(10), macs=12 * 32 * 5, K=32, N=5, block_size=16, quant_type=1),
    case("GatherBlockQuantized", u(9, 16), i(2, 6), f(9, 2), fed=0, block_size=16, quantize_axis=1),
    case("GatherBlockQuantized", u(9, 32), i(2, 6), f(9, 2), fed=0, block_size=16, bits=8),
    case("Attention", f(2, 6, 8), f(8, 24), f(24), i(2, 6), outputs=2, macs=12 * (192 + 96), num_heads=2),
    case("Attention", f(2, 6, 8), f(8, 20), f(20), macs=12 * (160 + 72), num_heads=2, qkv_hidden_sizes=[8, 8, 4]),
    case("Attention", f(2, 6, 8), f(8, 24), f(24), None, f(2, 2, 2, 3, 4), outputs=2, macs=12 * 336, num_heads=2),
    case("QAttention", u(2, 6, 8), s(8, 24), f(24), SCALE, SCALE, i(2, 6), ZERO, macs=12 * 288, num_heads=2),
    case(
        "QAttention",
        *(u(2, 6, 8), s(8, 24), f(24), SCALE, SCALE, None, ZERO, SIGNED_ZERO, f(2, 2, 2, 3, 4)),
        outputs=2,
        macs=12 * 336,
        num_heads=2,
    ),
    case("MultiHeadAttention", f(2, 6, 8), f(2, 5, 8), f(2, 5, 4), fed=3, macs=12 * 5 * 12, num_heads=2),
    case("MultiHeadAttention", f(2, 6, 8), f(2, 2, 5, 4), f(2, 2, 5, 4), macs=12 * 5 * 16, num_heads=2),
    case(
        "MultiHeadAttention",
        *(f(2, 6, 8), f(2, 6, 8), f(2, 6, 8), None, None, None, f(2, 2, 3, 4), f(2, 2, 3, 4)),
        outputs=3,
        macs=12 * 9 * 16,
        num_heads=2,
    ),
    grouped(f(2, 6, 32), f(2, 6, 16), None, 6, outputs=3, macs=12 * 6 * 64),
    grouped(f(2, 1, 32), f(2, 1, 16), f(2, 2, 3, 8), 4, outputs=3, macs=2 * 4 * 64),
    grouped(f(2, 1, 64), None, f(2, 2, 9, 8), 4, outputs=3, macs=2 * 4 * 64),
    case("RotaryEmbedding", f(2, 6, 8), i(2, 6).astype(np.int64), f(9, 2), f(9, 2), num_heads=2),
]


def build(op, inputs, outputs, fed, attributes):
    """Its outputs declare nothing, so only the entry can tell what they are."""
    names = [f"in{index}" if each is not None else "" for index, each in enumerate(inputs)]
    present = outputs if isinstance(outputs, tuple) else [1] * outputs
    results = [f"out{index}" if is_present else "" for index, is_present in enumerate(present)]
    domain = "" if op.startswith("Simplified") else "com.microsoft"
    arrays = {name: np.asarray(each) for name, each in zip(names, inputs, strict=True) if name}
    feeds = dict(list(arrays.items())[:fed])
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        "g",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


@pytest.mark.parametrize(("op", "inputs", "outputs", "fed", "macs", "attributes"), CASES)
def test_types_shapes_and_cost(op, inputs, outputs, fed, macs, attributes):
    model, feeds = build(op, inputs, outputs, fed, attributes)
    inferred = [(value.dtype, value.shape) for value in load_model(model).graph.outputs]
    assert inferred == [(helper.np_dtype_to_tensor_dtype(each.dtype), each.shape) for each in run(model, feeds)]
    assert inspect(model)["macs"] == macs
    assert plan(model, verify=False)["unplanned"] == {}


@pytest.mark.parametrize(("op", "inputs", "outputs", "fed", "macs", "attributes"), CASES)
def test_the_tiles_of_every_cut_add_up_to_the_whole(op, inputs, outputs, fed, macs, attributes):
    model, feeds = build(op, inputs, outputs, fed, attributes)
    [node] = load_model(model).graph.nodes
    for variant in range(len(cuts_of(node)[0])):

        @graph_rule
        def halve(graph, context, variant=variant):
            if len(graph.nodes) == 1:
                [section] = sections_ending_at(Timeline(graph, context.target), 1, variant, [0])
                yield tile_graph(graph, [Tiling(section, Fraction(1, 2))], gates=False)

        result = optimize(model, Pass("halve", "", [halve]), verify=False)
        assert result.report["changed"] and not result.report["warnings"]
        assert_close(run(model, feeds), run(result.to_proto(), feeds))


def test_only_ops_that_lack_a_cpu_kernel_or_keep_their_shape_go_untested():
    assert OPS["com.microsoft::Gelu"].shape
    known = {name.partition("::")[2] for name, entry in OPS.items() if name.startswith("com.microsoft") and entry.shape}
    without_kernel = {"BiasAdd", "BiasSplitGelu", "GemmFastGelu", "GroupNorm", "NhwcConv", "QLinearReduceMean"}
    assert known - {each.values[0] for each in CASES} == without_kernel | {"SkipGroupNorm", "MoE", "QMoE"}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "shape"),
    [
        ("BiasSplitGelu", (f(2, 6, 8), f(8)), {}, (2, 6, 4)),
        ("NhwcConv", (f(1, 9, 8, 4), f(6, 3, 2, 4)), {}, (1, 7, 7, 6)),
        ("QLinearReduceMean", (IMAGE, *QUANTIZED, *QUANTIZED), {"axes": [-1, 1], "keepdims": 0}, (1, 9)),
    ],
)
def test_the_documented_shapes_of_ops_without_a_cpu_kernel(op, inputs, attributes, shape):
    assert load_model(build(op, inputs, 1, 1, attributes)[0]).graph.outputs[0].shape == shape


def test_dynamic_sizes_pass_through():
    model, _ = build("MatMulNBits", (f(2, 6, 32), u(5, 2, 8), f(5, 2)), 1, 1, PACKED)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    assert str(load_model(model).graph.outputs[0].shape) == "(2, length, 5)"
    assert inspect(model)["macs"] is None


def test_the_layer_normalization_that_onnxruntime_had_before_the_standard():
    model = parse("g (float16[2,6,8] x) => (y, m) { y, m = LayerNormalization(x, w) }", 11, w=f(8).astype("f2"))
    inferred = [(value.dtype, value.shape) for value in load_model(model).graph.outputs]
    results = run(model, {"x": f(2, 6, 8).astype("f2")})
    assert inferred == [(helper.np_dtype_to_tensor_dtype(each.dtype), each.shape) for each in results]
