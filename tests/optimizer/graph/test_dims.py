import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from optimizer.graph.dims import (
    MAX_WEIGHT,
    bounds,
    depends_on_data,
    evaluate,
    exact_quotient,
    origins,
    symbol,
    symbols,
    unknown,
    unnamed_symbol,
)
from optimizer.graph.dims.order import at_most, broadcast, maximum, minimum

n, m = symbol("n"), symbol("m")
SIZES = [{"n": a, "m": b} for a, b in itertools.product((0, 1, 2, 3, 7, 12, 600), repeat=2)]
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (minimum, min),
    "max": (maximum, max),
}
trees = st.recursive(
    st.sampled_from(["n", "m", "n", -3, -1, 1, 2, 3, 4, 6, 512]),
    lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner),
    max_leaves=8,
)
thorough = settings(max_examples=8 * settings().max_examples)


def compute(tree, sizes=None):
    """With dimensions, or with plain integers if `sizes` is given. None after a division by zero."""
    if not isinstance(tree, tuple):
        return tree if isinstance(tree, int) else sizes[tree] if sizes else symbol(tree)
    name, left, right = tree[0], compute(tree[1], sizes), compute(tree[2], sizes)
    if left is None or right is None or (name in ("//", "%") and right == 0):
        return None
    return OPERATIONS[name][bool(sizes)](left, right)


@thorough
@given(trees)
def test_arithmetic_and_bounds_agree_with_integers(tree):
    dim = compute(tree)
    for sizes in SIZES:
        if (expected := compute(tree, sizes)) is not None:
            low, high = bounds(dim)
            assert low <= expected <= high
            assert depends_on_data(dim) or evaluate(dim, sizes) == expected


@thorough
@given(trees, trees)
def test_comparisons_and_broadcasts_agree_with_integers(left, right):
    a, b = compute(left), compute(right)
    if a is None or b is None:
        return
    is_ordered, both = at_most(a, b), broadcast(a, b)
    for sizes in SIZES:
        x, y = compute(left, sizes), compute(right, sizes)
        if x is None or y is None:
            continue
        assert not is_ordered or x <= y
        if min(x, y) >= 0 and (x == y or 1 in (x, y)) and not depends_on_data(both):
            assert evaluate(both, sizes) == (y if x == 1 else x)


def test_equal_expressions_compare_equal():
    assert (n + 1) * (n - 1) == n * n - 1
    assert (2 * n * n + n - 1) // (n + 1) == 2 * n - 1
    assert n * m * 768 // (n * 64) == 12 * m
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4
    assert n - n == 0
    assert minimum(minimum(n, 512), 100) == minimum(100, n)
    assert broadcast(n, m) == broadcast(m, broadcast(n, m))
    assert broadcast(minimum(n, 512), n) == n
    assert at_most(n // 2, n) and at_most(minimum(n, 3), maximum(n, m))


def test_nothing_is_assumed_of_sizes():
    assert n // 2 * 2 != n
    assert minimum(n, 512) not in (n, 512)
    assert broadcast(n, m) not in (n, m)
    assert not at_most(1, n)
    assert unknown() != unknown()
    assert exact_quotient(n + 1, n) is None


def test_what_a_dimension_depends_on():
    dim = n * unnamed_symbol("x", 2) // 2
    assert symbols(dim) == ["n", "x[2]"]
    assert origins(dim) == {"x[2]": ("x", 2)}
    assert evaluate(dim, {"n": 3, "x[2]": 5}) == 7
    assert evaluate(dim, {"n": 3}) is None
    assert not depends_on_data(dim) and depends_on_data(dim + unknown())
    assert evaluate(broadcast(n, m), {"n": 2, "m": 3}) is None


def test_growth_is_bounded():
    dim = n + m
    for _ in range(200):
        dim = maximum(dim * dim - m, n) // 3
        assert dim.weight <= MAX_WEIGHT + 1
