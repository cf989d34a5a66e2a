import numpy as np
import pytest

from tests.harness import check, check_refused, parse

SMALL = "split-conv-pool:limit=512:tiles=4,2"
POOL = "MaxPool<kernel_shape=[2,2], strides=[2,2]>"


def conv_then(body, channels=8, group=1, outputs="float[N,?,4,4] y", size="8,8", **weights):
    text = f"g (float[N,4,{size}] x) => ({outputs}) {{ c = Conv<pads=[1,1,1,1], group={group}>(x, w, b) {body} }}"
    return parse(text, w=(channels, 4 // group, 3, 3), b=(channels,), **weights)


def test_each_branch_is_whole_before_the_next_begins():
    outcome = check(conv_then(f"r = Relu(c) y = {POOL}(r)"), SMALL, ["Conv", "Relu", "MaxPool"] * 2 + ["Concat"])
    assert outcome.model.graph.node[3].name == "c@tile=2/2"


def test_parameters_of_channelwise_ops_are_sliced():
    body = f"n = BatchNormalization(c, s, s, s, v) p = PRelu(n, a) g = Sigmoid(p) m = Mul(p, g) y = {POOL}(m)"
    check(conv_then(body, s=(8,), v=np.arange(1, 9, dtype="f"), a=(8, 1, 1)), SMALL)


@pytest.mark.parametrize(("channels", "group"), [(8, 2), (16, 2), (8, 4)])
def test_groups_are_tiled_on_their_boundaries(channels, group):
    assert check(conv_then(f"y = {POOL}(c)", channels, group), SMALL).counts["Conv"] == channels // 4


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (conv_then(f"y = {POOL}(c)", 4), "already fits"),
        (conv_then(f"y = {POOL}(c)", 7), "no tile size divides"),
        (conv_then(f"y = {POOL}(c)", size="32,32"), "does not fit the limit"),
        (conv_then(f"y = {POOL}(c)", size="H,W"), "--input-shape"),
        (conv_then(f"y, i = {POOL}(c)", outputs="float[N,8,4,4] y, int64[N,8,4,4] i"), "Indices"),
        (conv_then(f"y = {POOL}(c)", outputs="float[N,8,4,4] y, float[N,8,8,8] c"), "graph output"),
        (conv_then(f"y = {POOL}(c) z = Softmax(c)"), "read elsewhere"),
        (conv_then(f"y = {POOL}(c) z = {POOL}(c)"), "more than one pool"),
        (f"g (float[1,4,9,9] x, float[8,4,1,1] w) => (float y) {{ c = Conv(x, w) y = {POOL}(c) }}", "not constant"),
    ],
)
def test_refusals(model, reason):
    check_refused(model, SMALL, reason)
