import itertools

import numpy as np
import pytest
from onnx import helper

from onnx_opt_passes.simplify.chains.casts import holds_every_value
from optimizer.testing import check, check_refused
from tests.passes.simplify.cases import graph

PASS = "merge-chains"
TYPES = [np.dtype(code) for code in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]]


def extremes(dtype):
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        return np.array([limits.min, limits.max, 1 + limits.eps], dtype)
    return np.array([0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)


def test_lossless_casts_are_those_that_keep_the_extremes():
    for wide, narrow in itertools.product(TYPES, repeat=2):
        with np.errstate(all="ignore"):
            is_kept = extremes(narrow).astype(wide).tolist() == extremes(narrow).tolist()
        assert holds_every_value(*map(helper.np_dtype_to_tensor_dtype, (wide, narrow))) == is_kept, (wide, narrow)


@pytest.mark.parametrize(
    ("source", "middle", "last", "after"),
    [("float16", 1, 10, []), ("bool", 7, 1, ["Cast"]), ("int32", 7, 3, ["Cast"]), ("uint8", 1, 6, ["Cast"])],
)
def test_casts_merge(source, middle, last, after):
    model = graph(f"{source}[N] x", f"a = Cast<to={middle}>(x) b = Cast<to={last}>(a) y = Abs(b)")
    check(model, PASS, [*after, "Abs"])


@pytest.mark.parametrize(
    ("source", "middle", "last", "reason"),
    [
        ("float", 6, 1, "may change"),
        ("float", 10, 1, "may change"),
        ("int64", 11, 7, "may change"),
        ("int8", 2, 6, "may change"),
        ("int16", 1, 3, "overflow differently"),
        ("bool", 1, 8, None),
    ],
)
def test_lossy_casts_stay(source, middle, last, reason):
    check_refused(graph(f"{source}[N] x", f"a = Cast<to={middle}>(x) y = Cast<to={last}>(a)"), PASS, reason)


def test_cast_like_lets_go_of_its_model():
    check(graph("float[N] x, int32[M] z", "n = Neg(z) y = CastLike(x, n)"), PASS, ["Cast"])


def requantized(first="0.1, z", second="0.1, z"):
    body = f"d = DequantizeLinear(x, {first}) q = QuantizeLinear(d, {second}) y = Abs(q)"
    return graph("int8[256] x", body, z=np.int8(3), other=np.int8(4), unsigned=np.uint8(3))


def test_requantization_cancels():
    check(requantized(), PASS, ["Abs"], feeds={"x": np.arange(-128, 128, dtype=np.int8)})


@pytest.mark.parametrize("second", ["0.2, z", "0.1, other", "0.1, unsigned"])
def test_another_quantization_stays(second):
    check_refused(requantized(second=second), PASS, "differ")


def test_a_scale_that_overflows_stays():
    check_refused(requantized("1.0e38, z", "1.0e38, z"), PASS, "may not be exact")


def test_rounding_to_a_grid_stays():
    check_refused(graph("float[N] x", "q = QuantizeLinear(x, 0.1) y = DequantizeLinear(q, 0.1)"), PASS)
