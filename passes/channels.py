"""Computing a range of channels on its own: shared by the passes that split work along axis 1."""

from collections.abc import Mapping

import numpy as np

from optimizer.graph import Node, Tensor, Value
from optimizer.graph.operands import constant_tensor
from optimizer.graph.traits import BROADCASTING, UNARY, is_training
from optimizer.rewrite import Patch, require
from optimizer.rewrite.patch import Operand

_NORMALIZATIONS = ("BatchNormalization", "InstanceNormalization")


def is_channelwise(node: Node, rank: int) -> bool:
    """Whether each channel of the result, which has this rank, depends on the same channel of the inputs alone."""
    if node.op == "BatchNormalization":
        return not is_training(node) and bool(node.attr("spatial", 1))
    if node.op in BROADCASTING:
        return node.opset >= 7 and node.output.rank == rank
    return node.op in UNARY or node.op in _NORMALIZATIONS


def copy_for_channels(
    patch: Patch, node: Node, parts: Mapping[Value, Value], start: int, stop: int, name: str = ""
) -> Node:
    """Copy a channelwise node or a pool for channels [start, stop). `parts` maps its computed inputs to theirs."""
    inputs: list[Operand] = []
    for value in node.inputs:
        if value is None or value in parts:
            inputs.append(value and parts[value])
        elif node.op in _NORMALIZATIONS:
            inputs.append(constant_tensor(value).rows(start, stop))
        else:
            inputs.append(_broadcast_part(value, node.output.rank or 0, start, stop))
    return patch.copy(node, inputs, name)


def _broadcast_part(value: Value, rank: int, start: int, stop: int) -> Operand:
    if value.shape is not None:
        axis = len(value.shape) - rank + 1
        if axis < 0 or value.shape[axis] == 1:
            return value
    tensor = constant_tensor(value)
    return Tensor.from_array(np.take(tensor.array(), range(start, stop), len(tensor.shape) - rank + 1))


def conv_for_channels(patch: Patch, conv: Node, start: int, stop: int, name: str = "") -> Value:
    """Output channels [start, stop) of a Conv: whole groups, or a part of one."""
    weights = constant_tensor(conv.input(1))
    bias = conv.optional_input(2)
    filters_per_group, inputs_per_group = weights.shape[0] // conv.attr("group"), weights.shape[1]
    first, last = start // filters_per_group, -(-stop // filters_per_group)
    whole_groups = start % filters_per_group == 0 and stop % filters_per_group == 0
    require(whole_groups or last - first == 1, "a tile would cut across its groups")
    source = conv.input(0)
    if last - first < conv.attr("group"):
        source = patch.op("Slice", source, starts=[first * inputs_per_group], ends=[last * inputs_per_group], axes=[1])
    inputs: list[Operand] = [
        source,
        weights.rows(start, stop),
        constant_tensor(bias).rows(start, stop) if bias else None,
    ]
    return patch.copy(conv, inputs, name, group=last - first).output
