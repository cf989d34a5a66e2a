"""Making the many small nodes of a tiled graph, with short names and shared constants."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import MOVED_ATTRIBUTES, fixed_shape
from optimizer.graph.tensor import numpy_dtype
from optimizer.ops.cuts import Rows
from optimizer.rewrite import Patch

_GATED_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT8, TensorProto.UINT8)


class TileBuilder:
    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.opset = patch.graph.model.opset
        self.suffix = ""
        """Follows the op type in the names of new nodes."""
        self._integers: dict[tuple[int, ...], Value] = {
            tuple(value.const.array().tolist()): value
            for value in patch.graph.initializers
            if value.const is not None
            and value.dtype == TensorProto.INT64
            and value.rank == 1
            and value.const.size <= 16
        }

    def integers(self, items: Sequence[int]) -> Value:
        key = tuple(items)
        if key not in self._integers:
            self._integers[key] = self.patch.constant(key, TensorProto.INT64)
        return self._integers[key]

    def scalar(self, number: float, dtype: int) -> Value:
        return self.patch.derived(("scalar", number, dtype), lambda: np.array(number, numpy_dtype(dtype)))

    def node(self, op: str, *inputs: Value, outputs: int = 1, **attributes: Any) -> Node:
        return self.patch.node(op, *inputs, outputs=outputs, name=op + self.suffix, **self._shared(op, attributes))

    def op(self, op: str, *inputs: Value, **attributes: Any) -> Value:
        return self.node(op, *inputs, **attributes).output

    def copy(self, node: Node, inputs: Sequence[Value | None], **attributes: Any) -> list[Value]:
        return self.patch.copy(node, inputs, node.op + self.suffix, **self._shared(node.op, attributes)).outputs

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def slice(self, value: Value, axis: int, rows: Rows) -> Value:
        if rows.length == fixed_shape(value)[axis]:
            return value
        if (tensor := value.const) is None:
            return self.op("Slice", value, starts=[rows.start], ends=[rows.stop], axes=[axis])
        return self.patch.derived(
            ("rows", value, axis, rows),
            lambda: np.take(tensor.array(), range(*rows), axis) if axis else tensor.rows(*rows),
        )

    def reshape(self, value: Value, shape: list[int]) -> Value:
        if (tensor := value.const) is None:
            return self.op("Reshape", value, shape=shape)
        return self.patch.derived(("reshaped", value, *shape), lambda: tensor.reshaped(shape))

    def split(self, value: Value, axis: int, sizes: list[int]) -> list[Value]:
        if len(sizes) == 1:
            return [value]
        return self.node("Split", value, outputs=len(sizes), axis=axis, split=sizes).outputs

    def pad(self, value: Value, axis: int, before: int, after: int, filler: Value | None = None) -> Value:
        rank = len(fixed_shape(value))
        pads = [0] * 2 * rank
        pads[axis], pads[rank + axis] = before, after
        return self.op("Pad", value, pads=pads, constant_value=filler) if before or after or filler else value

    def token(self, values: Sequence[Value]) -> Value:
        """A scalar that exists only once all the values do. What it holds does not matter."""
        total = None
        for value in values:
            rank = len(fixed_shape(value))
            corner = self.op("Slice", value, starts=[0] * rank, ends=[1] * rank) if rank else value
            corner = self._cast(corner, TensorProto.FLOAT)
            total = corner if total is None else self.op("Add", total, corner)
        assert total is not None
        return self.op("Reshape", total, shape=[])

    def slice_after(self, token: Value, value: Value, axis: int, rows: Rows) -> Value:
        """A slice that no runtime can take before `token` exists: a Pad that only crops, with the token as filler."""
        if self.opset < 11 or value.dtype not in _GATED_TYPES or value.const is not None:
            return self.slice(value, axis, rows)
        return self.pad(value, axis, -rows.start, rows.stop - fixed_shape(value)[axis], self._cast(token, value.dtype))

    def _cast(self, value: Value, dtype: int) -> Value:
        return value if value.dtype == dtype else self.op("Cast", value, to=dtype)

    def _shared(self, op: str, attributes: dict[str, Any]) -> dict[str, Any]:
        """Lists that this opset takes as inputs become constants that all tiles share."""
        moved = MOVED_ATTRIBUTES.get(op, {})
        return {
            name: self.integers(setting)
            if isinstance(setting, list) and name in moved and self.opset >= moved[name].since
            else setting
            for name, setting in attributes.items()
        }
