"""Drawing the elements of an input."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from onnx import TensorProto

from optimizer.graph import Array, Dim
from optimizer.graph.dims import evaluate
from optimizer.graph.tensor import WIDE_FLOATS, is_float, numpy_dtype
from optimizer.inputs.roles import Role

Style: TypeAlias = Literal["plain", "wide", "fine", "positive"]
"""Signed and of unit size; large enough to pass every threshold; small, with zeros and exact thresholds among them;
positive and small, for models that reject the rest."""

MAX_ELEMENTS = 1 << 29
"""Of all the values that are drawn for one run."""
_MAX_KNOB_ELEMENTS = 4
_WORDS = ("a", "B", "the", "cat", "Monday", "two words", "7", "é")


class RandomValues(NamedTuple):
    """Seeded values of one style."""

    rng: np.random.Generator
    style: Style = "plain"
    turn: int = 0
    """Steps through the values that steer branches."""
    sizes: Mapping[str, int] = {}
    thresholds: Sequence[float] = ()

    def draw(self, dtype: int, shape: tuple[int, ...], role: Role) -> Array:
        if dtype == TensorProto.STRING:
            values = self.rng.choice([*role.words, *(_WORDS if self.style == "fine" else ())] or _WORDS, shape)
        elif role.categories and self.style != "fine":
            values = self.rng.choice(role.categories, shape)
        elif dtype == TensorProto.BOOL:
            values = self._mask(shape) if math.prod(shape) > 1 else np.full(shape, self.turn % 2 == 0)
        elif role.is_mask and not role.lengths:
            values = np.ones(shape) if self.style == "positive" else self._mask(shape)
        elif is_float(dtype) and role.limits and self.style != "fine":  # Keras passes indices as floats
            values = self._integers(shape, role, numpy_dtype(dtype)) + self.rng.random(shape) / 2 * (self.turn % 2)
        elif is_float(dtype):
            values = self._floats(shape, role)
            values = values if dtype in WIDE_FLOATS else np.clip(values, -6e4, 6e4)
        else:
            values = self._integers(shape, role, numpy_dtype(dtype))
        return np.asarray(values).astype(numpy_dtype(dtype), copy=False)

    def _floats(self, shape: tuple[int, ...], role: Role) -> Array:
        if role.sets_sizes and math.prod(shape) <= _MAX_KNOB_ELEMENTS:
            return self.rng.uniform(1.0, 1.3, shape)
        if self.style == "positive":
            return self.rng.uniform(0.05, 1.0, shape)
        values: Array = np.asarray(self.rng.standard_normal(shape, np.float32))
        if role.choices and values.size == 1:
            return np.full(shape, self._steering(role.choices))
        if self.style == "wide" and not role.sets_sizes:
            reach = 4 * max([3.0, *map(abs, self.thresholds)])
            return np.asarray(values * reach ** self.rng.random(shape, np.float32))
        if self.style == "fine":
            special = self.rng.choice([0.0, 0.0, *role.choices, *self.thresholds[:1]], shape)
            return np.where(self.rng.random(shape, np.float32) < 0.1, special, values / 16)
        return values

    def _integers(self, shape: tuple[int, ...], role: Role, dtype: np.dtype[np.generic]) -> Array:
        count = math.prod(shape)
        if self.style == "positive":
            return self.rng.integers(0, 2, shape) if role.limits else np.ones(shape)
        if role.limits:
            return self.rng.integers(0, self._smallest(role.limits), shape)
        if role.lengths and len(shape) < 2:
            longest = self._smallest(role.lengths)
            return np.maximum(longest - np.arange(count) * 2, 1).reshape(shape)
        if role.choices and count == 1:
            return np.full(shape, self._steering(role.choices))
        if role.sets_sizes and count <= _MAX_KNOB_ELEMENTS * 2:
            return np.full(shape, (3, 2, 1, 5)[self.turn % 4])
        if len(role.choices) > 2:
            return self.rng.choice(role.choices, shape)
        if dtype.itemsize == 1:
            values = self.rng.integers(0, 256, shape)
        elif role.may_be_mask and len(shape) > 1 and self.style != "wide":
            values = self._mask(shape)
        else:
            bounds = () if role.sets_sizes else role.bounds
            reach = max([1000, *(4 * int(abs(bound)) for bound in bounds)]) if self.style == "wide" else 9
            values = self.rng.integers(0 if dtype.kind == "u" else -reach, reach, shape)
            if role.choices:
                values = np.where(self.rng.random(shape) < 0.3, self.rng.choice(role.choices, shape), values)
        return np.where((values == 0) | (values == -1), 2, values) if role.is_divisor else values

    def _mask(self, shape: tuple[int, ...]) -> Array:
        """Mostly set. The first place of each row is, since attention over nothing is not defined."""
        mask = self.rng.random(shape) < 0.75
        if mask.size and shape[-1] > 1:
            mask[..., 0] = True
            mask[(-1,) * len(shape)] = False
        return mask

    def _steering(self, choices: list[float]) -> float:
        options = steering_values(choices)
        return options[self.turn % len(options)]

    def _smallest(self, dims: list[Dim | None]) -> int:
        known = [size for dim in dims if dim is not None and (size := evaluate(dim, self.sizes)) is not None]
        return max(min(known, default=2), 1)


def can_be_drawn(shapes: Iterable[tuple[int, ...]]) -> bool:
    """numpy refuses a huge shape even if a 0 in it makes the array empty."""
    return sum(math.prod(max(size, 1) for size in shape) for shape in shapes) <= MAX_ELEMENTS


def steering_values(choices: list[float]) -> list[float]:
    """Each constant that a number is compared with, then one above and one below them all."""
    return [*choices[:6], max(choices) + 1, min(choices) - 1]
