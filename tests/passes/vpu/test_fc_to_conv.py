import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.testing import check, check_refused, parse
from tests.passes.drafts import Draft, attributes

FILLED = "g (float[1,4] x) => (float[1,2] y) { w = ConstantOfShape(shape) y = MatMul(x, w) }"


def layer(call, dtype="float", size=4, **weights):
    return parse(f"g ({dtype}[1,{size}] x) => ({dtype}[1,?] y) {{ y = {call} }}", **weights)


@given(st.data())
def test_any_layer(data):
    draft = Draft(data, ("float32", "float16"))
    inputs, outputs, rows = draft.integer(1, 9) ** 2 * draft.integer(1, 3), draft.integer(1, 5), draft.integer(1, 3)
    if draft.flag():
        leading = draft.integers(1, 3, draft.integer(0, 3))
        x = draft.input([*leading, inputs], range(4) if draft.opset >= 14 else [0])
        y = draft.op("MatMul", x, draft.weight(*draft.pick((inputs, outputs), (inputs, outputs), (inputs,))))
    else:
        trans_a, trans_b = draft.integers(0, 1, 2)
        x = draft.input([inputs, rows] if trans_a else [rows, inputs], [0, 1])
        weights = draft.weight(*((outputs, inputs) if trans_b else (inputs, outputs)))
        shape = draft.pick((), (1,), (outputs,), (1, outputs), (rows, 1), (rows, outputs))
        addend = draft.pick(*["constant", "input", None][: 2 if draft.opset < 11 else 3])
        addend = addend and (draft.weight(*shape) if addend == "constant" else draft.input(shape))
        scales = {"alpha": draft.pick(1.0, -0.5), "beta": draft.pick(1.0, 0.0, 2.0)}
        y = draft.op("Gemm", x, weights, addend, transA=trans_a, transB=trans_b, **scales)
    counts = draft.check("fc-to-conv", y).counts
    assert counts["Conv"] and not counts["Gemm"] and not counts["MatMul"]


@pytest.mark.parametrize(("size", "side"), [(512, 8), (25088, 8), (98, 7), (81, 3), (13, 1)])
def test_the_kernel_is_the_largest_that_fits(size, side):
    model = layer("Gemm(x, w, b)", size=size, w=(size, 3), b=(3,))
    outcome = check(model, "fc-to-conv", ["Reshape", "Conv", "Flatten"])
    assert attributes(outcome.model, "Conv") == [{"kernel_shape": [side, side]}]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("g (float[1,4] x, float[4,2] w) => (float[1,2] y) { y = MatMul(x, w) }", None),
        (parse("g (float[1,4] x, float[4,2] w) => (float[1,2] y) { y = MatMul(x, w) }", w=(4, 2)), "--freeze"),
        (layer("MatMul(x, w)", "double", w=np.ones((4, 2))), "only float32"),
        (layer("MatMul(x, w)", w=(4, 0)), "empty"),
        (layer("MatMul(x, w)", w=(2, 4, 3)), "stack of matrices"),
        (parse("g (float[4,2] x) => (float[3,2] y) { y = MatMul(w, x) }", w=(3, 4)), "first factor"),
        (parse(FILLED, shape=np.array([4, 2])), "filled in at run time"),
        (parse("g (float[1,4] x) => (float[1,2] y) { y = MatMul(x, w) }", 6, w=(4, 2)), "below 7"),
        (layer("Gemm<alpha=1000.0>(x, w)", "float16", w=np.full((4, 2), 100, np.float16)), "out of range"),
    ],
)
def test_refusals(model, reason):
    check_refused(model, "fc-to-conv", reason)


def test_empty_rows_keep_their_shape():
    text = "g (float[N,T,4] x) => (float[N,T,3] y) { y = MatMul(x, w) }"
    feeds = [{"x": np.ones((*sizes, 4), np.float32)} for sizes in ((0, 2), (2, 0), (0, 0), (2, 5))]
    check(parse(text, 14, w=(4, 3)), "fc-to-conv", feeds=feeds)
    check_refused(parse(text, 13, w=(4, 3)), "fc-to-conv", "pass --opset 14")
