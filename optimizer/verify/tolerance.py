"""How far apart two values are, and whether agreeing on a value shows anything."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from optimizer.graph import Array
from optimizer.graph.tensor import WIDE_FLOATS, holds_floats, onnx_dtype

_HALF_PRECISION_RTOL: dict[int, float] = {TensorProto.FLOAT16: 4e-3, TensorProto.BFLOAT16: 3e-2}
_MAX_POOLED = 64
_UNDERFLOW = 1e-36
_SMALLEST_MASK = 5e3
_LARGEST_FIGURE = float(np.finfo(np.float64).max)


class Tolerance(NamedTuple):
    """Elements agree within `atol + rtol * |expected|`. By default `atol` is `rtol` times the tensor's scale."""

    float32: float
    """The default `rtol` for float32."""
    rtol: float | None = None
    atol: float | None = None
    float64_share: float = 1e-5
    """The default `rtol` for float64 as a share of that for float32."""

    def relative(self, dtype: int) -> float:
        if self.rtol is not None:
            return self.rtol
        if dtype in WIDE_FLOATS:
            return self.float32 * (1 if dtype == TensorProto.FLOAT else self.float64_share)
        return _HALF_PRECISION_RTOL.get(dtype, 0.0)


END_TO_END = Tolerance(1e-4)
LOCAL = Tolerance(2e-5)


class Difference(NamedTuple):
    agrees: bool = True
    absolute: float = 0.0
    relative: float = 0.0
    """The largest error as a share of the expected tensor's scale."""
    tolerance: float = 0.0
    """The absolute part of the tolerance."""
    unlike: str = ""
    """What differs that no number measures: the type, the shape, or where values are not finite."""

    @property
    def is_exact(self) -> bool:
        return self.agrees and not self.absolute

    def __str__(self) -> str:
        return self.unlike or f"differs by up to {self.absolute:.3g} where {self.tolerance:.3g} is allowed"


def worst(differences: Iterable[Difference]) -> Difference:
    return max(differences, key=lambda each: (not each.agrees, each.unlike, each.relative), default=Difference())


def measure(expected: Any, actual: Any, tolerance: Tolerance) -> Difference:
    """Compare tensors, sequences, maps or optionals. NaN agrees with NaN."""
    if type(expected) is not type(actual):
        return Difference(False, unlike="is another kind of value")
    if isinstance(expected, list):
        if len(expected) != len(actual):
            return Difference(False, unlike=f"has {len(actual)} items, not {len(expected)}")
        return worst(measure(a, b, tolerance) for a, b in zip(expected, actual, strict=True))
    if isinstance(expected, dict):
        if expected.keys() != actual.keys():
            return Difference(False, unlike="has other keys")
        expected, actual = (_map_values([side[key] for key in expected]) for side in (expected, actual))
    if not isinstance(expected, np.ndarray):
        return Difference()
    if expected.dtype != actual.dtype:
        return Difference(False, unlike=f"has type {actual.dtype}, not {expected.dtype}")
    if expected.shape != actual.shape:
        return Difference(False, unlike=f"has shape {list(actual.shape)}, not {list(expected.shape)}")
    with np.errstate(all="ignore"):
        if holds_floats(expected):
            return _measure_floats(expected, actual, tolerance)
        return _measure_exactly(expected, actual, tolerance)


def _map_values(values: list[Any]) -> Array:
    array = np.array(values)
    return array.astype({"f": np.float32, "U": object}.get(array.dtype.kind, array.dtype))


def _measure_exactly(expected: Array, actual: Array, tolerance: Tolerance) -> Difference:
    if np.array_equal(expected, actual):
        return Difference()
    if expected.dtype.kind in "Oc":
        return Difference(False, unlike="holds other values")
    wanted = np.abs(expected.astype(np.float64))
    error = np.maximum(np.abs(actual.astype(np.float64) - expected.astype(np.float64)), expected != actual)
    atol = tolerance.atol or 0.0
    agrees = expected.dtype != bool and bool((error <= atol + (tolerance.rtol or 0.0) * wanted).all())
    return Difference(agrees, float(error.max()), float(error.max() / max(wanted.max(), 1)), atol)


def _measure_floats(expected: Array, actual: Array, tolerance: Tolerance) -> Difference:
    rtol = tolerance.relative(onnx_dtype(expected.dtype))
    expected, actual = _widened(expected), _widened(actual)
    magnitudes = np.abs(expected)
    if not (np.isfinite(magnitudes.max(initial=0)) and np.isfinite(actual).all()):
        finite = np.isfinite(expected) & np.isfinite(actual)
        if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
            return Difference(False, unlike="has NaN or infinity in other places")
        expected, actual, magnitudes = expected[finite], actual[finite], magnitudes[finite]
    scale = _scale(magnitudes)
    atol = rtol * scale if tolerance.atol is None else tolerance.atol
    error = np.abs(actual - expected)
    largest = min(float(error.max(initial=0)), _LARGEST_FIGURE)
    agrees = largest <= atol or bool((error <= atol + rtol * magnitudes).all())
    return Difference(agrees, largest, min(largest / (scale or largest or 1), _LARGEST_FIGURE), atol)


def _widened(array: Array) -> Array:
    return array.reshape(-1).astype(np.float64 if array.itemsize == 8 else np.float32, copy=False)


def _scale(magnitudes: Array) -> float:
    """The peak, leaving out masking values such as -10000 or -3e38, which would make any other error look small."""
    peak = float(magnitudes.max(initial=0))
    if peak >= _SMALLEST_MASK:
        rest = float(magnitudes.max(initial=0, where=magnitudes < peak / 4))
        if 0 < rest < peak / 50:
            return rest
    return peak


def peak(array: Array) -> float:
    """The largest finite magnitude that is no masking value."""
    magnitudes = np.abs(_widened(array))
    return _scale(magnitudes[np.isfinite(magnitudes)])


def is_all_nan(value: Any) -> bool:
    return holds_floats(value) and bool(value.size) and bool(np.isnan(_widened(value)).all())


def has_non_finite(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(has_non_finite, value))
    return holds_floats(value) and not np.isfinite(_widened(value)).all()


def sample_of(value: Any) -> Any:
    """A copy of a few thousand elements from all over a tensor."""
    return value.reshape(-1)[:: value.size // 4096 | 1].copy() if isinstance(value, np.ndarray) else value


def are_informative(values: list[Any]) -> bool:
    """Whether what a value held in several runs is informative: in one of them or, if it is small, taken together."""
    if any(map(is_informative, values)):
        return True
    small = [value for value in values if isinstance(value, np.ndarray) and 0 < value.size <= _MAX_POOLED]
    return bool(small) and is_informative(np.concatenate([value.reshape(-1) for value in small]))


def agree_in_the_small(expected: Any, actual: Any) -> bool:
    """Whether elements of many magnitudes each agree on their own scale, as those of a saturated Softmax can."""
    if not holds_floats(expected) or not measure(expected, actual, END_TO_END._replace(atol=_UNDERFLOW)).agrees:
        return False
    magnitudes = np.abs(_widened(expected))
    return is_informative(np.log(magnitudes[magnitudes > _UNDERFLOW * 1e6]))


def is_informative(value: Any) -> bool:
    """Whether a fault upstream would show in the value: it is not flat, saturated, or largely NaN."""
    if isinstance(value, list):
        return bool(value) and all(map(is_informative, value))
    if isinstance(value, dict):
        value = _map_values(list(value.values()))
    if not isinstance(value, np.ndarray) or value.size < 2:
        return False
    if not holds_floats(value):
        return bool((value != value.flat[0]).any())
    sample = np.abs(_widened(sample_of(value)))
    finite = sample[np.isfinite(sample)]
    scale = _scale(finite)
    between = np.sort(finite[(finite > scale / 1000) & (finite < scale * 0.99)])
    levels = int((np.diff(between) > scale / 1000).sum()) + 1 if len(between) else 0
    spread = len(between) > 0 and between[-1] - between[0] > scale / 10 and len(between) > len(sample) / 10
    return 2 * len(finite) > len(sample) and (bool(spread) or levels >= min(max(value.size // 4, 1), 8))
