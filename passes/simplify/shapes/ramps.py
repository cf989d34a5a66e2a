"""Index tensors that count up along their axes, as exporters build from Range to express plain slicing."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from optimizer.graph import Array, Dim, Node, Refusal, Shape, Value
from optimizer.graph.operands import known_shape
from optimizer.ops.arguments import axis_slices
from optimizer.ops.elements import elements
from optimizer.ops.traits import RESHAPES

_MAX_STEPS = 60
_MAX_CONSTANT_SIZE = 2**16


class Ramp(NamedTuple):
    """The element at (i, j, ...) is offset + i * steps[0] + j * steps[1] + ... An axis of size 1 has step 0."""

    offset: Dim
    steps: Shape


class NoRamp(Exception):
    pass


class RampReader:
    """Follows one index tensor back, for a bounded number of steps."""

    def __init__(self) -> None:
        self.counters: dict[Dim, Value] = {}
        """The results of the Ranges that it met, by their length."""
        self._steps = 0

    def columns(self, indices: Value) -> list[Ramp]:
        """A ramp for each position along the last axis."""
        shape = indices.shape
        if not shape or not isinstance(shape[-1], int):
            raise NoRamp
        if indices.const is not None:
            return [_constant_ramp(column) for column in np.moveaxis(_constant(indices), -1, 0)]
        concat = indices.made_by("Concat")
        parts = concat.reads() if concat and concat.attr("axis") in (-1, len(shape) - 1) else [indices]
        if any(part.shape != (*shape[:-1], 1) for part in parts):
            raise NoRamp
        return [Ramp(offset, steps[:-1]) for offset, steps in map(self.read, parts)]

    def read(self, value: Value) -> Ramp:
        self._steps += 1
        if value.shape is None or value.dtype != TensorProto.INT64 or self._steps > _MAX_STEPS:
            raise NoRamp
        if value.const is not None:
            return _constant_ramp(_constant(value))
        if value.data is not None and len(set(value.data)) == 1:
            return Ramp(value.data[0], (0,) * len(value.shape))
        if value.producer is None:
            raise NoRamp
        try:
            offset, steps = self._result_of(value.producer, value.shape)
        except Refusal:
            raise NoRamp from None
        return Ramp(offset, tuple(0 if dim == 1 else step for dim, step in zip(value.shape, steps, strict=True)))

    def _result_of(self, node: Node, shape: Shape) -> Ramp:
        if node.op == "Range" and (start := elements(node.input(0))) and (delta := elements(node.input(2))):
            self.counters.setdefault(shape[0], node.output)
            return Ramp(start[0], delta)
        if node.op == "ConstantOfShape":
            return Ramp(int(node.attrs["value"].array().item()), (0,) * len(shape))
        if node.op == "Expand":
            return self._stretched(node.input(), shape)
        if node.op in RESHAPES:
            return self._regrouped(node.input(), shape)
        if node.op == "Slice":
            return self._sliced(node)
        if node.op not in ("Add", "Mul") or node.opset < 7:
            raise NoRamp
        left, right = (self._stretched(value, shape) for value in node.reads())
        if node.op == "Add":
            return Ramp(left.offset + right.offset, tuple(a + b for a, b in zip(left.steps, right.steps, strict=True)))
        ramp, factor = (left, right) if any(left.steps) else (right, left)
        if any(factor.steps):
            raise NoRamp
        return Ramp(ramp.offset * factor.offset, tuple(step * factor.offset for step in ramp.steps))

    def _stretched(self, value: Value, shape: Shape) -> Ramp:
        offset, steps = self.read(value)
        added = len(shape) - len(steps)
        if any(step != 0 and a != b for step, a, b in zip(steps, known_shape(value), shape[added:], strict=True)):
            raise NoRamp  # a size of 1 may be stretched
        return Ramp(offset, (0,) * added + steps)

    def _regrouped(self, value: Value, shape: Shape) -> Ramp:
        offset, steps = self.read(value)
        long_axes = [(dim, step) for dim, step in zip(known_shape(value), steps, strict=True) if dim != 1]
        if [dim for dim, _ in long_axes] != [dim for dim in shape if dim != 1]:
            raise NoRamp
        remaining = (step for _, step in long_axes)
        return Ramp(offset, tuple(0 if dim == 1 else next(remaining) for dim in shape))

    def _sliced(self, node: Node) -> Ramp:
        offset, steps = self.read(node.input())
        for part in axis_slices(node):
            if not isinstance(part.start, int) or part.start < 0 or part.step != 1:
                raise NoRamp
            offset += steps[part.axis] * part.start
        return Ramp(offset, steps)


def _constant(value: Value) -> Array:
    if value.const is None or not 0 < value.const.size <= _MAX_CONSTANT_SIZE:
        raise NoRamp
    return value.const.array()


def _constant_ramp(array: Array) -> Ramp:
    differences = [np.diff(array, axis=axis) for axis in range(np.ndim(array))]
    if any(each.size and each.min() != each.max() for each in differences):
        raise NoRamp
    return Ramp(int(np.ravel(array)[0]), tuple(int(each.flat[0]) if each.size else 0 for each in differences))
