import numpy as np
import pytest

from optimizer.testing import check, check_refused, rewrite
from tests.passes.simplify.recognize.spelling import spell

PASS = "recognize-attention"
X = ["b", 3, "s", 8]
HALVES = "a = Slice(x, [0], [4], [-1]); b = Slice(x, [4], [99], [-1])\n"
ALTERNATE = "a = Slice(x, [0], [8], [-1], [2]); b = Slice(x, [1], [8], [-1], [2])\n"
DOUBLED = "w = Concat(f, f, axis=-1); cos = Cos(w); sin = Sin(w) * 0.5\n"
COPY = "y = x * cos + sin * Concat(Neg(b), a, axis=-1)"
PAIRS = "y = Concat(a * f - b * g, g * a + b * f, axis=-1)"


def interleave(first, second):
    return f"Reshape(Concat(Unsqueeze({first}, [-1]), Unsqueeze({second}, [-1]), axis=-1), [0, 0, 0, 8])"


def assert_rotary(model):
    outcome = check(model, PASS)
    assert outcome.counts["RotaryEmbedding"] == 1
    assert not {"Add", "Neg", "Sub"} & set(outcome.ops)
    return outcome


@pytest.mark.parametrize("halves", [HALVES, "a, b = Split(x, axis=-1, num_outputs=2)\n"])
@pytest.mark.parametrize(
    ("shape", "angles"),
    [
        (X, ["s", 4]),
        (X, [4]),
        (X, [1, 1, "s", 4]),
        (X, ["b", 1, "s", 4]),
        (["b", "s", 3, 8], ["s", 1, 4]),
        (["b", "s", 8], ["s", 4]),
    ],
)
def test_halves(halves, shape, angles):
    assert_rotary(spell(halves + DOUBLED + COPY, x=shape, f=angles))
    assert_rotary(spell(halves + PAIRS, x=shape, f=angles, g=angles))


def test_even_and_odd_features():
    twice = "w = Reshape(Expand(Unsqueeze(f, [-1]), [2]), [0, 8])\n"
    copy = f"y = x * Cos(w) + {interleave('Neg(b)', 'a')} * Sin(w)"
    assert_rotary(spell(ALTERNATE + twice + copy, x=X, f=["s", 4]))
    columns = "p = Reshape(x, [0, 0, 0, 4, 2]); a = Gather(p, zero, axis=-1); b = Gather(p, one, axis=-1)\n"
    for parts in (ALTERNATE, columns):
        program = parts + "y = " + interleave("a * f - b * g", "a * g + b * f")
        assert_rotary(spell(program, weights={"zero": np.int64(0), "one": np.int64(1)}, x=X, f=["s", 4], g=["s", 4]))


def test_stored_tables():
    half = np.random.default_rng(0).standard_normal((9, 4)).astype(np.float32)
    lookup = "cos = Gather(c, p); sin = Gather(s, p)\n"
    weights = {"c": np.tile(np.cos(half), 2), "s": np.tile(np.sin(half), 2)}
    assert_rotary(spell(HALVES + lookup + COPY, weights=weights, x=X, p=("int64", ["s"])))
    unpaired = spell(HALVES + lookup + COPY, weights=weights | {"s": (9, 8)}, x=X, p=("int64", ["s"]))
    check_refused(unpaired, PASS, "same angle for both features")


def test_only_the_leading_features():
    program = "x, rest = Split(u, [8, 2], axis=3)\n" + HALVES + PAIRS.replace("y =", "r =")
    model = spell(program + "; y = Concat(r, rest, axis=3)", u=[2, 3, 5, 10], f=[2, 1, 5, 4], g=[2, 1, 5, 4])
    assert check(model, PASS).ops == ["Squeeze", "Squeeze", "RotaryEmbedding"]


def test_the_split_into_heads_goes_on_to_attention():
    program = """x = Transpose(Reshape(u, [0, 0, 3, 8]), perm=[0, 2, 1, 3]); r = RotaryEmbedding(x, f, g)
    y = Reshape(Transpose(Attention(r, Transpose(Reshape(k, [0, 0, 3, 8]), perm=[0, 2, 1, 3]),
    Transpose(Reshape(v, [0, 0, 3, 8]), perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3]), [0, 0, 24])"""
    model = spell(program, **{name: ["b", "s", 24] for name in "ukv"}, f=["b", "s", 4], g=["b", "s", 4])
    check(model, PASS, ["RotaryEmbedding", "Attention"])


@pytest.mark.parametrize(
    ("program", "settings", "reason"),
    [
        (HALVES + DOUBLED + COPY, {"opset": 22}, "pass --opset 23"),
        (HALVES + DOUBLED + COPY, {"f": [3, "s", 4], "x": ["b", 3, "s", 8]}, "differ between heads"),
        (HALVES + DOUBLED + COPY, {"f": [2, 1, 1, "s", 4]}, "add axes"),
        (HALVES + DOUBLED + COPY, {"f": ["s", 1, 4], "x": ["b", "s", "h", 8]}, "number of heads is dynamic"),
        (HALVES + COPY, {"cos": ["s", 8], "sin": ["s", 8]}, "same angle for both features"),
        (HALVES + PAIRS, {"f": ["s", 1], "g": ["s", 1]}, "one angle for each pair"),
        (HALVES + DOUBLED + "t = Neg(b); " + COPY.replace("Neg(b)", "t"), {"outputs": "y t"}, "another reader"),
        (HALVES + DOUBLED + COPY.replace("Neg(b), a", "Neg(a), b"), {}, None),
        (HALVES + DOUBLED + COPY.replace("Neg(b), a", "b, Neg(a)"), {}, None),
        (ALTERNATE + DOUBLED + COPY, {}, None),
        (HALVES + PAIRS.replace("g * a + b * f", "f * a + b * g"), {"g": ["s", 4]}, None),
    ],
)
def test_refusals(program, settings, reason):
    check_refused(spell(program, **{"x": X, "f": ["s", 4]} | settings), PASS, reason)


@pytest.mark.parametrize(("rows", "angles"), [((2, 5), (2, 5)), ((1, 1), (2, 5)), ((2, 5), (1, 1)), ((1, 5), (0, 1))])
def test_angles_and_features_are_broadcast_against_each_other(rows, angles):
    model = spell(HALVES + DOUBLED + COPY, x=X, f=["n", 1, "t", 4])
    rng = np.random.default_rng(0)
    shapes = {"x": (rows[0], 3, rows[1], 8), "f": (angles[0], 1, angles[1], 4)}
    feeds = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
    assert check(model, PASS, feeds=feeds).counts["RotaryEmbedding"] == 1


def test_features_are_widened_to_their_angles_only_on_request():
    model = spell(HALVES + DOUBLED + COPY, 23, x=X, f=["b", 1, "s", 4])
    outcome = rewrite(model, None)
    assert "RotaryEmbedding" not in outcome.ops
    assert any("pass --opset 23" in reason for reason in outcome.reasons)
    assert "RotaryEmbedding" in rewrite(model, None, opset=23).ops
