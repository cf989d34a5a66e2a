import numpy as np
import pytest
from onnx import helper

from benchmarks.budget_models import mobilenet_v2, pyramid_detector
from onnx_opt_passes.tiling.search.fitting import runtime_footprint
from optimizer import optimize
from optimizer.errors import LimitError, UsageError
from optimizer.io.load import load_model
from optimizer.testing import check, check_refused, parse, rewrite
from tests.passes.tiling.test_fixed_count import between_convolutions, macs
from tests.passes.tiling.test_random_networks import arena


def fit(model, factor, **settings):
    budget = arena(model) // factor
    outcome = check(model, f"fit-memory:budget={budget}", **settings)
    assert arena(outcome.model, steps=0) <= budget
    assert macs(outcome.model) <= 1.05 * macs(model)
    return outcome


def failure(model, budget=64):
    with pytest.raises(LimitError) as caught:
        optimize(model, passes=[], memory_budget=budget, verify=False)
    return str(caught.value)


def test_a_model_that_fits_is_left_alone():
    model = between_convolutions("b = Relu(a)")
    check_refused(model, f"fit-memory:budget={arena(model)}")


def test_reordering_comes_before_tiling():
    text = """g (float[1,1,16,16] x) => (float[1,8,1,1] y) {
        a = Conv(x, w) b = Conv(x, v) p = GlobalMaxPool(a) q = GlobalMaxPool(b) y = Add(p, q) }"""
    before = parse(text, w=(8, 1, 1, 1), v=(8, 1, 1, 1))
    check(before, "fit-memory:budget=9000", ["Conv", "GlobalMaxPool", "Conv", "GlobalMaxPool", "Add"])


def test_only_what_is_over_the_budget_is_tiled():
    text = """g (float[1,1,64,64] x) => (float[1,2,14,14] y) {
        a = Conv(x, w) b = MaxPool<kernel_shape=[4,4], strides=[4,4]>(a) c = Conv(b, v) y = Sin(c) }"""
    counts = fit(parse(text, w=(8, 1, 1, 1), v=(2, 8, 3, 3)), 2).counts
    assert 2 <= counts["MaxPool"] <= 3
    assert counts["Sin"] == 1


@pytest.mark.parametrize(("build", "size", "factor"), [(mobilenet_v2, "512x64", 8), (pyramid_detector, "2048x32", 4)])
def test_whole_networks(build, size, factor):
    model = optimize(build(), passes=[], input_shapes=f"1x3x{size}", verify=False).to_proto()
    fit(model, factor)


def test_tiles_get_smaller_until_the_runtime_gains_too():
    body = "c = Conv<pads=[1,1,1,1]>(a, w) d = Conv<pads=[1,1,1,1]>(c, w) b = Conv<pads=[1,1,1,1]>(d, w)"
    before = between_convolutions(body, rows=200_000, w=(8, 8, 3, 3))
    after = rewrite(before, f"fit-memory:budget={arena(before) // 4}").model
    assert runtime_footprint(load_model(after).graph) <= runtime_footprint(load_model(before).graph) / 2


def test_transformer_layer():
    text = """g (float[1,96,8] x) => (float[1,96,8] y) {
        n = LayerNormalization(x, scale)
        p = MatMul(n, w) h = Reshape(p, heads)
        q = Transpose<perm=[0,2,1,3]>(h) k = Transpose<perm=[0,2,3,1]>(h)
        s = MatMul(q, k) a = Softmax(s) o = MatMul(a, q)
        t = Transpose<perm=[0,2,1,3]>(o) m = Reshape(t, flat) r = Add(x, m)
        u = MatMul(r, up) g = Gelu(u) d = MatMul(g, down) y = Add(r, d) }"""
    weights = {"scale": (8,), "w": (8, 8), "up": (8, 64), "down": (64, 8)}
    fit(parse(text, 20, heads=[1, 96, 2, 4], flat=[1, 96, 8], **weights), 8, tolerance=1e-4)


def test_a_large_output_of_several_planes_is_written_in_place():
    text = "g (float[1,3,64,8] x) => (float[1,3,256,32] y) { a = Conv(x, w) y = DepthToSpace<blocksize=4>(a) }"
    fit(parse(text, w=(48, 3, 1, 1)), 4)


def excited(channels, kernel):
    text = f"""g (float[1,{channels},48,16] x) => (float[1,1,48,16] y) {{
        a = Conv<auto_pad="SAME_UPPER">(x, w) p = GlobalAveragePool(a) b = Mul(a, p) c = Add(a, b)
        y = Conv<auto_pad="SAME_UPPER">(c, v) }}"""
    return parse(text, w=(32, channels, kernel, kernel), v=(1, 32, 9, 9))


def test_a_pooled_tensor_is_freed_piece_by_piece():
    model = excited(8, 3)
    assert arena(check(model, "fit-memory").model, steps=0) < 0.7 * arena(model)
    assert "'a' (96.0 KiB) has to be kept until GlobalAveragePool" in failure(model)


def test_a_cheap_pooled_tensor_is_computed_twice():
    fit(excited(1, 1), 4)


def test_the_op_that_prevents_more_is_named():
    model = between_convolutions("b = CumSum(a, axis)", axis=np.int64(2))
    assert "CumSum 'b' needs 'a' (15.0 KiB) whole" in failure(model)


def test_an_impossible_budget_leaves_the_least():
    model = between_convolutions("b = Relu(a)")
    assert rewrite(model, "fit-memory:budget=1").model == check(model, "fit-memory:budget=min").model


def test_a_tiled_model_is_not_tiled_again():
    assert "already tiled" in failure(fit(between_convolutions("b = Relu(a)"), 2).model)


def test_a_subgraph_reads_a_joined_result():
    text = """g (float[1,1,64,16] x, bool c) => (float[1,1,64,16] y) {
        a = Conv(x, w) b = Conv(a, v)
        y = If(c) <then_branch = t () => (float[1,1,64,16] r) { r = Neg(b) },
                   else_branch = e () => (float[1,1,64,16] s) { s = Abs(b) }> }"""
    fit(parse(text, w=(32, 1, 1, 1), v=(1, 32, 1, 1)), 4)


def test_dynamic_inputs_are_refused():
    check_refused(between_convolutions("b = Relu(a)", rows="H"), "fit-memory", "--dim H=")


def test_a_budget_must_be_a_size():
    with pytest.raises(UsageError, match="not a size"):
        rewrite(between_convolutions("b = Relu(a)"), "fit-memory:budget=lots")


def test_a_tensor_that_was_cut_along_another_axis_is_not_blamed():
    text = """g (float[1,2,128,4] q, float[1,2,4,128] k, float[1,1,128,128] mask) => (float[1,2,128,4] y) {
        s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, q) }"""
    assert "whole" not in failure(parse(text))


def test_a_mask_that_outlasts_a_layer_is_named():
    text = """g (float[1,4,128,4] q, float[1,4,4,128] k, float[1,1,128,128] allowed) => (float[1,4,128,4] y) {
        mask = Softmax<axis=2>(allowed)
        s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) o = MatMul(p, q)
        t = MatMul(o, k) n = Add(t, mask) r = Softmax(n) y = MatMul(r, o) }"""
    assert "'mask' (64.0 KiB)" in failure(parse(text))


def level_chain(depth):
    body = " ".join(f"t{index + 1} = Conv<pads=[1,1,1,1]>(t{index}, w)" for index in range(depth))
    text = f"g (float[1,1,256,4] x) => (float[1,1,256,4] y) {{ t0 = Conv(x, u) {body} y = Conv(t{depth}, v) }}"
    return parse(text, u=(4, 1, 1, 1), w=(4, 4, 3, 3), v=(1, 4, 1, 1))


def test_a_deep_graph_gets_fewer_tiles():
    model = level_chain(150)
    outcome = rewrite(model, "fit-memory:max-copies=900")
    assert arena(outcome.model, steps=0) < arena(model)
    assert outcome.counts["Conv"] <= 900 + 152  # a region's first step only fills the pipeline


def test_a_large_tensor_in_a_subgraph_is_named():
    text = """g (float[64,16] x, bool c) => (float[64,16] y) {
        y = If(c) <then_branch = t () => (float[64,16] r) { q = Neg(x) r = Softmax(q) },
                   else_branch = e () => (float[64,16] s) { s = Abs(x) }> }"""
    assert "'q' (4.0 KiB) is inside If 'y'" in failure(parse(text))


def test_weights_that_are_listed_as_inputs():
    model = between_convolutions("b = Relu(a)", opset=8)
    model.ir_version = 3
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    fit(model, 4)
