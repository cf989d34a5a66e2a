"""Real memory, laid out as a plan says, that knows what each tensor in it should hold."""

import zlib

import numpy as np

from optimizer.errors import MismatchError
from optimizer.graph import Array, Value
from optimizer.graph.tensor import numpy_dtype
from optimizer.memory.layout import shape_of
from optimizer.memory.plan import Plan

_POISON = 0xFF
"""NaN in every floating-point type."""


class Buffers:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        elements = {value: size for value in plan.tensors if (size := plan.views.element(value))}
        self._stored = set(elements)
        # If the device's elements are narrower than the model's, addresses are stretched so that no value is rounded.
        self._scale = max((-(-numpy_dtype(v.dtype).itemsize // size) for v, size in elements.items()), default=1)
        self._regions = {
            name: np.full(region.size * self._scale, _POISON, np.uint8) for name, region in plan.regions.items()
        }
        self._checksums: dict[Value, int] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self._stored

    def write(self, value: Value, content: Array, where: Array | bool = True) -> None:
        """Write the elements that `where` selects. The others must be in place already."""
        window = self._window(value)
        if (content.dtype, content.shape) != (window.dtype, window.shape):
            raise MismatchError(
                f"the memory plan is wrong: '{value.name}' is planned as {window.dtype}{list(window.shape)}, "
                f"but onnxruntime gives {content.dtype}{list(content.shape)}"
            )
        np.copyto(window, content, where=where)
        self._checksums[value] = _checksum(content)
        if where is not True:
            self.read(value, "where it should already be in place")

    def read(self, value: Value, when: str) -> Array:
        """A copy of the tensor, which must still have the very bits that were computed for it."""
        content = self._window(value).copy()
        if _checksum(content) != self._checksums[value]:
            raise MismatchError(f"the memory plan is wrong: '{value.name}' does not hold its value {when}")
        return content

    def may_overlap(self, one: Value, other: Value) -> bool:
        return np.may_share_memory(self._window(one), self._window(other))

    def _window(self, value: Value) -> Array:
        region, offset, strides, _ = self._plan.tensors[value]
        shape, dtype = shape_of(value), numpy_dtype(value.dtype)
        if 0 in shape:
            return np.empty(shape, dtype)
        try:
            stretched = [stride * self._scale for stride in strides]
            return np.ndarray(shape, dtype, self._regions[region], offset * self._scale, stretched)
        except (TypeError, ValueError):
            raise MismatchError(f"the memory plan is wrong: '{value.name}' reaches outside '{region}'") from None


def _checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
