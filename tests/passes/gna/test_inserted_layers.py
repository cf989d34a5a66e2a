import numpy as np
import pytest

from optimizer.pipeline import load_target
from optimizer.testing import check, check_refused, parse


def graph(body, outputs="y"):
    declared = ", ".join(f"float[?,?] {name}" for name in outputs.split())
    bounds = {name: np.array([size]) for name, size in {"one": 1, "five": 5, "half": 32, "end": 64}.items()}
    return parse(f"g (float[1,64] x, float[1,64] h) => ({declared}) {{ {body} }}", w=(64, 64), b=(64,), **bounds)


def stateful(*pairs):
    return load_target("gna")._replace(state=pairs)


@pytest.mark.parametrize(
    ("body", "after"),
    [
        (
            "a = MatMul(x, w) c = MatMul(h, w) y = Add(a, c)",
            "a = MatMul(x, w) c = MatMul(h, w) i = Identity(a) y = Add(i, c)",
        ),
        ("a = MatMul(x, w) y = Mul(a, a)", "a = MatMul(x, w) i = Identity(a) y = Mul(i, i)"),
        ("a = MatMul(x, w) y = Concat<axis=1>(x, a)", "a = MatMul(x, w) i = Identity(a) y = Concat<axis=1>(x, i)"),
        ("s = Slice(x, five, end, one) y = Softmax(s)", "s = Slice(x, five, end, one) i = Identity(s) y = Softmax(i)"),
    ],
)
def test_where_an_identity_goes(body, after):
    check(graph(body), "insert-identity", graph(after))


def test_readers_share_an_identity_and_an_activation_keeps_the_wide_result():
    body = "a = MatMul(x, w) {} y = MatMul({a}, w) z = Mul({a}, h) r = Relu(a)"
    after = graph(body.format("i = Identity(a)", a="i"), "y z r")
    assert check(graph(body.format("", a="a"), "y z r"), "insert-identity", after).counts["Identity"] == 1


def test_state_is_narrow():
    check_refused(graph("y = MatMul(h, w)"), "insert-identity")
    check(graph("y = MatMul(h, w)"), "insert-identity", ["MatMul", "Identity"], target=stateful(("y", "h")))


@pytest.mark.parametrize(
    "body",
    [
        "a = MatMul(x, w) c = Add(a, b) y = Relu(c)",
        "a = MatMul(x, w) t = Flatten(a) y = Add(t, h)",
        "s = Shape(x) d = Mul(s, one) e = Mul(d, one) y = Reshape(x, e)",
        "y = Concat<axis=1>(x, h)",
    ],
)
def test_what_already_fits_is_left_alone(body):
    check_refused(graph(body), ["insert-identity", "insert-copy", "insert-diagonal"])


def test_a_diagonal_goes_on_the_first_input_of_a_narrow_sum():
    after = graph("k = Constant<value=float {1}>() d = Mul(x, k) y = Sub(d, h)")
    check(graph("y = Sub(x, h)"), "insert-diagonal", after)


@pytest.mark.parametrize(
    ("body", "outputs", "copies"),
    [
        ("y = Concat<axis=1>(x, h, x, x)", "y", 2),
        ("f = Flatten(x) y = Concat<axis=1>(x, h) z = Concat<axis=1>(y, f)", "z", 1),
        ("a, c = Split<axis=1>(x) y = Concat<axis=1>(h, c, a)", "y", 2),
        ("a = Slice(x, half, end, one) c = Slice(x, five, end, one) y = Concat<axis=1>(a, c)", "y", 1),
    ],
)
def test_copies_into_a_concat(body, outputs, copies):
    assert check(graph(body, outputs), "insert-copy").counts["Identity"] == copies


@pytest.mark.parametrize(
    "body",
    [
        "z = Concat<axis=1>(x, h) y = Slice(z, half, end, one)",
        "z = Concat<axis=1>(x, h) a, y = Split<axis=1>(z)",
        "y = Tanh(h) z = Concat<axis=1>(x, y)",
        "y = Flatten(x) z = Tanh(h)",
        "y = Tanh(x) z = Mul(h, x)",
    ],
)
def test_copies_into_state(body):
    outcome = check(graph(body, "y z"), "insert-copy", target=stateful(("y", "h")))
    last = outcome.model.graph.node[-1]
    assert (outcome.counts["Identity"], last.op_type, last.output) == (1, "Identity", ["y"])


def test_states_that_swap_go_through_a_buffer():
    model = graph("y = Flatten(x) z = Flatten(h)", "y z")
    assert check(model, "insert-copy", target=stateful(("y", "h"), ("z", "x"))).counts["Identity"] == 3
