import numpy as np
import pytest

from optimizer.testing import check, check_refused
from tests.harness import run
from tests.passes.simplify.recognize.spelling import spell

PASS = "recognize-ops"
X = ["n", "s", 8]
WEIGHTS = {"g": (8,), "b": (1, 1, 8)}
CENTRE = "m = ReduceMean(x, [-1]); d = x - m; "
CORE = "d / Sqrt(ReduceMean(d**2, [-1]) + 1e-3)"
RMS = "x / Sqrt(ReduceMean(x * x, [-1]) + 1e-3)"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "program",
    [
        f"{CENTRE} y = {CORE} * g + b",
        f"{CENTRE} y = b + g * ({CORE})",
        f"{CENTRE} y = {CORE}",
        f"{CENTRE} y = {CORE} * 2 + 0.5",
        f"{CENTRE} y = {CORE} + b",
        f"{CENTRE} y = (x - m) * (1e-3 + ReduceMean(d * d, [2])) ** -0.5 * g",
        f"{CENTRE} r = Reciprocal(Sqrt(ReduceMean(d * d, [2]) + 1e-3)) * g; y = x * r + (b - m * r)",
        """m = ReduceSum(x, [2], keepdims=0) / 8
        v = Max(0, ReduceSum(x * x, [2], keepdims=0) * 0.125 - m * m)
        y = (x - Unsqueeze(m, [2])) * (g / Sqrt(Unsqueeze(v, [2]) + 1e-3)) + b""",
    ],
)
def test_layer_normalization(program, dtype):
    model = spell(program, 23, dtype, weights=WEIGHTS, x=X)
    if dtype == "float16" and "x * x" in program:
        check_refused(model, PASS)
    else:
        check(model, PASS, ["LayerNormalization"])


@pytest.mark.parametrize(
    ("program", "ops"),
    [
        (f"y = g * ({RMS})", "RMSNormalization"),
        ("y = x * Reciprocal(Sqrt(ReduceMean(x**2, [-1]) + 1e-6)) * g", "RMSNormalization"),
        ("y = x * (1 / Sqrt(ReduceMean(x**2, [-1])))", "RMSNormalization"),
        (f"y = {RMS} * g + b", "RMSNormalization Add"),
        (f"y = {RMS} * (1 + g)", "Add RMSNormalization"),
        (f"{CENTRE} y = {CORE} * x + x", "LayerNormalization Mul Add"),
        (f"{CENTRE} y = {CORE} * g + z", "LayerNormalization Add"),
        (f"{CENTRE} y = {CORE} * z + b", "LayerNormalization Mul Add"),
        (f"{CENTRE} y = {CORE} * g + m", "ReduceMean Sub RMSNormalization Add"),
    ],
)
def test_what_is_no_weight_stays_outside(program, ops):
    check(spell(program, weights=WEIGHTS, x=X, z=X), PASS, ops.split())


def test_casts_around_float16_are_absorbed():
    program = "f = Cast(x, to=1); y = g * Cast(f / Sqrt(ReduceMean(f**2, [-1]) + e), to=10)"
    model = spell(program, dtype="float16", weights={"g": (8,), "e": np.float32(1e-6)}, x=X)
    check(model, PASS, ["RMSNormalization"])


@pytest.mark.parametrize(
    ("axes", "weight", "shape", "ops"),
    [
        ([2, 3], (4, 5), ["n", "c", 4, 5], "LayerNormalization"),
        ([1], (3, 1, 1), ["n", 3, "h", "w"], "Transpose LayerNormalization Transpose"),
        ([2, 3], (3, 1, 1), ["n", 3, 4, 5], "InstanceNormalization"),
        ([2], (3, 1), ["n", 3, 7], "InstanceNormalization"),
    ],
)
def test_other_axes(axes, weight, shape, ops):
    program = f"{CENTRE} y = {CORE} * g + b".replace("[-1]", str(axes))
    check(spell(program, weights={"g": weight, "b": weight}, x=shape), PASS, ops.split())


def test_a_wide_missing_scale_does_not_bloat_the_file():
    model = spell(f"y = {RMS}", x=[2, 4096])
    assert check(model, PASS, ["Expand", "RMSNormalization"]).model.ByteSize() < 1024


GROUPS = "y = Reshape(InstanceNormalization(Reshape(x, [0, 2, -1]), one, zero), [0, 6, 3, 4]) * g + b"
GROUP_WEIGHTS = {"one": np.ones(2, np.float32), "zero": np.zeros(2, np.float32), "g": (6, 1, 1), "b": (6, 1, 1)}


def test_groups_of_a_flat_image_are_not_nan():
    program = GROUPS.replace("Reshape(x,", "Reshape(Identity(x),").replace("3, 4]", "61, 67]")
    model = spell(program, 21, weights=GROUP_WEIGHTS, x=["n", 6, 61, 67])
    [y] = run(check(model, None).model, {"x": np.full((1, 6, 61, 67), 255, np.float32)})
    assert np.isfinite(y).all()


def test_instance_normalization_needs_axes_that_are_not_empty():
    program = f"{CENTRE} y = {CORE}"
    check_refused(spell(f"x = Neg(u); {program}", u=[1, 80, "t"]), PASS, "crashes if its axes are empty")
    after_conv = spell(f"x = Conv(u, w); {program}", weights={"w": (4, 80, 1)}, u=[1, 80, "t"])
    check(after_conv, PASS, ["Conv", "InstanceNormalization"])


@pytest.mark.parametrize(
    ("program", "opset", "shape", "reason"),
    [
        (f"{CENTRE} y = {CORE}".replace("[-1]", "axes=[-1]"), 13, X, "pass --opset 17"),
        (f"y = {RMS}", 22, X, "pass --opset 23"),
        (f"y = {RMS}", 23, ["n", "s"], "is dynamic"),
        (f"{CENTRE} y = {CORE}", 18, ["n", 0], "are empty"),
        (f"{CENTRE} y = d / Sqrt(ReduceMean(x * x, [-1]) - m * m + 1e-3)", 23, X, None),
        (f"{CENTRE} y = {CORE} + m", 18, X, "pass --opset 23"),
        (f"{CENTRE} y = d / (Sqrt(ReduceMean(d * d, [-1])) + 1e-3)", 23, X, None),
        (f"{CENTRE} y = d / Sqrt(ReduceMean(d * d, [1]) + 1e-3)", 18, [4, 4, 4], None),
        ("y = x / Sqrt(ReduceMean(x * x, [-1], keepdims=0) + 1e-3)", 23, [4, 4], None),
        ("s = Sqrt(ReduceMean(x * x, [-1]) + 1e-3); y = x / s + s", 23, X, "'s' has another reader"),
    ],
)
def test_refusals(program, opset, shape, reason):
    check_refused(spell(program, opset, x=shape), PASS, reason)
