import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.testing import assert_equivalent, check, check_refused, rewrite
from tests.passes.simplify.cases import OPSETS, call, graph

PASS = "merge-slices"
X = "float[N,6] x"
END = 2**63 - 1


def cut(start, end, source="x", axis=1):
    return f"Slice({source}, [{start}], [{end}], [{axis}])"


@pytest.mark.parametrize(
    ("body", "after"),
    [
        (f"a = {cut(1, 5)} y = {cut(1, -1, 'a', -1)}", ["Slice"]),
        (f"a = Slice(x, [-1], [{-END}], [1], [-2]) y = {cut(1, END, 'a', 0)}", ["Slice"]),
        (f"a = {cut(-1, END)} y = Squeeze(a, [1])", ["Gather"]),
        ("a = Gather<axis=1>(x, -2) y = Unsqueeze(a, [-1])", ["Gather"]),
        (f"r = Relu(x) c = Concat<axis=1>(x, r) y = {cut(6, 12, 'c')}", ["Relu"]),
        ("r = Relu(x) c = Concat<axis=1>(x, r) a, b = Split<axis=1>(c) y = Sub(a, b)", ["Relu", "Sub"]),
        ("r = Relu(x) c = Concat<axis=1>(x, r) y = Concat<axis=-1>(r, c, x)", ["Relu", "Concat"]),
        ("a, b = Split<axis=1>(x) y = Concat<axis=1>(a, b, x)", ["Concat"]),
        (f"a = {cut(0, 2)} b = {cut(2, END)} c = Concat<axis=1>(a, b) y = Relu(c)", ["Relu"]),
        (f"a = {cut(1, 2)} b = {cut(2, 4)} y = Concat<axis=1>(a, b)", ["Slice"]),
        ("a = Pad(x, [0,1,2,0], 3.0) y = Pad(a, [1,1,0,4], 3.0)", ["Pad"]),
        ("a = Gather<axis=1>(x, [0,1,2]) b = Gather<axis=1>(x, [3,4,-1]) y = Sub(b, a)", ["Split", "Sub"]),
    ],
)
def test_pieces_merge(body, after):
    check(graph(X, body), PASS, after)


@pytest.mark.parametrize("opset", OPSETS)
def test_slices_become_a_split(opset):
    a, b = (call("Slice", "x", opset, starts=[start], ends=[end], axes=[1]) for start, end in ((0, 2), (2, END)))
    model = graph(X, f"b = {b} r = Relu(b) a = {a}", "r a", opset)
    check(model, PASS, ["Split", "Relu"], feeds=[{"x": np.random.default_rng(0).random((n, 6), "f")} for n in (0, 3)])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"a = {cut(0, 3)} b = {cut(2, 5)} y = Sub(a, b)", None),
        (f"a = {cut(0, 1, axis=0)} b = {cut(1, END, axis=0)} y = Sub(a, b)", None),
        ("a = Slice(x, [0], [6], [1], [2]) b = Slice(x, [1], [6], [1], [2]) y = Concat<axis=1>(a, b)", None),
        (f"a = {cut(-3, END, axis=0)} y = {cut(1, 2, 'a', 0)}", "dynamic size"),
        (f"a = Slice(x, [4], [0], [1], [-1]) y = {cut(1, 2, 'a')}", "backwards"),
        ("a, b = Split<axis=1>(x) y = Concat<axis=1>(b, a)", None),
        ("a, b = Split<axis=1>(x) y = Concat<axis=0>(a, b)", None),
        ("c = Concat<axis=1>(x, x) y = Concat<axis=0>(c, c)", None),
        ("c = Concat<axis=1>(x, x) y, b = Split<axis=1>(c, [5,7])", None),
        ("a = Pad(x, [0,1,0,0], 3.0) y = Pad(a, [0,1,0,0])", "different values"),
        ("a = Pad(x, [0,-1,0,0]) y = Pad(a, [0,1,0,0])", "crops"),
        ('a = Pad<mode="reflect">(x, [0,1,0,0]) y = Pad<mode="reflect">(a, [0,1,0,0])', None),
    ],
)
def test_look_alikes_stay(body, reason):
    check_refused(graph(X, body), PASS, reason)


BOUND = st.integers(-8, 8) | st.sampled_from([END, -END])
CUT = st.tuples(BOUND, BOUND, st.sampled_from([1, 1, 1, 2, -1]))


@given(CUT, CUT, st.booleans())
def test_random_nested_slices(first, second, is_dynamic):
    body = "a = Slice(x, [{}], [{}], [0], [{}]) y = Slice(a, [{}], [{}], [0], [{}])".format(*first, *second)
    model = graph(f"float[{'N' if is_dynamic else 6}] x", body)
    feeds = [{"x": np.arange(size, dtype="f")} for size in ((0, 1, 6, 20) if is_dynamic else (6,))]
    assert_equivalent(model, rewrite(model, ["remove-no-ops", PASS]).model, feeds)


def test_a_deep_tree_of_concats_takes_one_rewrite():
    body = " ".join(f"v{index + 1} = Concat<axis=0>(v{index}, x)" for index in range(1500))
    assert rewrite(graph("float[1] x, float[1] v0", body, "v1500"), PASS).fired == ["merge-concats"]
