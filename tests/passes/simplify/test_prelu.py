import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.testing import check, check_refused, parse
from tests.passes.drafts import Draft


def spelt(body="s = Mul(r, a) y = Sub(p, s)", a=0.25, x="float[2,3]", outputs="", dtype=np.float32):
    text = f"g ({x} x) => ({x.partition('[')[0]}[?,?] y{outputs}) {{ p = Relu(x) n = Neg(x) r = Relu(n) {body} }}"
    return parse(text, a=np.asarray(a, dtype))


@given(st.data())
def test_any_spelling(data):
    draft = Draft(data, ("float32", "float16"))
    shape = draft.integers(2, 4, draft.integer(1, 4))
    x = draft.input(shape, [0])

    def either_order(op, *operands):
        return draft.op(op, *(operands if draft.flag() else operands[::-1]))

    def negated(value):
        form = draft.pick("Neg", "Mul", "Sub")
        if form == "Mul":
            return either_order("Mul", value, draft.constant(-1))
        return draft.op(form, draft.constant(0) if form == "Sub" else None, value)

    slope = [draft.pick(1, size) for size in shape[draft.integer(1, len(shape)) :]]
    term = draft.op("Relu", negated(x))
    for step in draft.draw(st.permutations(["scale", "negate"]))[: draft.integer(1, 2)]:
        term = negated(term) if step == "negate" else either_order("Mul", term, draft.weight(*slope))
    positive = draft.op("Relu", x)
    y = draft.op("Sub", positive, term) if draft.flag() else either_order("Add", positive, term)
    assert set(draft.check("fuse-prelu", y).counts) - {"If"} in ({"LeakyRelu"}, {"PRelu"})


@pytest.mark.parametrize(("slope", "op"), [(0.25, "LeakyRelu"), ([2, 2, 2], "LeakyRelu"), ([1, 2, 3], "PRelu")])
def test_one_number_makes_a_leaky_relu(slope, op):
    check(spelt(a=slope), "fuse-prelu", [op])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (spelt("s = Mul(r, a) y = Sub(s, p)"), None),
        (spelt("m = Mul(x, a) s = Relu(m) y = Sub(p, s)"), None),
        (spelt("s = Mul(r, x) y = Sub(p, s)"), "not constant"),
        (spelt(outputs=", float[2,3] r"), "read elsewhere"),
        (spelt(outputs=", float[2,3] p"), "read elsewhere"),
        (spelt(a=[1, 2, 3], x="float[2,1]"), "larger shape"),
        (spelt(a=np.inf), "not finite"),
        (spelt(x="double[2,3]", dtype=np.float64), "only float32"),
    ],
)
def test_refusals(model, reason):
    check_refused(model, "fuse-prelu", reason)


def chosen(body, a):
    return parse(f"g (float[N,3] x) => (float[N,3] y) {{ m = Mul(x, a) {body} }}", a=np.float32(a), z=np.float32(0))


@pytest.mark.parametrize(
    ("body", "a", "op"),
    [
        ("c = Greater(x, z) y = Where(c, x, m)", 2, "LeakyRelu"),
        ("c = LessOrEqual(x, z) y = Where(c, m, x)", [0.1, -2, 0], "PRelu"),
        ("y = Max(m, x)", 0.2, "LeakyRelu"),
    ],
)
def test_a_choice(body, a, op):
    check(chosen(body, a), "recognize-ops", [op])


@pytest.mark.parametrize(
    ("body", "a"),
    [
        ("c = Greater(x, z) y = Where(c, m, x)", 0.2),
        ("c = Greater(x, a) y = Where(c, x, m)", 0.2),
        ("y = Max(m, x)", 2),
    ],
)
def test_another_choice(body, a):
    check_refused(chosen(body, a), "recognize-ops")
