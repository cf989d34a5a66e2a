"""Reading what a node is given: constants, shapes, and attributes that became inputs in a later opset.

Each function raises `Refusal` when the thing asked for is not known before the model runs.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from onnx import TensorProto

from optimizer.graph.dims import Dim, Shape
from optimizer.graph.ir import Node, Value
from optimizer.graph.refusal import Refusal, require
from optimizer.graph.tensor import Array, Tensor


class MovedAttribute(NamedTuple):
    since: int
    position: int
    dtype: int | None
    """None means the type of the first input."""
    scalar: bool = False
    old_name: str | None = None


_INT64 = TensorProto.INT64
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
MOVED_ATTRIBUTES: dict[str, dict[str, MovedAttribute]] = {
    **{f"Reduce{kind}": {"axes": MovedAttribute(13 if kind == "Sum" else 18, 1, _INT64)} for kind in _REDUCTIONS},
    "Clip": {"min": MovedAttribute(11, 1, None, True), "max": MovedAttribute(11, 2, None, True)},
    "Dropout": {"ratio": MovedAttribute(12, 1, TensorProto.FLOAT, True)},
    "Pad": {
        "pads": MovedAttribute(11, 1, _INT64),
        "constant_value": MovedAttribute(11, 2, None, True, "value"),
        "axes": MovedAttribute(18, 3, _INT64),
    },
    "Reshape": {"shape": MovedAttribute(5, 1, _INT64)},
    "Slice": {
        name: MovedAttribute(10, position, _INT64)
        for position, name in enumerate(("starts", "ends", "axes", "steps"), start=1)
    },
    "Split": {"split": MovedAttribute(13, 1, _INT64)},
    "Squeeze": {"axes": MovedAttribute(13, 1, _INT64)},
    "TopK": {"k": MovedAttribute(10, 1, _INT64)},
    "Unsqueeze": {"axes": MovedAttribute(13, 1, _INT64)},
    "Upsample": {"scales": MovedAttribute(9, 1, TensorProto.FLOAT)},
}


def operand(node: Node, name: str, default: Any = None) -> Any:
    """A number or tuple that is an attribute or a constant input, depending on the opset; `default` if absent."""
    moved = MOVED_ATTRIBUTES[node.op][name]
    if node.opset < moved.since:
        return node.attr(moved.old_name or name, default)
    value = node.optional_input(moved.position)
    if value is None:
        return default
    items = tuple(constant_array(value).ravel().tolist())
    require(not moved.scalar or len(items) == 1, f"its {name} is not a single number")
    return items[0] if moved.scalar else items


def constant_tensor(value: Value) -> Tensor:
    if value.const is not None:
        return value.const
    if value.is_input and value in value.graph.initializers:
        reason = f"'{value.name}' is also a graph input, so a caller may override it"
        raise Refusal(reason, flag="--freeze-initializers")
    raise Refusal(f"'{value.name}' is not constant")


def constant_array(value: Value) -> Array:
    return constant_tensor(value).array()


def known_integer(value: Value) -> int | None:
    """The one element of an integer or boolean tensor, if it is constant or follows from shapes."""
    if value.const is not None:
        return int(value.const.array().item()) if value.const.size == 1 else None
    if value.data is not None and len(value.data) == 1 and isinstance(value.data[0], int):
        return value.data[0]
    return None


def known_shape(value: Value) -> Shape:
    if value.shape is None:
        raise Refusal(f"the rank of '{value.name}' is unknown")
    return value.shape


def fixed_dims(dims: Sequence[Dim], reason: str) -> tuple[int, ...]:
    """`reason` says what is dynamic, if one of them is."""
    require(all(isinstance(dim, int) for dim in dims), reason, flag="--input-shape")
    return cast("tuple[int, ...]", tuple(dims))


def fixed_shape(value: Value) -> tuple[int, ...]:
    return fixed_dims(known_shape(value), f"the shape of '{value.name}' is dynamic")


def fixed_size(value: Value) -> int:
    return math.prod(fixed_shape(value))
