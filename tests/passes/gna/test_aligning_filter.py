import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from optimizer.testing import check, check_refused, parse
from tests.passes.drafts import Draft
from tests.passes.gna.checker import violations

PASS = "insert-aligning-filter"


def crop(start, end, x="float[1,100]"):
    bounds = {"s": np.array([start]), "e": np.array([end]), "a": np.array([1])}
    return parse(f"g ({x} x) => ({x.partition('[')[0]}[1,?] y) {{ y = Slice(x, s, e, a) }}", **bounds)


@pytest.mark.parametrize(("start", "end", "window"), [(40, 50, 24), (90, 100, 36)])
def test_the_window_is_aligned_and_within_the_input(start, end, window):
    model = check(crop(start, end), PASS, ["Slice", "MatMul"]).model
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    assert weights[model.graph.node[0].input[1]].tolist() == [start - start % 32]
    assert weights[model.graph.node[1].input[1]].shape == (window, 10)


@given(st.data())
def test_any_unaligned_part(data):
    draft = Draft(data, ("float32", "float16", "float64"))
    outer, inner = draft.integers(2, 3, draft.integer(0, 2)), [draft.pick(1, 3, 5) for _ in range(draft.integer(0, 2))]
    start = draft.pick(0, 32) + draft.integer(1, 31)
    size, axis = start + draft.integer(1, 20), len(outer)
    x = draft.input([*outer, size, *inner], range(min(axis, 1)))
    if draft.opset >= 11 and draft.flag():
        axis = -1 - len(inner)
    if draft.flag():
        middle = draft.integer(1, size - start)
        sizes = [part for part in (start, middle, size - start - middle) if part]
        outputs = draft.op("Split", x, outputs=len(sizes), axis=axis, split=sizes)
    else:
        step = draft.pick(1, 1, 3, -2) if draft.opset >= 10 else 1
        end = draft.integer(start + 1, size + 2) if step > 0 else draft.integer(0, start - 1)
        cuts = [(draft.pick(start, start - size), end, axis, step), *[(0, 1, 0, 1)] * (bool(outer) and draft.flag())]
        settings = dict(zip(("starts", "ends", "axes", "steps"), zip(*cuts, strict=True), strict=True))
        outputs = [
            draft.op("Slice", x, **{name: items for name, items in settings.items() if name != "steps" or step != 1})
        ]
    model = draft.check(PASS, *outputs).model
    assert "alignment" not in dict(violations(model, draft.feeds))


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (crop(32, 50), "", None),
        (crop(5, 5), "", None),
        (crop(40, 50, "int64[1,100]"), "", None),
        (crop(40, 50, "bfloat16[1,100]"), "", "bfloat16"),
        (crop(40, 50, "float[1,L]"), "", "--input-shape"),
        (crop(40, 50), ":max-size=900", "max-size=960"),
    ],
)
def test_refusals(model, options, reason):
    check_refused(model, PASS + options, reason)


def test_a_dynamic_bound_on_another_axis_is_refused():
    text = """g (float[N,64] x, float[M] other) => (float[?,10] y)
        <int64[2] starts = {0, 40}, int64[1] fifty = {50}, int64[2] axes = {0, 1}> {
        rows = Shape(other)  ends = Concat<axis=0>(rows, fifty)  y = Slice(x, starts, ends, axes) }"""
    check_refused(text, PASS, "bounds are dynamic")
