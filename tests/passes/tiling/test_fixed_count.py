import numpy as np
import pytest

from optimizer.io.load import load_model
from optimizer.ops.cost import graph_macs
from optimizer.testing import check, check_refused, parse
from tests.passes.tiling.test_random_networks import arena


def between_convolutions(body, rows=40, opset=17, **weights):
    """`body` turns a, which is [1, 8, rows, 12], into b, which has 8 channels."""
    text = f"""g (float[1,2,{rows},12] x) => (float[1,1,?,?] y) {{
        a = Conv<pads=[1,1,1,1]>(x, first)
        {body}
        y = Conv<pads=[1,1,1,1]>(b, last) }}"""
    return parse(text, opset, first=(8, 2, 3, 3), last=(1, 8, 3, 3), **weights)


def macs(model):
    return graph_macs(load_model(model).graph)


ROW_CASES = {
    "strided": ("b = Conv<strides=[3,2], dilations=[2,1], pads=[3,0,1,1]>(a, w)", {"w": (8, 8, 3, 2)}),
    "auto_pad": ('b = Conv<strides=[2,2], auto_pad="SAME_LOWER">(a, w)', {"w": (8, 8, 3, 3)}),
    "overlapping_deconv": ("b = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(a, w, c)", {"w": (8, 8, 4, 4), "c": (8,)}),
    "sparse_deconv": ("b = ConvTranspose<strides=[3,1], output_padding=[2,0]>(a, w)", {"w": (8, 8, 2, 1)}),
    "ceil_mode": ("b = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)", {}),
    "resize": ('b = Resize<mode="cubic">(a, "", s)', {"s": np.float32([1, 1, 2, 1.5])}),
    "pad": ('b = Pad<mode="reflect">(a, p)', {"p": [0, 0, 25, 1, 0, 0, 3, 0]}),
    "space_to_depth": ("c = SpaceToDepth<blocksize=2>(a) b = DepthToSpace<blocksize=2>(c)", {}),
    "channel_split": ("c, d = Split<axis=1>(a, s) b = Concat<axis=1>(d, c)", {"s": [3, 5]}),
    "channel_shuffle": (
        "c = Reshape(a, s) d = Transpose<perm=[0,2,1,3,4]>(c) b = Reshape(d, t)",
        {"s": [1, 2, 4, -1, 12], "t": [0, 8, -1, 12]},
    ),
    "normalizations": (
        "c = BatchNormalization(a, s, s, s, v) d = LRN<size=3>(c) b = Softmax<axis=1>(d)",
        {"s": (8,), "v": np.ones(8, np.float32)},
    ),
    "channel_mean": ("c = ReduceMean<axes=[1]>(a) b = Sub(a, c)", {}),
    "quantized": ("c = QuantizeLinear(a, s) b = DequantizeLinear(c, s)", {"s": np.float32(0.5)}),
}


@pytest.mark.parametrize(("body", "weights"), ROW_CASES.values(), ids=ROW_CASES)
def test_rows_stream_through(body, weights):
    before = between_convolutions(body, **weights)
    outcome = check(before, "tile-rows:tiles=6:limit=0")
    assert outcome.counts["Conv"] >= 8
    assert arena(outcome.model, steps=0) < arena(before)
    assert macs(outcome.model) <= 1.05 * macs(before)


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 18, 23])
def test_every_opset_gets_its_own_form_of_slice_and_split(opset):
    check(
        between_convolutions("c = Conv<pads=[1,1,1,1]>(a, w) b = Add(a, c)", opset=opset, w=(8, 8, 3, 3)), "tile-rows"
    )


def test_tiles_share_their_weights():
    before = between_convolutions("b = Relu(a)")
    after = check(before, "tile-rows:tiles=8").model
    assert [tensor.name for tensor in after.graph.initializer if len(tensor.dims) == 4] == ["first", "last"]


def test_gates_chain_the_steps_and_can_be_left_out():
    before = between_convolutions("b = Conv<pads=[1,1,1,1]>(a, w)", w=(8, 8, 3, 3))
    gated = load_model(check(before, "tile-rows").model)
    later_bands = gated.graph.required_inputs[0].readers[1:]
    assert [node.op for node in later_bands] == ["Pad"] * 3
    assert all(node.input(2).producer is not None for node in later_bands)
    assert "Pad" not in check(before, "tile-rows:gates=false").ops


def test_global_pool_is_summed_in_parts():
    text = "g (float[1,2,37,9] x) => (float[1,8,1,1] y) { a = Conv(x, w) y = GlobalAveragePool(a) }"
    assert check(parse(text, w=(8, 2, 3, 3)), "tile-rows").counts["GlobalAveragePool"] == 4


def test_time_is_tiled_in_one_dimension():
    text = "g (float[1,2,99] x) => (float[1,1,?] y) { a = Conv<dilations=[4]>(x, w) y = Conv<strides=[2]>(a, v) }"
    assert check(parse(text, w=(8, 2, 3), v=(1, 8, 3)), "tile-rows:tiles=3").counts["Conv"] == 6


def test_inverted_bottleneck_accumulates_over_channels():
    text = """g (float[1,4,9,9] x) => (float[1,4,5,5] y) {
        a = Conv(x, e, eb)
        b = PRelu(a, slope)
        c = Conv<group=24, strides=[2,2], pads=[1,1,1,1]>(b, d, eb)
        y = Conv(c, p, pb) }"""
    before = parse(text, e=(24, 4, 1, 1), eb=(24,), slope=(24, 1, 1), d=(24, 1, 3, 3), p=(4, 24, 1, 1), pb=(4,))
    outcome = check(before, "tile-channels:tiles=3")
    assert outcome.counts == {"Conv": 9, "PRelu": 3, "Add": 2}
    assert macs(outcome.model) == macs(before)


@pytest.mark.parametrize("name", ["tile-rows", "tile-channels"])
def test_feed_forward_block(name):
    text = """g (float[1,21,8] x) => (float[1,21,8] y) {
        a = MatMul(x, up) b = Add(a, bias) c = Gelu(b) y = MatMul(c, down) }"""
    assert check(parse(text, 20, up=(8, 32), bias=(32,), down=(32, 8)), name).counts["MatMul"] == 8


@pytest.mark.parametrize("name", ["tile-rows", "tile-channels"])
def test_attention_by_queries_or_heads(name):
    text = """g (float[1,4,20,3] q, float[1,4,3,20] k, float[1,4,20,3] v, float[20,20] mask) => (float[1,4,20,3] y) {
        s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v) }"""
    assert check(text, name).counts["Softmax"] == 4


def attention_op(attributes=""):
    text = f"""g (float[1,4,20,8] x, float[1,4,9,8] k, float[20,9] mask) => (float[1,4,20,8] y) {{
        q = Relu(x) y = Attention{attributes}(q, k, k, mask) }}"""
    return parse(text, 23)


@pytest.mark.parametrize("name", ["tile-rows", "tile-channels"])
def test_attention_op(name):
    assert check(attention_op(), name).counts["Attention"] == 4


def test_causal_attention_is_not_cut_by_queries():
    check_refused(attention_op("<is_causal=1>"), "tile-rows", "position of each query")


@pytest.mark.parametrize(
    ("op", "weights", "reason"),
    [
        ("CumSum(a, s)", {"s": np.int64(2)}, "cannot be computed in tiles"),
        ("Softmax<axis=2>(a)", {}, "normalizes over that axis"),
        ("InstanceNormalization(a, s, s)", {"s": (8,)}, "statistics over all rows"),
        ('Resize(a, "", s)', {"s": np.float32([1, 1, 1.5, 1])}, "whole factor"),
        (
            'Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, "", s)',
            {"s": np.float32([1, 1, 2, 2])},
            "depends on the whole size",
        ),
        ('Pad<mode="wrap">(a, s)', {"s": [0, 0, 1, 0, 0, 0, 1, 0]}, "distant rows"),
        ("Slice(a, s, e, i, s)", {"s": [-1], "e": [-99], "i": [2]}, "reverses the rows"),
        ("Conv<pads=[2,0,0,0]>(a, s)", {"s": (8, 8, 1, 1)}, "wholly in the padding"),
        ("Concat<axis=2>(a, a)", {}, "along that axis"),
        ("Reshape(a, s)", {"s": [1, 8, 480, 1]}, "merges or divides"),
    ],
)
def test_ops_that_need_all_rows_are_refused(op, weights, reason):
    text = f"g (float[1,2,40,12] x) => (float[1,8,?,?] y) {{ a = Conv(x, w) y = {op} }}"
    check_refused(parse(text, 19, w=(8, 2, 1, 1), **weights), "tile-rows", reason)


def test_half_precision_is_not_summed_in_parts():
    text = "g (float16[1,8] x) => (float16[1,8] y) { a = MatMul(x, up) y = MatMul(a, down) }"
    ones = np.ones((8, 32), np.float16)
    check_refused(parse(text, up=ones, down=ones.T), "tile-channels", "lose precision")


def test_dynamic_rows_are_refused():
    check_refused(between_convolutions("b = Relu(a)", rows="H"), "tile-rows", "--dim H=")


def test_tensors_within_the_limit_stay_whole():
    check_refused(between_convolutions("b = Relu(a)"), "tile-rows:limit=1MB")
