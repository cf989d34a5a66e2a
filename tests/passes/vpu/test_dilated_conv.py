import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.io.load import load_model
from optimizer.pipeline import load_target
from optimizer.targets.limits import find_violations
from optimizer.testing import check, check_refused, parse
from tests.passes.drafts import Draft, attributes

PASS = "dilated-conv-to-dense"


def conv(settings="", size="9,9", w=(4, 4, 3, 3)):
    return parse(f"g (float[N,4,{size}] x) => (float[N,4,?,?] y) {{ y = Conv<dilations=[2,2]{settings}>(x, w) }}", w=w)


@given(st.data())
def test_any_dilated_conv(data):
    draft = Draft(data, ("float32", "float16"))
    rank, group = draft.integer(1, 3), draft.integer(1, 2)
    dilations = draft.draw(st.permutations([draft.integer(2, 4), *draft.integers(1, 3, rank - 1)]))
    kernel, pads = draft.integers(1, 3, rank), draft.integers(0, 3, 2 * rank)
    spans = [dilation * (side - 1) + 1 for dilation, side in zip(dilations, kernel, strict=True)]
    sizes = [max(span - pads[axis] - pads[rank + axis], 1) + draft.integer(0, 5) for axis, span in enumerate(spans)]
    x = draft.input([2, 2 * group, *sizes], [0])
    weights = draft.weight(2 * group, 2, *kernel) if draft.flag() else draft.input([2 * group, 2, *kernel])
    bias = draft.weight(2 * group) if draft.flag() else None
    y = draft.op(
        "Conv", x, weights, bias, group=group, dilations=dilations, pads=pads, strides=draft.integers(1, 3, rank)
    )
    assert not any("dilations" in each for each in attributes(draft.check(PASS, y).model, "Conv"))


@pytest.mark.parametrize("model", [conv(), conv(", strides=[2,2]"), conv(", group=2", w=(4, 2, 3, 3))])
def test_the_result_is_a_hardware_conv(model):
    target = load_target("vpu")
    target = target._replace(limits=target.limits._replace(fixed_shapes=False))
    assert find_violations(load_model(model), target)
    assert find_violations(load_model(check(model, None, target=target).model), target) == []


@pytest.mark.parametrize(
    ("model", "reason"),
    [(conv(size="H,W"), "--input-shape"), (conv(size="4,4"), "smaller than"), (conv(", strides=[1,2]"), "either")],
)
def test_refusals(model, reason):
    check_refused(model, PASS, reason, target="vpu")
