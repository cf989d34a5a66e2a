import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.testing import check, check_refused, parse
from tests.passes.drafts import Draft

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


def test_tiles_of_one_group_share_their_input():
    assert check(conv_then(f"y = {POOL}(c)", 16, 2), SMALL).counts["Slice"] == 2


def test_a_parameter_that_is_used_twice_is_stored_once():
    model = conv_then(f"m = Mul(c, a) s = Add(m, a) l = Mul(s, k) y = {POOL}(l)", a=(8, 1, 1), k=(8, 8))

    def weight_bytes(model):
        return sum(len(tensor.raw_data) for tensor in model.graph.initializer)

    assert weight_bytes(check(model, SMALL).model) == weight_bytes(model)


def test_a_tile_can_be_split_again_under_a_lower_limit():
    tiled = check(conv_then(f"y = {POOL}(c)"), SMALL).model
    assert check(tiled, "split-conv-pool:limit=256:tiles=2").counts["Conv"] == 4


@given(st.data())
def test_any_conv_and_pool(data):
    draft = Draft(data, ("float32", "float16"))
    rank, tile, group = draft.integer(1, 3), draft.integer(1, 4), draft.pick(1, 1, 2, 4)
    channels = tile * draft.pick(4, 8) if group > 1 else tile * draft.integer(2, 4)
    if group == 4 and draft.flag():
        tile = channels // 2
    sizes, kernel = draft.integers(3, 6, rank), draft.pick(1, 3)
    x = draft.input([2, 2 * group, *sizes], [0])
    weights, bias = draft.weight(channels, 2, *[kernel] * rank), draft.weight(channels) if draft.flag() else None
    y = draft.op("Conv", x, weights, bias, group=group, pads=[kernel // 2] * 2 * rank)
    for step in draft.draw(st.lists(st.sampled_from(["activation", "silu", "norm", "shift"]), max_size=2)):
        if step == "activation":
            y = draft.activation(y, [channels] + [1] * rank)
        elif step == "silu":
            y = draft.op("Mul", y, draft.op("Sigmoid", y))
        elif step == "norm":
            statistics = [draft.constant(draft.rng.random(channels) + 0.5) for _ in range(4)]
            y = draft.op("BatchNormalization", y, *statistics)
        else:
            y = draft.op("Add", draft.weight(draft.pick(1, channels), *sizes), y)
    window = {"kernel_shape": draft.integers(2, 3, rank), "strides": draft.integers(1, 2, rank)}
    y = draft.op(draft.pick("MaxPool", "AveragePool"), y, pads=draft.integers(0, 1, 2 * rank), **window)
    limit = tile * math.prod(sizes[:-1]) * 16
    outcome = draft.check(f"split-conv-pool:limit={limit}:tiles={tile}", y)
    assert outcome.counts["Conv"] == channels // tile * (1 + draft.nested)


def test_weights_that_are_filled_in_at_run_time_are_split_too():
    text = f"""g (float[1,4,8,8] x) => (float[1,8,4,4] y) {{
        w = ConstantOfShape<value = float[1] {{0.5}}>(shape)  c = Conv(x, w)  y = {POOL}(c) }}"""
    counts = check(parse(text, shape=np.array([8, 4, 1, 1])), SMALL).counts
    assert (counts["Conv"], counts["ConstantOfShape"]) == (2, 2)
