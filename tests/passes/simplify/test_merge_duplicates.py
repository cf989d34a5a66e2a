import numpy as np
import pytest

from optimizer.graph.blobs import Blob
from optimizer.testing import check, check_refused, parse, rewrite

PASS = "merge-duplicates"


def pair(first, second, **weights):
    return parse(
        f"g (float[2,3] x, float[2,3] z) => (float[?,?] y) {{ a = {first} b = {second} y = Sub(a, b) }}", **weights
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [("Add(x, z)", "Add(z, x)"), ("Softmax(x)", "Softmax <axis = -1> (x)"), ("Clip(x)", 'Clip(x, "", "")')],
)
def test_equal_nodes(first, second):
    assert len(check(pair(first, second), PASS).ops) == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Div(x, z)", "Div(z, x)"),
        ("Softmax(x)", "Softmax <axis = 0> (x)"),
        ("LeakyRelu <alpha = 0.0> (x)", "LeakyRelu <alpha = -0.0> (x)"),
        ("RandomNormalLike(x)", "RandomNormalLike(x)"),
        ("Dropout(x, half, yes)", "Dropout(x, half, yes)"),
        ("custom.Op(x)", "custom.Op(x)"),
        ("Div(x, zero)", "Div(x, minus_zero)"),
    ],
)
def test_different_or_random_nodes(first, second):
    weights = {"half": np.float32(0.5), "yes": True, "zero": np.float32(0), "minus_zero": np.float32(-0.0)}
    check_refused(pair(first, second, **weights), PASS)


def test_both_outputs_keep_their_names():
    check("g (float[3] x) => (float[3] a, float[3] b) { a = Exp(x) b = Exp(x) }", PASS, ["Exp", "Identity"])


def test_a_branch_uses_the_outer_result_but_not_its_siblings():
    outcome = check(
        """g (float[3] x, bool c) => (float[3] y, float[3] a) {
            a = Exp(x)
            y = If (c) <then_branch = t () => (float[3] p) { e = Exp(x) n = Neg(x) p = Add(e, n) },
                        else_branch = f () => (float[3] q) { q = Neg(x) }>
        }""",
        PASS,
    )
    assert (outcome.counts["Exp"], outcome.counts["Neg"]) == (1, 2)


@pytest.mark.parametrize(("captured", "left"), [("x", 1), ("z", 2)])
def test_subgraphs_are_compared_with_their_captures(captured, left):
    branch = """If (c) <then_branch = t () => (float[3] p) {{ p = Neg({}) }},
        else_branch = e () => (float[3] q) {{ q = Abs(x) }}>"""
    text = f"""g (float[3] x, float[3] z, bool c) => (float[3] y) {{ a = {branch.format("x")}
        b = {branch.format(captured)} y = Add(a, b) }}"""
    assert rewrite(parse(text), PASS).counts["If"] == left


@pytest.mark.parametrize("width", [3, 2000])
def test_equal_weights(width):
    weight = np.arange(width, dtype=np.float32)
    other = np.append(weight[:-1], np.float32(-1))
    text = f"g (float[{width}] x) => (float[{width}] y) {{ a = Add(x, A) b = Mul(a, B) y = Sub(b, C) }}"
    model = check(parse(text, A=weight, B=weight, C=other), PASS).model
    assert [tensor.name for tensor in model.graph.initializer] == ["A", "C"]


def test_equal_constant_outputs_settle():
    model = parse("g () => (int64[64] a, int64[64] b) { a = Identity(W) b = Identity(W) }", W=np.arange(64))
    check(model, None, [])


def test_an_overridable_weight_is_not_merged():
    text = "g (float[3] x, float[3] B) => (float[3] y) { a = Add(x, A) y = Mul(a, B) }"
    check_refused(parse(text, A=np.ones(3, np.float32), B=np.ones(3, np.float32)), PASS)


def test_weights_that_differ_early_are_not_read(monkeypatch):
    lengths, read = [], Blob.read
    model = parse("g () => (float[?] y) { y = Concat <axis = 0> (A, B, C) }", A=(5000,), B=(5000,), C=(6000,))
    monkeypatch.setattr(Blob, "read", lambda blob: lengths.append(blob.length) or read(blob))
    monkeypatch.setattr("optimizer.testing.to_model_proto", lambda skeleton: None)
    assert rewrite(model, PASS).fired == []
    assert lengths == [256, 256]
