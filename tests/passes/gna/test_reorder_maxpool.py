import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.testing import check_refused, parse
from tests.passes.drafts import Draft, all_nodes


@given(st.data())
def test_any_activation_that_never_decreases(data):
    draft = Draft(data, ("float32", "float16"))
    rank = draft.integer(1, 3)
    x = draft.input([2, 2, *draft.integers(4, 6, rank)], [0, 2])
    y = draft.op("Conv", x, draft.weight(3, 2, *draft.integers(1, 2, rank)))
    for _ in range(draft.integer(1, 2)):
        y = draft.activation(y, [3] + [1] * rank)
    window = {"kernel_shape": draft.integers(2, 3, rank), "strides": draft.integers(1, 2, rank)}
    y = draft.op("MaxPool", y, pads=draft.integers(0, 1, 2 * rank), **window)
    ops = [node.op_type for node in all_nodes(draft.check("reorder-maxpool", y).model.graph)]
    assert ops[ops.index("Conv") + 1] == "MaxPool"


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        ("r = Relu(x) y = POOL(r)", "", None),
        ("r = Abs(c) y = POOL(r)", "", "may decrease"),
        ("r = LeakyRelu<alpha=-1.0>(c) y = POOL(r)", "", "may decrease"),
        ("r = PRelu(c, slope) y = POOL(r)", "", "varies within a channel"),
        ("r = Relu(c) y = POOL(r)", ", float[1,2,2] r", "read elsewhere"),
        ("r = Relu(c) y, i = POOL(r)", ", int64[1,2,1] i", "Indices"),
        ("r = Relu(c) y = MaxPool<kernel_shape=[2], dilations=[3], pads=[1,1]>(r)", "", "padding alone"),
    ],
)
def test_refusals(body, outputs, reason):
    text = f"g (float[1,2,2] x) => (float[1,2,1] y{outputs}) {{ c = Conv(x, w) {body} }}"
    model = parse(text.replace("POOL", "MaxPool<kernel_shape=[2]>"), w=(2, 2, 1), slope=np.array([1, 2], "f"))
    check_refused(model, "reorder-maxpool", reason)
