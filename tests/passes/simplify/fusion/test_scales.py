import tracemalloc

import numpy as np
import pytest

from onnx_opt_passes.simplify.fusion.scales import fuse_scale_after
from optimizer.io.load import load_model
from optimizer.testing import check, check_refused
from tests.passes.simplify.cases import OPSETS, graph

PASS = "fuse-weights"
IMAGE, MATRIX, TOKENS = "float[N,4,5,5] x", "float[N,4] x", "float[N,5,4] x"
NORM = "BatchNormalization<epsilon=0.1>({}, gain, offset, mean, variance)"
WEIGHTS = {
    "w": (4, 4, 3, 3),
    "grouped": (4, 2, 3, 3),
    "m": (4, 4),
    "b": (4,),
    "v": (4,),
    "u": (4,),
    "s": (4, 1, 1),
    "t": (1, 4, 1, 1),
    "gain": (4,),
    "offset": (4,),
    "mean": (4,),
    "variance": np.arange(1, 5, dtype="f"),
}


def model(inputs, body, outputs="y", opset=17, **weights):
    return graph(inputs, body, outputs, opset, **WEIGHTS | weights)


@pytest.mark.parametrize(
    "layer",
    [
        "Conv(x, w)",
        "Conv<group=2, pads=[1,1,1,1]>(x, grouped, b)",
        "ConvTranspose<strides=[2,2]>(x, w, b)",
        "ConvTranspose<group=2>(x, grouped)",
        "InstanceNormalization(x, v, b)",
        "BatchNormalization(x, v, b, u, variance)",
    ],
)
def test_a_whole_run_folds_at_once(layer):
    body = f"c = {layer} n = {NORM.format('c')} p = Mul(s, n) q = Sub(t, p) r = Div(q, 3.0) g = Neg(r) y = Sub(g, 1.0)"
    assert check(model(IMAGE, body), PASS, [layer.split("(")[0].split("<")[0]]).fired == ["fuse-scale-after"]


@pytest.mark.parametrize("opset", [7, *OPSETS])
def test_every_opset(opset):
    check(model(IMAGE, f"c = Conv(x, w) y = {NORM.format('c')}", opset=opset), PASS, ["Conv"])


@pytest.mark.parametrize(
    ("inputs", "body", "after"),
    [
        (MATRIX, f"c = Gemm<alpha=2.0, beta=3.0>(x, m, b) y = {NORM.format('c')}", ["Gemm"]),
        (MATRIX, "c = Gemm<transB=1, beta=0.5>(x, m, 2.0) y = Mul(c, v)", ["Gemm"]),
        (MATRIX, f"c = MatMul(x, m) y = {NORM.format('c')}", ["Gemm"]),
        (TOKENS, "c = MatMul(x, m) d = Add(c, b) y = Mul(d, v)", ["MatMul", "Add"]),
        ("float[4] x", "c = MatMul(x, m) y = Div(c, v)", ["MatMul"]),
        (TOKENS, "c = LayerNormalization(x, v) d = Mul(c, u) y = Add(d, b)", ["LayerNormalization"]),
        (TOKENS, "c = MatMul(x, m) d = Add(c, b) e = Transpose(d) y = Mul(e, 0.5)", ["MatMul", "Add", "Transpose"]),
        (IMAGE, "c = Conv(x, w) d = Transpose<perm=[0,2,3,1]>(c) e = Mul(d, v) y = Add(e, u)", ["Conv", "Transpose"]),
        (IMAGE, f"c = Conv(x, w) d = Reshape(c, [0,4,9]) y = {NORM.format('d')}", ["Conv", "Reshape"]),
        (IMAGE, "c = Conv(x, w) d = Flatten(c) y = Sub(2.0, d)", ["Conv", "Flatten"]),
        (IMAGE, "p = Mul(x, s) q = Add(p, t) y = Conv<group=2>(q, grouped, b)", ["Conv"]),
        (IMAGE, f"p = Relu(x) q = {NORM.format('p')} y = Conv(q, w)", ["Relu", "Conv"]),
        (IMAGE, "p = Mul(x, s) q = Add(p, t) y = Conv<pads=[0,0,0,1]>(q, w)", ["Add", "Conv"]),
        (IMAGE, "p = Mul(x, s) y = ConvTranspose<group=2>(p, grouped)", ["ConvTranspose"]),
        (MATRIX, "p = Mul(x, v) q = Sub(p, u) y = Gemm<alpha=2.0, beta=3.0>(q, m, b)", ["Gemm"]),
        (MATRIX, "p = Mul(x, v) q = Sub(p, u) y = Gemm<transB=1>(q, m)", ["Gemm"]),
        (TOKENS, "p = Mul(x, v) y = MatMul(p, m)", ["MatMul"]),
        (IMAGE, f"p = Mul(x, s) q = Add(p, t) y = {NORM.format('q')}", ["BatchNormalization"]),
    ],
)
def test_scales_fold(inputs, body, after):
    check(model(inputs, body), PASS, after)


def test_newer_normalizations():
    check(model(IMAGE, "c = GroupNormalization<num_groups=2>(x, v, b) y = Mul(c, s) z = Add(y, x)", "z", 21), PASS)
    check(model(TOKENS, "c = RMSNormalization(x, v) y = Mul(c, u)", opset=23), PASS, ["RMSNormalization"])


def test_a_shift_leaves_shared_weights_alone():
    outcome = check(model(IMAGE, "c = Conv(x, w, b) y = Add(c, t) z = Conv(x, w, b)", "y z"), PASS, ["Conv"] * 2)
    assert {node.input[1] for node in outcome.model.graph.node} == {"w"}


@pytest.mark.parametrize(
    ("inputs", "body", "outputs", "reason"),
    [
        (IMAGE, "c = Conv(x, w) y = Mul(c, s) z = Conv(x, w)", "y z", "shared"),
        (IMAGE, "c = Conv(x, w) y = Mul(c, s)", "y c", None),
        (IMAGE, "c = Conv(x, w) y = Add(c, [1.0,2.0,3.0])", "y", "not one number for each channel"),
        ("float[N,4,6,6] x", "c = Conv(x, w) y = Add(c, b)", "y", "not one number for each channel"),
        ("float[4] x", "c = MatMul(x, m) y = Mul(c, row)", "y", "not one number for each channel"),
        (IMAGE, "c = Conv(x, w) d = Reshape(c, [0,9,4]) y = Mul(d, v)", "y", "not one number for each channel"),
        (TOKENS, "c = MatMul(x, m) d = Transpose(c) y = Div(d, 8.0)", "y", None),
        (TOKENS, "c = MatMul(x, m) d = Sub(1.0, c) y = Add(d, 1e-9)", "y", "swallow"),
        (IMAGE, "c = Conv(x, w, b) y = Add(c, 1e-9)", "y", "swallow"),
        (IMAGE, "c = Conv(x, w) y = Div(s, c)", "y", None),
        (IMAGE, "c = Conv(x, w) y = Div(c, 0.0)", "y", "divides by zero"),
        (IMAGE, "c = Conv(x, w) y = Mul(c, inf)", "y", "not finite"),
        (IMAGE, "c = Conv(x, w) y = Add(c, 12582912.0)", "y", "rounds the result"),
        (IMAGE + ", float[4,4,3,3] w", "c = Conv(x, w) y = Mul(c, s)", "y", "--freeze-initializers"),
        (IMAGE, "c = Conv(x, w) y, p, q = BatchNormalization<training_mode=1>(c, v, b, u, variance)", "y", "training"),
        ("float[N,4,4] x", f"c = MatMul(x, m) y = {NORM.format('c')}", "y", None),
        (IMAGE, "p = Add(x, t) y = Conv<pads=[1,1,1,1]>(p, w)", "y", "padding"),
        (IMAGE, "p = Sub(x, 10000.0) y = Conv(p, w)", "y", "size of the offset"),
        (IMAGE, "p = Mul(x, 0.0) q = Add(p, t) y = Conv<pads=[1,1,1,1]>(q, w)", "y", "scaled by zero"),
        ("float[N,1,5,5] x", "p = Mul(x, s) y = Conv(p, w)", "y", None),
        ("float[4,4] x", "p = Mul(x, v) y = Gemm<transA=1>(p, m)", "y", None),
        ("float[N,4,4] x", "c = LayerNormalization<axis=1>(x, m) y = Mul(c, u)", "y", None),
        (TOKENS, "e = Erf(x) p = Add(e, 1.0) g = Mul(x, p) h = Mul(g, 0.5) y = MatMul(h, m)", "y", None),
        (IMAGE, "d = DequantizeLinear(bytes, 0.1) c = Conv(x, d) y = Add(c, t)", "y", None),
        ("float[N,1,2,2] x", "c = Conv(x, thin) y = Add(c, 1.0)", "y", "would grow"),
    ],
)
def test_look_alikes_stay(inputs, body, outputs, reason):
    extra = {"row": (1, 4), "bytes": np.ones((4, 4, 1, 1), np.int8), "thin": (512, 1, 1, 1)}
    check_refused(model(inputs, body, outputs, **extra), PASS, reason)


def half(weight, factor, body="c = Conv(x, w) y = Mul(c, s)"):
    weights = np.array([1, weight], "e").reshape(2, 1, 1, 1)
    return graph("float16[N,1,2,2] x", body, w=weights, s=np.float16(factor))


def test_float16_weights_keep_their_range():
    check(half(3, 0.3), PASS, ["Conv"])
    check_refused(half(300, 300), PASS, "overflow float16")
    check_refused(half(1e-3, 1e-3), PASS, "vanish in float16")
    check_refused(half(3, 0.3, "p = Mul(x, s) y = Conv(p, w)"), PASS, "may overflow float16")


def test_float16_offsets_keep_their_range():
    constants = {"w": np.ones((1, 1, 1), "e"), "b": np.array([6e4], "e"), "s": np.float16(2)}
    check_refused(graph("float16[N,1,2] x", "c = Conv(x, w, b) y = Mul(c, s)", **constants), PASS, "constants would")
    body = "p = Mul(x, s) y = BatchNormalization(p, b, b, b, b)"
    check_refused(graph("float16[N,1,2] x", body, **constants), PASS, "too coarsely")


def test_a_shared_gain_is_small_enough_to_copy():
    body = f"n = {NORM.format('x')} p = Mul(n, s) r = Relu(p) y = {NORM.format('r')}"
    check(model(IMAGE, body), PASS, ["BatchNormalization", "Relu", "BatchNormalization"])


def test_float64_and_integers():
    body = "c = MatMul(x, m) y = Div(c, s)"
    check(graph("double[N,2] x", body, m=np.eye(2) / 3, s=np.float64(7)), PASS, ["MatMul"], tolerance=1e-14)
    check_refused(graph("int64[N,2] x", body, m=np.eye(2, dtype=np.int64), s=np.int64(7)), PASS)


def test_fusing_needs_one_copy_of_the_weights():
    loaded = load_model(graph("float[N,512] x", "c = MatMul(x, m) d = Mul(c, 2.0) y = Div(d, 3.0)", m=(512, 2048)))
    tracemalloc.start()
    patch = fuse_scale_after.function(loaded.graph.nodes[0])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert patch is not None
    assert peak < 1.2 * 512 * 2048 * 4
