import itertools

import numpy as np
import onnx
import pytest

from optimizer import LimitError, UsageError, optimize
from optimizer.io.load import load_model
from optimizer.pipeline import load_target
from optimizer.targets import Limits
from optimizer.targets.limits import find_violations
from optimizer.testing import assert_equivalent, check, check_refused, parse, rewrite
from tests.harness import run

PASS = "lower-ops"


def lacking(*ops, **limits):
    return load_target("cpu")._replace(limits=Limits(forbidden_ops=ops, **limits))


def graph(body, x="2,4,6", opset=17, inputs="", **weights):
    model = parse(f"g (float[{x}] x {inputs}) => (y) {{ {body} }}", opset, **weights)
    [result] = load_model(model).graph.outputs
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", result.dtype, [None] * result.rank))
    return model


def ints(*numbers):
    return np.int64(numbers)


def test_hard_swish():
    after = """g (float[2,4,6] x) => (float[2,4,6] y)
        <float a = {3}, float b = {0}, float c = {6}, float d = {0.16666667}>
        { s = Add(x, a) t = Clip(s, b, c) u = Mul(t, d) y = Mul(x, u) }"""
    check(graph("y = HardSwish(x)"), PASS, after, target=lacking("HardSwish"))
    check_refused(graph("y = HardSwish(x)"), PASS)


def test_a_spelling_is_spelt_again_until_the_target_has_its_ops():
    outcome = check(graph("y = Mish(x)", opset=18), PASS, target=lacking("Mish", "Softplus", "Abs", "Neg"))
    assert outcome.fired == ["spell-mish"] and set(outcome.ops) == {"Add", "Exp", "Log", "Mul", "Relu", "Sub", "Tanh"}
    check_refused(graph("y = Mish(x)", opset=18), PASS, "the target has no Tanh", target=lacking("Mish", "Tanh"))


def test_softplus_neither_overflows_nor_vanishes():
    model, feeds = graph("s = Softplus(x) y = Log(s)", "5"), {"x": np.float32([-60, -16, -7, 0, 200])}
    assert "Softplus" not in check(model, None, target="onnxruntime", feeds=feeds).counts


def test_float32_statistics_are_not_rounded_to_float16():
    text = "g (float16[1,1] x) => (float16[1,1] y) { y = BatchNormalization(x, one, one, mean, variance) }"
    model = parse(text, one=np.float16([1]), mean=np.float32([1000.2]), variance=np.float32([0.25]))
    [y] = run(optimize(model, opset=13, verify=False).to_proto(), {"x": np.float16([[1000.5]])})
    assert y.item() == pytest.approx(1.6, abs=2e-3)


def test_abs_of_integers():
    check("g (int64[3] x) => (int64[3] y) { y = Abs(x) }", PASS, ["Neg", "Max"], target=lacking("Abs"))


@pytest.mark.parametrize(
    "equation", ["bchw,bchv->bwv", "bchw,bcxy->bhwxy", "...w,...w->...", "bchw->wb", "...hw", "abcd,abed"]
)
def test_einsum_at_dynamic_sizes(equation):
    model = parse(
        f'g (float[N,2,H,W] x) => (y) {{ y = Einsum<equation = "{equation}">(x{", x" * ("," in equation)}) }}'
    )
    model.graph.output[0].type.tensor_type.elem_type = 1
    assert_equivalent(model, optimize(model, opset=11, verify=False).to_proto())


@pytest.mark.parametrize("body", ["y = Flatten(x)", "y = DepthToSpace<blocksize = 2>(x)"])
def test_shapes_that_are_products_of_dynamic_sizes(body):
    check(graph(body, "N,4,H,W"), PASS, target=lacking("Flatten", "DepthToSpace"))


@pytest.mark.parametrize("body", ["y = Attention<is_causal = 1>(x, x, x)", "y = Trilu(x)"])
def test_a_fixed_mask_needs_no_ops_of_the_target(body):
    assert optimize(graph(body, "1,2,4,4", 23), target="vpu", strict=True).report["violations"] == []


def test_a_normalization_that_the_myriad_compiler_would_fuse_wrongly_gets_no_pow():
    for x, has_pow in (("2,6", False), ("2,3,6", True)):
        report = optimize(graph("y = LayerNormalization(x, s)", x, s=(6,)), target="vpu", strict=True).report
        assert ("Pow" in report["after"]["ops"]) == has_pow


def test_an_opset_above_the_device_s_newest_lifts_no_limit():
    with pytest.raises(LimitError, match="in another way at opset 13"):
        optimize(graph("y = ReduceMean(x, a)", opset=18, a=ints(1)), target="vpu", opset=18, strict=True)


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_a_normalization_keeps_its_digits_at_a_large_mean(dtype):
    kind = np.float32 if dtype == "float" else np.float16
    model = parse(f"g ({dtype}[1,4] x) => ({dtype}[1,4] y) {{ y = LayerNormalization(x, s) }}", s=np.ones(4, kind))
    check(model, PASS, target=lacking("LayerNormalization"), feeds={"x": kind([[1000, 1001, 1003, 1004]])})


@pytest.mark.parametrize(
    ("body", "lacked", "weights"),
    [
        ("y = Pad(x, p, v)", "Pad", {"p": ints(0, 1, 2, 1, 0, 3), "v": np.float32(7)}),
        ('y = Pad<mode = "reflect">(x, p)', "reflecting-pad", {"p": ints(0, 1, 2, 0, 3, 5)}),
        ('y = Pad<mode = "edge">(x, p)', "Pad", {"p": ints(0, 1, 2, 0, 3, 0)}),
        ("y = Pad(x, p)", "negative-pads", {"p": ints(0, -1, 2, 0, -1, -3)}),
        ("v = ReduceMax<keepdims = 0>(x) y = Pad(x, p, v)", "computed-fill", {"p": ints(0, 1, 0, 0, 0, 1)}),
        ("m = ReduceMax(x) y = Reshape(m, s)", "scalar-reshape", {"s": ints()}),
        ("y = Softmax<axis = 1>(x)", "inner-softmax", {}),
        ("g = HardSigmoid(x) y = Mul(x, g)", "gated-hard-sigmoid", {}),
        ("y = Conv<strides = [2], pads = [1, 2]>(x, w, b)", "conv-1d", {"w": (3, 4, 3), "b": (3,)}),
        ("y = ConvTranspose<strides = [2], output_padding = [1]>(x, w)", "conv-1d", {"w": (4, 3, 3)}),
        ('y = Einsum<equation = "bij,kj->kbi">(x, w)', "Einsum", {"w": (5, 6)}),
        ("f = Flatten(x) y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(f, w, b)", "Gemm", {"w": (5, 24), "b": (5,)}),
        ("y = Div(x, w)", "Div", {"w": (6,)}),
        ("y = Pow(x, k)", "Pow", {"k": np.float32(3)}),
        ("f = Flatten(x) u = Unsqueeze(f, a) y = STFT(u, k, w)", "STFT", {"a": ints(2), "k": np.int64(3), "w": (8,)}),
    ],
)
def test_ops_and_forms_at_any_batch(body, lacked, weights):
    model, target = graph(body, "N,4,6", **weights), lacking(lacked)
    assert find_violations(load_model(check(model, PASS, target=target).model), target) == []


@pytest.mark.parametrize(
    ("body", "lacked", "reason", "weights"),
    [
        ("y = Div(x, x)", "Div", "not constant", {}),
        ("y = Div(x, w)", "Div", "overflow or vanish", {"w": np.float32(1e-39)}),
        ("r = Relu(x) y = Reciprocal(r)", "Relu", "sign of a zero", {}),
        ('y = Pad<mode = "reflect">(x, p)', "Pad", "shorter than its pads", {"p": ints(1, 0, 0, 0, 0, 0)}),
        ('y = Pad<mode = "edge">(x, p)', "negative-pads", "also repeats", {"p": ints(0, 0, 1, 0, 0, -1)}),
        ('y = Einsum<equation = "bij,bij,bij->b">(x, x, x)', "Einsum", "two operands", {}),
        ("y = GRU<hidden_size = 2>(x, w, r)", "GRU", "length is dynamic", {"w": (1, 6, 6), "r": (1, 6, 2)}),
    ],
)
def test_refusals(body, lacked, reason, weights):
    check_refused(graph(body, "N,4,6", **weights), PASS, reason, target=lacking(lacked))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("GRU<linear_before_reset = 1>", 3), ("LSTM", 4)])
def test_recurrent_layers(op, gates, direction):
    name, _, extra = op.rstrip(">").partition("<")
    count, settings = 1 + (direction == "bidirectional"), f'hidden_size = 2, direction = "{direction}"'
    body = f"s, h = {name}<{settings}{', ' * bool(extra)}{extra}>(x, w, r, b) y = Add(s, h)"
    weights = {"w": (count, 2 * gates, 6), "r": (count, 2 * gates, 2), "b": (count, 4 * gates)}
    model = graph(body, "3,N,6", **weights)
    assert name not in check(model, PASS, target=lacking(name)).counts
    check_refused(model, f"{PASS}:max-steps=2", "it has 3 steps", target=lacking(name))


LOOP = """g (float[2] x) => (float[2] y, float[?,2] all) <int64 n = {%d}, bool go = {1}> {
    y, all = Loop(n, go, x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w, float[2] s) {
        f = Cast<to = 1>(i) s = Mul(v, x) w = Add(s, f) %s }> }"""


def test_a_short_loop_is_unrolled_for_a_target_without_loop():
    model, target = parse(LOOP % (3, "d = Identity(c)")), lacking("Loop")
    assert check(model, None, target=target).counts["Mul"] == 3
    assert "Loop" in rewrite(model, None).counts
    check_refused(parse(LOOP % (65, "d = Identity(c)")), PASS, "65 steps", target=target)
    check_refused(parse(LOOP % (3, "m = ReduceMax<keepdims = 0>(w) d = Less(m, f)")), PASS, "stop early", target=target)


@pytest.mark.parametrize("order", list(itertools.permutations(range(5)))[1::7])
def test_any_transpose_goes_to_rank_4(order):
    body = f"a = Reshape(x, s) t = Transpose<perm = {list(order)}>(a) r = Relu(t) y = Flatten(r)"
    model, target = graph(body, "720", s=ints(2, 3, 4, 5, 6)), lacking(max_rank=4)
    result = rewrite(model, None, target).model
    assert_equivalent(model, result)
    assert find_violations(load_model(result), target) == []


@pytest.mark.parametrize(
    "body",
    [
        "b = Mul(a, w)",
        "b = ReduceSum(a, one)",
        "b = Softmax<axis = 2>(a)",
        "b = Concat<axis = 3>(a, a)",
        "b, c = Split<axis = 2>(a)",
        "b = Slice(a, one, two, two)",
        "b = Gather<axis = 1>(a, two)",
        "b = MatMul(a, m)",
    ],
)
def test_work_at_a_high_rank_moves_to_a_low_one(body):
    weights = {"s": ints(2, 3, 4, 5, 6), "w": (4, 1, 1), "m": (6, 2), "one": ints(1), "two": ints(2)}
    model, target = graph(f"a = Reshape(x, s) {body} y = Flatten(b)", "720", **weights), lacking(max_rank=3)
    assert find_violations(load_model(check(model, None, target=target).model), target) == []


def test_axes_that_cannot_be_merged_stay():
    check_refused(graph("y = Mul(x, w)", "2,3,4,5", w=(3, 1, 5)), PASS, "more than 3", target=lacking(max_rank=3))


def test_a_masked_row_of_attention_stays_zero():
    model = graph("y = Attention(x, x, x, m)", "1,2,3,4", 23, ", bool[3,3] m")
    feeds = {"x": np.float32(np.arange(24).reshape(1, 2, 3, 4) / 9), "m": np.tri(3, k=-1, dtype=bool)}
    check(model, PASS, target=lacking("Attention"), feeds=feeds)


@pytest.mark.parametrize("opset", [13, 11])
@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(x, x, x)", {}),
        ("y = Trilu<upper = 0>(x, k)", {"k": np.int64(1)}),
        ("a, b = Split<axis = 1, num_outputs = 2>(x) y = Concat<axis = 1>(b, a)", {}),
        ("s = Shape<end = 2>(x) t = Concat<axis = 0>(k, s) y = Reshape<allowzero = 1>(x, t)", {"k": ints(4)}),
        ("a = Softmax<axis = 1>(x) y = Gelu(a)", {}),
        ("t = Transpose<perm = [0, 2, 1]>(x) y = GroupNormalization<num_groups = 2>(t, g, g)", {"g": (4,)}),
    ],
)
def test_an_older_opset_at_dynamic_sizes(body, weights, opset):
    model = graph(body, "N,L,4", 23, **weights)
    result = optimize(model, opset=opset)
    lowered = result.to_proto()
    onnx.checker.check_model(lowered, full_check=True)
    assert_equivalent(model, lowered)
    assert (lowered.opset_import[0].version, lowered.ir_version) == (opset, {13: 7, 11: 6}[opset])
    assert result.report["verification"]["message"].startswith("lowering: compared on")
    assert not optimize(lowered, opset=opset, verify=False).report["changed"]


def test_allowzero_keeps_its_meaning_for_empty_tensors():
    model = parse("g (float[A,B] x, int64[3] s) => (float[?,?,?] y) { y = Reshape<allowzero = 1>(x, s) }")
    cases = [((3, 0), (0, 5, 2)), ((0, 3), (4, 2, 0)), ((3, 4), (2, -1, 3))]
    feeds = [{"x": np.ones(shape, np.float32), "s": np.int64(sizes)} for shape, sizes in cases]
    assert_equivalent(model, optimize(model, opset=11, verify=False).to_proto(), feeds)


def test_the_ir_version_stays_high_enough_for_the_types():
    model = parse("g (float[2] x, float8e4m3fn[2] unused) => (float[2] y) { y = Relu(x) }", 21)
    assert optimize(model, opset=13, verify=False).to_proto().ir_version == 9
    assert optimize(graph("y = Relu(x)"), opset=7).to_proto().ir_version == 4


def test_ops_inside_a_function_are_spelt_too():
    text = """<ir_version: 10, opset_import: ["": 20, "local": 1]> g (float[3] x) => (float[3] y) { y = local.f(x) }
        <domain: "local", opset_import: ["": 20]> f (a) => (b) { b = Gelu(a) }"""
    assert "Erf" in optimize(parse(text), "remove-dead", opset=13).report["after"]["ops"]


def test_an_op_that_cannot_be_spelt_is_named_with_the_cause():
    with pytest.raises(UsageError, match=r"Einsum node .* It cannot be spelt in other ops: it has more than two"):
        optimize(graph('y = Einsum<equation = "bij,bij,bij->b">(x, x, x)'), opset=11)


def test_a_profile_sets_the_opset_and_skips_rules(tmp_path):
    (profile := tmp_path / "npu.toml").write_text('opset = 11\nskip = ["remove-identity"]\nlimits.max-rank = 2')
    model = graph("i = Identity(x) y = HardSwish(i)")
    report = optimize(model, target=profile).report
    assert report["after"]["opset"] == 11 and "Identity" in report["after"]["ops"]
    assert optimize(model, target=profile, opset=14).report["after"]["opset"] == 14
    with pytest.raises(LimitError, match="rank 3, above the limit of 2"):
        optimize(model, target=profile, strict=True)


def test_a_device_s_model_keeps_its_opset_unless_a_node_needs_an_older_one():
    def opset_for_vpu(body):
        return optimize(graph(body, opset=18, a=ints(1)), target="vpu", strict=True).report["after"]["opset"]

    assert (opset_for_vpu("y = Relu(x)"), opset_for_vpu("y = ReduceMean(x, a)")) == (18, 13)
    report = optimize(graph("h = HardSwish(x) y = GridSample(h, h)", "1,2,2,2"), target="vpu").report
    assert report["after"]["opset"] == 17 and {each["op"] for each in report["violations"]} == {"GridSample"}


def test_the_myriad_exceptions_alone_start_lowering():
    model = graph("y = Pad(x, p)", "2,4", p=ints(0, 1, 0, 1))
    check(model, None, ["Concat"], target=lacking(myriad_exceptions=True))


def test_gna_lowers_from_its_own_list():
    model = graph("n = Neg(x) h = HardSwish(n) y = Div(h, k)", "1,32", k=np.float32(3))
    assert optimize(model, target="gna", strict=True).report["violations"] == []
