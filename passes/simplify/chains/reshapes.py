"""Chains of Reshape, Flatten, Squeeze and Unsqueeze."""

from optimizer.graph import Node, Value
from optimizer.graph.operands import operand
from optimizer.ops.traits import BROADCASTING, RESHAPES, UNARY
from optimizer.rewrite import Patch, rule
from optimizer.rewrite.reshapes import reshape_to

from ..facts import has_constant_operands, private_producer
from .relabel import copy_with_axes

_MAX_STEPS = 16  # keeps the search linear on long elementwise chains


@rule(*RESHAPES)
def merge_reshapes(node: Node) -> Patch | None:
    """Reshape(Reshape(x)) = Reshape(x), and so for Flatten, Squeeze and Unsqueeze."""
    inner = node.input(0).made_by(*RESHAPES)
    if inner is None:
        return None
    patch, source = Patch(node), inner.input(0)
    if (inner.op, node.op) == ("Unsqueeze", "Squeeze") and operand(inner, "axes") == operand(node, "axes"):
        return patch.replace(node.output, source)
    inner_stays = inner.output.only_reader is not node and _is_shared_by_others(inner.output)
    if inner_stays and source.shape != node.output.shape:
        return None
    return patch.replace(node.output, reshape_to(patch, source, node.output.shape, node))


def _is_shared_by_others(value: Value) -> bool:
    """Whether the value would stay even if every reshape that reads it went around it."""
    return len(value.uses) > _MAX_STEPS or any(reader.op not in RESHAPES for reader in value.readers)


@rule(*RESHAPES)
def sink_reshape(node: Node) -> Patch | None:
    """Reshape(f(Reshape(x))) = Reshape(f(x)) for elementwise f with scalar parameters."""
    steps: list[Node] = []
    value, reader = node.input(0), node
    while len(steps) < _MAX_STEPS and (step := value.producer) and value.only_reader is reader:
        if (data := _only_data_input(step)) is None:
            break
        steps.append(step)
        value, reader = data, step
    first = value.made_by(*RESHAPES)
    if not steps or first is None:
        return None
    if value.only_reader is not reader and (node.output.shape is None or first.input(0).shape != node.output.shape):
        return None
    patch, result = Patch(node), first.input(0)
    for step in reversed(steps):
        inputs = [result if each is value else each and _as_scalar(patch, each) for each in step.inputs]
        value, result = step.output, patch.copy(step, inputs).output
    return patch.replace(node.output, reshape_to(patch, result, node.output.shape, node))


def _only_data_input(node: Node) -> Value | None:
    if node.op in UNARY:
        return node.input(0)
    if node.op not in BROADCASTING or node.opset < 7:
        return None
    data = {value: None for value in node.inputs if value and (value.const is None or value.const.size != 1)}
    return next(iter(data)) if len(data) == 1 and (node.op != "PRelu" or node.input(0) in data) else None


def _as_scalar(patch: Patch, value: Value) -> Value:
    return patch.constant(value.const.reshaped(())) if value.const is not None and value.shape else value


@rule(*RESHAPES)
def sink_unit_axes(node: Node) -> Patch | None:
    """Unsqueeze(f(Squeeze(x))) = f(x) for a Pad or Slice f, and so for other changes of axes of size 1."""
    step = private_producer(node, 0, "Pad", "Slice")
    first = step.input(0).made_by(*RESHAPES) if step and has_constant_operands(step) else None
    if step is None or first is None:
        return None
    source = first.input(0)
    before, inner, changed, after = source.shape, first.output.shape, step.output.shape, node.output.shape
    if before is None or inner is None or changed is None or after is None:
        return None
    inner_axes, outer_axes = ([axis for axis, dim in enumerate(shape) if dim != 1] for shape in (inner, before))
    if [inner[axis] for axis in inner_axes] != [before[axis] for axis in outer_axes]:
        return None
    axes = dict(zip(inner_axes, outer_axes, strict=True))
    sizes = {outer_axis: changed[inner_axis] for inner_axis, outer_axis in axes.items()}
    if tuple(sizes.get(axis, 1) for axis in range(len(before))) != after:
        return None
    patch = Patch(node)
    return patch.replace(node.output, copy_with_axes(patch, step, [source], axes, len(before))[0])
