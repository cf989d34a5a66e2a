"""Small questions about values and nodes that the no-op, chain and fusion rules share."""

from typing import Any

import numpy as np

from optimizer.graph import Node, Shape, Value
from optimizer.graph.tensor import numpy_dtype
from optimizer.ops.traits import has_common_type

_GLANCE = 256  # bytes


def is_stored(value: Value | None) -> bool:
    """Whether the file holds the value. Reading it still refuses if a caller may override it."""
    return value is not None and (value.const is not None or value in value.graph.initializers)


def has_constant_operands(node: Node) -> bool:
    """Whether every input but the first is stored or absent."""
    return all(value is None or is_stored(value) for value in node.inputs[1:])


def private_producer(node: Node, index: int, *ops: str) -> Node | None:
    """The node of one of `ops` that computes an input for `node` alone."""
    value = node.input(index)
    return value.made_by(*ops) if value.only_reader is node else None


def uniform_value(value: Value) -> Any:
    """The number that every element is known to equal, or None."""
    if expand := value.made_by("Expand"):
        value = expand.input(0)
    if fill := value.made_by("ConstantOfShape"):
        return fill.attrs["value"].array().item() if "value" in fill.attrs else 0.0
    tensor = value.const
    if tensor is None or not tensor.size or not has_common_type(value):
        return None
    if (dtype := numpy_dtype(value.dtype)).kind not in "biuf":
        return None
    if tensor.blob is not None:  # a glance settles nearly every weight, and leaves it on disk
        head = np.frombuffer(tensor.blob.part(0, _GLANCE).read(), dtype)
        if (head != head[0]).any():
            return None
    array = tensor.array()
    return array.flat[0].item() if (array == array.flat[0]).all() else None


def scalar(value: Value, rank: int | None) -> float | None:
    """The number in a constant of one element that would not add axes to a tensor of this rank."""
    if value.const is None or value.const.size != 1 or len(value.const.shape) > (rank or 0):
        return None
    return float(value.const.array().item())


def broadcasts_into(small: Shape | None, large: Shape | None) -> bool:
    """Whether broadcasting the two is proven to give the shape `large`."""
    if small is None or large is None:
        return small == ()
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))


def ends_fused_idiom(node: Node) -> bool:
    """Whether the node may be the tail of a spelt-out Gelu or normalization, which runtimes fuse only when whole."""
    level = [node]
    for _ in range(4):
        producers = [value.producer for each in level for value in each.inputs if value and value.producer]
        ops = {each.op for each in producers}
        if ops & {"Erf", "Reciprocal", "Sqrt"} or ("Tanh" in ops and node not in level):
            return True
        level = [each for each in producers if each.op in ("Add", "Cast", "Div", "Mul")]
    return False
