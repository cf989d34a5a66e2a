import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.testing import check, check_refused, parse
from tests.passes.drafts import Draft, attributes


def conv(group, weights):
    return parse(f"g (float[1,4,5] x) => (float[1,?,?] y) {{ y = Conv<group={group}>(x, w) }}", w=weights)


@given(st.data())
def test_any_grouped_conv(data):
    draft = Draft(data, ("float32", "float16"))
    rank, group = draft.integer(1, 3), draft.integer(2, 4)
    inputs, outputs = draft.integer(2, 3), draft.integer(1, 3) * group
    x = draft.input([2, inputs * group, *draft.integers(5, 7, rank)], range(2 + rank))
    weights = draft.weight(outputs, inputs, *draft.integers(1, 3, rank))
    window = {name: draft.integers(1, 2, rank) for name in ("strides", "dilations")}
    bias = draft.weight(outputs) if draft.flag() else None
    y = draft.op("Conv", x, weights, bias, group=group, pads=draft.integers(0, 2, 2 * rank), **window)
    convs = attributes(draft.check("split-grouped-conv", y).model, "Conv")
    assert [each["group"] for each in convs] == [1] * group * (1 + draft.nested)


def test_the_form():
    check(conv(2, (6, 2, 3)), "split-grouped-conv", ["Split", "Conv", "Conv", "Concat"])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (conv(1, (4, 4, 3)), None),
        (conv(4, (4, 1, 3)), None),
        (conv(2, (3, 2, 3)), "do not divide"),
        ("g (float[1,4,5] x, float[4,2,1] w) => (float[1,4,5] y) { y = Conv<group=2>(x, w) }", "not constant"),
    ],
)
def test_refusals(model, reason):
    check_refused(model, "split-grouped-conv", reason)
