import numpy as np
import pytest

from optimizer.verify.tolerance import END_TO_END, is_informative, measure

NOISE = np.random.default_rng(0).standard_normal(1000).astype(np.float32)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_tolerance_follows_the_scale(scale):
    expected = NOISE * np.float32(scale)
    assert measure(expected, expected * np.float32(1.00001), END_TO_END).agrees
    assert not measure(expected, expected * np.float32(1.001), END_TO_END).agrees


@pytest.mark.parametrize(
    ("expected", "actual", "agrees"),
    [
        (np.float32([np.nan, np.inf, 1]), np.float32([np.nan, np.inf, 1]), True),
        (np.float32([np.nan, 1]), np.float32([1, np.nan]), False),
        (np.float32([np.inf]), np.float32([-np.inf]), False),
        (np.float32([3e38]), np.float32([-3e38]), False),
        (np.float32([0]), np.float32([1e-30]), False),
        (np.float32([1, 1]), np.float32([[1, 1]]), False),
        (np.float32([1]), np.float64([1]), False),
        (np.int64([2**62]), np.int64([2**62 + 1]), False),
        (np.zeros(0), np.zeros(0), True),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([NOISE], [NOISE, NOISE], False),
        ([{1: 0.5}], [{1: 0.500001}], True),
        ([{1: 0.5}], [{1: 0.6}], False),
        (None, None, True),
        (None, NOISE, False),
    ],
)
def test_agreement(expected, actual, agrees):
    difference = measure(expected, actual, END_TO_END)
    assert difference.agrees == agrees
    assert np.isfinite(difference[1:4]).all()


def test_flat_saturated_and_nan_outputs_tell_nothing():
    assert is_informative(NOISE) and is_informative(NOISE * np.float32(1e-9))
    for output in (NOISE * 0, NOISE * 0 + 3, NOISE * np.nan, np.sign(NOISE), np.eye(9), NOISE / 1e4 + 1):
        assert not is_informative(output)
