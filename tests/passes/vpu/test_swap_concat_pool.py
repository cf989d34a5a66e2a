import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.testing import check, check_refused, parse
from tests.passes.drafts import Draft, all_nodes

POOL = "MaxPool<kernel_shape=[2,2], strides=[2,2]>"


def after_concat(body, axis=1, outputs="", channels=2):
    inputs = f"float[1,{channels},4,4] a, float[1,2,4,4] b"
    return f"g ({inputs}) => (float[1,?,?,?] y{outputs}) {{ c = Concat<axis={axis}>(a, b) {body} }}"


@given(st.data())
def test_any_activations_and_pool(data):
    draft = Draft(data, ("float32", "float16"))
    rank, channels = draft.integer(1, 3), draft.integers(1, 4, draft.integer(2, 4))
    sizes = draft.integers(3, 5, rank)
    inputs = [draft.input([2, count, *sizes], [0, 2]) for count in channels]
    y = draft.op("Concat", *inputs, axis=draft.pick(1, -1 - rank) if draft.opset >= 11 else 1)
    pooled = draft.flag()
    for _ in range(draft.integer(not pooled, 2)):
        is_silu = pooled and draft.flag()
        y = draft.op("Mul", y, draft.op("Sigmoid", y)) if is_silu else draft.activation(y, [sum(channels)] + [1] * rank)
    if pooled:
        y = draft.op("MaxPool", y, kernel_shape=draft.integers(2, 3, rank), pads=draft.integers(0, 1, 2 * rank))
    assert [*all_nodes(draft.check("swap-concat-pool", y).model.graph)][-1].op_type == "Concat"


def test_it_makes_matches_for_split_conv_pool():
    text = f"""g (float[1,2,8,8] x) => (float[1,16,4,4] y) {{
        a = Conv(x, v)  b = Conv(x, w)  c = Concat<axis=1>(a, b)  r = Relu(c)  y = {POOL}(r) }}"""
    passes = ["swap-concat-pool", "split-conv-pool:limit=512:tiles=4"]
    assert check(parse(text, v=(8, 2, 1, 1), w=(8, 2, 1, 1)), passes).counts["Conv"] == 4


def test_an_activation_moves_even_if_its_pool_cannot():
    model = after_concat(f"r = Relu(c) y = {POOL}(r)", outputs=", float[1,4,4,4] r")
    check(model, "swap-concat-pool", ["Relu", "Relu", "Concat", "MaxPool"])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (after_concat(f"y = {POOL}(c)", axis=2), None),
        (after_concat("y = Softmax<axis=1>(c)"), None),
        (after_concat(f"y = {POOL}(c)", outputs=", float[1,4,4,4] c"), "graph output"),
        (after_concat(f"y, i = {POOL}(c)", outputs=", int64[1,4,2,2] i"), "Indices"),
        (after_concat(f"y = {POOL}(c)", channels="C"), "dynamic"),
    ],
)
def test_refusals(model, reason):
    check_refused(model, "swap-concat-pool", reason)


@pytest.mark.parametrize("follower", [POOL, "Relu"])
def test_a_second_reader_is_blamed_on_the_value_that_it_reads(follower):
    model = after_concat(f"y = {follower}(c) n = Neg(c) z = Exp(n)", outputs=", float[1,4,4,4] z")
    check_refused(model, "swap-concat-pool", "'c' is also read elsewhere")
