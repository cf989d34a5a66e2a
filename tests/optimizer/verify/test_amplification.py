import numpy as np

from optimizer.verify.local.amplification import _is_as_large
from optimizer.verify.tolerance import END_TO_END, measure


def test_turning_nan_is_further_than_any_finite_difference():
    finite, nan = (measure(np.ones(2), np.array([1, number]), END_TO_END) for number in (9.0, np.nan))
    assert _is_as_large(nan, finite) and not _is_as_large(finite, nan)
