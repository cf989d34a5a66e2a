"""Computing a range of channels on its own: shared by the passes that split work along axis 1."""

from collections.abc import Sequence

import numpy as np

from optimizer.graph import Node, Value
from optimizer.graph.ir import sorted_nodes
from optimizer.graph.operands import constant_tensor
from optimizer.ops.traits import BROADCASTING, is_channelwise
from optimizer.rewrite import Patch, Refusal, require

_NORMALIZATIONS = ("BatchNormalization", "InstanceNormalization")
_MAX_FOLLOWERS = 32  # far more than any activation needs; keeps the search linear on long elementwise chains


def nodes_up_to_pool(source: Value, rank: int, pool_ops: Sequence[str]) -> list[Node] | None:
    """The channelwise nodes that follow a value, in order, and last the one pool that they lead to."""
    reached: dict[Node, None] = {}
    escapes: list[Value] = []
    pending = [source]
    while pending:
        value = pending.pop()
        for reader in value.readers:
            is_local = reader.graph is source.graph
            if not is_local or not (reader.op in pool_ops or is_channelwise(reader, rank)):
                escapes.append(value)
            elif reader not in reached:
                reached[reader] = None
                pending += [] if reader.op in pool_ops else [reader.output]
        if len(reached) > _MAX_FOLLOWERS:
            return None
    pools = [node for node in reached if node.op in pool_ops]
    if not pools:
        return None
    if escapes:
        fork = escapes[0]
        while fork is not source and len(fork.uses) == 1 and fork.producer is not None:  # the end of a side branch
            fork = next(each for each in fork.producer.reads() if each is source or each.producer in reached)
        raise read_elsewhere(fork)
    require(len(pools) == 1, "its result goes to more than one pool")
    require(not any(value.uses for value in pools[0].outputs[1:]), "the pool's Indices are used")
    return [*(node for node in sorted_nodes(reached) if node is not pools[0]), pools[0]]


def read_elsewhere(value: Value) -> Refusal:
    return Refusal(f"'{value.name}' is also " + ("a graph output" if value.is_output else "read elsewhere"))


def copy_for_channels(
    patch: Patch, nodes: Sequence[Node], whole: Value, part: Value, channels: range, suffix: str
) -> Value:
    """Copy channelwise nodes and pools that start from `whole`, to start from `part`, which holds these channels."""
    parts = {whole: part}
    for node in nodes:
        inputs = [value and (parts.get(value) or _parameter(patch, node, value, channels)) for value in node.inputs]
        parts[node.output] = patch.copy(node, inputs, node.label + suffix).output
    return parts[nodes[-1].output]


def _parameter(patch: Patch, node: Node, value: Value, channels: range) -> Value:
    """What these channels need of a node's parameter: all of one that is the same for every channel."""
    if node.op in _NORMALIZATIONS:
        return _part_of_constant(patch, value, channels, 0)
    if node.op not in BROADCASTING:
        return value
    shape = constant_tensor(value).shape if value.shape is None else value.shape
    axis = len(shape) - (node.output.rank or 0) + 1
    return value if axis < 0 or shape[axis] == 1 else _part_of_constant(patch, value, channels, axis)


def parameter_shape(value: Value) -> tuple[int, ...]:
    """The shape of weights that can be sliced: a constant, or a ConstantOfShape, which folding would only enlarge."""
    if value.made_by("ConstantOfShape") and (shape := value.static_shape) is not None:
        return shape
    return constant_tensor(value).shape


def _part_of_constant(patch: Patch, value: Value, channels: range, axis: int) -> Value:
    if fill := value.made_by("ConstantOfShape"):
        shape = np.array(parameter_shape(value), np.int64)
        shape[axis] = len(channels)
        return patch.copy(fill, [shape]).output
    tensor = constant_tensor(value)
    return patch.derived(
        ("channels", value, channels, axis),
        lambda: np.take(tensor.array(), channels, axis) if axis else tensor.rows(channels.start, channels.stop),
    )


def conv_for_channels(patch: Patch, conv: Node, source: Value, channels: range, group: int, suffix: str) -> Value:
    """Some output channels of a Conv. `source` holds the input channels of the `group` groups that they are in."""
    parameters = [_part_of_constant(patch, value, channels, 0) for value in conv.inputs[1:] if value]
    return patch.copy(conv, [source, *parameters], conv.label + suffix, group=group).output
