import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.io.load import load_model
from optimizer.testing import check, check_refused, parse
from tests.passes.drafts import Draft

PASS = "tile-scale-shift"


def scaled(x="1,4,5", a=(4, 1), body="m = Mul(x, a) y = Add(m, a)"):
    return parse(f"g (float[{x}] x) => (float[{','.join('?' * len(x.split(',')))}] y) {{ {body} }}", a=a, w=(5, 4))


@given(st.data())
def test_any_broadcast_axes(data):
    draft = Draft(data, ("float32", "float16", "float64"))
    shape = draft.integers(2, 4, draft.integer(3, 5))
    per_sample, spread = draft.flag(), draft.integer(1, len(shape) - 1)
    y = draft.input(shape, [] if per_sample else [0])
    for op in ("Mul", draft.pick("Add", "Sub")):
        sizes = [size if axis != spread and draft.flag() else 1 for axis, size in enumerate(shape)]
        operands = [y, draft.weight(*sizes[draft.integer(int(not per_sample), len(shape)) :])]
        y = draft.op(op, *(operands if draft.flag() else operands[::-1]))
    nodes = load_model(draft.check(PASS, y).model).graph.walk()
    shapes = {value.shape[1:] for node in nodes if node.op in ("Mul", "Add", "Sub") for value in node.inputs}
    assert shapes == {(math.prod(shape[1:]),)}


def test_a_scale_that_stands_alone():
    check(scaled(body="y = Mul(a, x)"), PASS, ["Reshape", "Mul", "Reshape"])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (scaled("4,5"), None),
        (scaled(a=(4, 5)), None),
        (scaled(a=(), body="y = Mul(x, a)"), None),
        (scaled(a=(4,), body="m = MatMul(x, w) y = Add(m, a)"), None),
        (scaled("1,1,5"), "larger"),
        (scaled("1,4,L"), "--input-shape"),
        (scaled("1,4,20000"), "more than the 65,528"),
    ],
)
def test_refusals(model, reason):
    check_refused(model, PASS, reason, target="gna")
