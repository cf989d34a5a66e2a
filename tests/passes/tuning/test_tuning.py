import numpy as np
import pytest

from optimizer.testing import check, check_refused, parse

ONE_HOT = """g (int32[N,5] i) => (float[N,5,3] y) {
    u = Unsqueeze(i, last) e = Equal(u, classes) h = Cast<to = 1>(e) m = MatMul(h, w) %s }"""
CLASSES = {"last": np.int64([2]), "classes": np.arange(4, dtype=np.int32), "w": (4, 3), "b": (1, 1, 3)}
INDICES = np.array([[0, 3, 4, -1, -5], [2**31 - 1, -(2**31), 1, 2, -4]])


def test_a_one_hot_product_and_its_activation_become_a_table():
    model = parse(ONE_HOT % "a = Add(m, b) t = Tanh(a) y = Mul(a, t)", **CLASSES)
    outcome = check(model, None, target="onnxruntime", feeds={"i": np.int32(INDICES)})
    assert outcome.ops[-1] == "Gather" and not {"MatMul", "Tanh", "Mul"} & set(outcome.ops)


def test_the_one_hot_op_counts_negative_indices_from_the_end():
    text = "g (int64[N,5] i) => (float[N,5,3] y) { h = OneHot(i, depth, values) y = MatMul(h, w) }"
    model = parse(text, depth=np.int64(4), values=np.float32([0, 1]), w=(4, 3))
    check(model, "one-hot-to-gather", feeds={"i": INDICES})


def test_a_follower_that_mixes_in_another_tensor_stays():
    model = parse(ONE_HOT % "r = Relu(m) f = Cast<to = 1>(u) y = Add(r, f)", **CLASSES)
    assert check(model, ["one-hot-to-gather", "fold-constants"]).ops[-3:] == ["Gather", "Cast", "Add"]


@pytest.mark.parametrize(
    ("weights", "reason"),
    [({"w": np.full((4, 3), np.inf, np.float32)}, "not finite"), ({"classes": np.int32([0, 1, 1, 3])}, None)],
)
def test_no_table_for_what_is_no_plain_choice_of_rows(weights, reason):
    check_refused(parse(ONE_HOT % "y = Relu(m)", **CLASSES | weights), "one-hot-to-gather", reason)


def between_convs(middle, channels=16):
    body = f"c = Conv(x, v) r = Relu(c) {middle} y = Conv<pads = [1, 1, 1, 1]>(s, w)"
    text = f"g (float[N,2,5,5] x) => (float[N,2,5,5] y) {{ {body} }}"
    return parse(text, v=(channels, 2, 1, 1), w=(2, channels, 3, 3), k=np.float32(0.5), each=(channels, 1, 1), row=(5,))


def test_a_scale_and_shift_between_convs_become_one_more():
    model = between_convs("m = Mul(r, each) s = Add(k, m)")
    check(model, ["scale-to-conv", "fuse-weights"], ["Conv", "Relu", "Conv", "Conv"])


@pytest.mark.parametrize("model", [between_convs("s = Add(r, k)", 12), between_convs("s = Add(r, row)")])
def test_a_shift_stays_where_the_layout_would_not(model):
    check_refused(model, "scale-to-conv")


def conv(x, w, settings="group = 1", tail="y = Neg(c)"):
    result = ",".join("?" * len(w))
    return parse(f"g (float[{x}] x) => (float[{result}] y) {{ c = Conv<{settings}>(x, w, b) {tail} }}", w=w, b=w[:1])


@pytest.mark.parametrize(
    "model",
    [
        conv("N,8,64,64", (1, 8, 5, 5), "pads = [2, 1, 0, 2]"),
        conv("N,32,96,96", (3, 32, 3, 3), "dilations = [2, 2], strides = [2, 1]"),
        conv("N,1,1,9000", (1, 1, 1, 256), 'strides = [1, 2], auto_pad = "SAME_UPPER"'),
    ],
)
def test_a_narrow_conv_gets_more_filters(model):
    assert check(model, "split-narrow-conv").counts["Conv"] == 1


def test_a_narrow_conv_at_dynamic_sizes():
    feeds = [{"x": np.float32(np.random.default_rng(0).normal(size=(1, 32, size, 4)))} for size in (1, 9)]
    check(conv("N,32,H,W", (1, 32, 3, 3), "pads = [1, 1, 1, 1]"), "split-narrow-conv", feeds=feeds)


@pytest.mark.parametrize(
    "model", [conv("1,8,64,64", (16, 8, 5, 5)), conv("1,8,9,9", (1, 8, 5, 5)), conv("1,512,64,64", (1, 512, 1, 1))]
)
def test_a_wide_small_or_pointwise_conv_stays(model):
    check_refused(model, "split-narrow-conv")


@pytest.mark.parametrize(
    "model",
    [
        conv("N,64,4", (48, 64, 3), "pads = [1, 1]"),
        conv("N,64,7", (48, 64, 3), "dilations = [2], strides = [2], pads = [0, 1]"),
        conv("N,1,832", (40, 1, 256), "strides = [128]"),
    ],
)
def test_a_short_conv_becomes_a_product(model):
    assert "Conv" not in check(model, "short-conv-to-matmul").counts


def test_a_long_conv_stays_and_so_does_one_before_a_step():
    check_refused(conv("N,64,11", (48, 64, 3)), "short-conv-to-matmul")
    check_refused(conv("N,64,4", (48, 64, 3), tail="y = Floor(c)"), "short-conv-to-matmul", "whole step")


def attention(length, extra=""):
    return parse(
        f"""g (float[1,4,{length},2] q, float[1,4,2,{length}] k, float[1,1,{length},2] v, float[{length}] mask)
        => (float[1,4,{length},2] y {extra})
        {{ p = MatMul(q, k) m = Add(mask, p) s = Softmax(m) y = MatMul(s, v) }}"""
    )


def test_long_attention_goes_head_by_head():
    assert check(attention(1024), "split-heads").counts == {
        "Split": 2,
        "MatMul": 8,
        "Add": 4,
        "Softmax": 4,
        "Concat": 1,
    }
    check_refused(attention(64), "split-heads")
    check_refused(attention(1024, ", float[1,4,1024,1024] p"), "split-heads")


def test_tied_weights_are_read_as_they_are():
    body = "e = Gather(w, i) t = Transpose(w) y = MatMul(e, t)"
    text = f"g (int64[N,L] i) => (float[N,L,600] y) {{ {body} }}"
    feeds = [{"i": np.ones(shape, np.int64)} for shape in ((2, 3), (2, 0))]
    outcome = check(parse(text, w=(600, 8)), None, target="opencv", feeds=feeds)
    assert "Gemm" in outcome.ops and "Transpose" not in outcome.ops
    check_refused(parse(text, 13, w=(600, 8)), "tied-weights-to-gemm", "allowzero")
