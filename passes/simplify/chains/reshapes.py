"""Chains of Reshape, Flatten, Squeeze and Unsqueeze."""

from contextlib import suppress

from optimizer.graph import Node, Shape, Value
from optimizer.graph.dims import bounds
from optimizer.graph.operands import operand
from optimizer.ops.arguments import reshape_target
from optimizer.ops.traits import BROADCASTING, RESHAPES, UNARY
from optimizer.rewrite import Patch, Refusal, require, rule
from passes.simplify.chains.relabel import copy_with_axes
from passes.simplify.facts import has_common_type, has_constant_operands, private_producer

_MAX_STEPS = 16  # keeps the search linear on long elementwise chains


def inserted_axes(short: Shape, long: Shape) -> list[int] | None:
    """Where to insert axes of size 1 into `short` to get `long`, if that is enough."""
    axes, matched = [], 0
    for axis, dim in enumerate(long):
        if matched < len(short) and dim == short[matched]:
            matched += 1
        elif dim == 1:
            axes.append(axis)
        else:
            return None
    return axes if matched == len(short) else None


def reshape_to(patch: Patch, source: Value, shape: Shape | None, like: Node | None = None) -> Value:
    """`source` under another shape, in at most one node that is right for empty tensors too.

    `like` is a node that gives that shape, and whose target may be reused.
    """
    if shape is not None and source.shape == shape:
        return source
    require(has_common_type(source), "runtimes have few ops for its type")
    if source.shape is not None and shape is not None:
        if axes := inserted_axes(source.shape, shape):
            return patch.op("Unsqueeze", source, axes=axes)
        if axes := inserted_axes(shape, source.shape):
            return patch.op("Squeeze", source, axes=axes)
    if like is not None and like.op == "Reshape" and _target_suits(like, source):
        return patch.copy(like, [source, *like.inputs[1:]]).output
    if shape is not None:
        with suppress(Refusal):
            target = reshape_target(source.shape, shape, patch.graph)
            if 0 not in target or -1 not in target:  # one with both suits no other input, which blocks later merges
                return patch.op("Reshape", source, shape=target)
    if like is not None and like.op == "Reshape" and like.opset >= 14 and _spells_out_result(like):
        return patch.copy(like, [source, like.input(1)], allowzero=1).output
    raise Refusal("no single Reshape is known to give its shape at every input size")


def _target_entries(reshape: Node) -> Shape | None:
    if reshape.opset < 5 or reshape.input(1).const is not None:
        return tuple(operand(reshape, "shape"))
    return reshape.input(1).data


def _target_suits(reshape: Node, source: Value) -> bool:
    """Whether the target means the same for `source`: an entry that may be 0 copies a size from the input."""
    if reshape.attr("allowzero"):
        return True
    entries, old, new = _target_entries(reshape), reshape.input(0).shape or (), source.shape or ()
    return entries is not None and all(
        entry == -1 or bounds(entry)[0] > 0 or (axis < min(len(old), len(new)) and old[axis] == new[axis])
        for axis, entry in enumerate(entries)
    )


def _spells_out_result(reshape: Node) -> bool:
    return reshape.output.shape is not None and _target_entries(reshape) == reshape.output.shape


@rule(*RESHAPES)
def merge_reshapes(node: Node) -> Patch | None:
    """Reshape(Reshape(x)) = Reshape(x), and so for Flatten, Squeeze and Unsqueeze."""
    inner = node.input(0).made_by(*RESHAPES)
    if inner is None:
        return None
    patch, source = Patch(node), inner.input(0)
    if (inner.op, node.op) == ("Unsqueeze", "Squeeze") and operand(inner, "axes") == operand(node, "axes"):
        return patch.replace(node.output, source)
    if (
        inner.output.only_reader is not node
        and _is_shared_by_others(inner.output)
        and source.shape != node.output.shape
    ):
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
    if before is None or inner is None or changed is None or after is None or len(before) != len(after):
        return None
    inner_axes, outer_axes = ([axis for axis, dim in enumerate(shape) if dim != 1] for shape in (inner, before))
    if [inner[axis] for axis in inner_axes] != [before[axis] for axis in outer_axes]:
        return None
    axes = dict(zip(inner_axes, outer_axes, strict=True))
    expected = list(before)
    for inner_axis, outer_axis in axes.items():
        expected[outer_axis] = changed[inner_axis]
    if tuple(expected) != after:
        return None
    patch = Patch(node)
    return patch.replace(node.output, copy_with_axes(patch, step, [source], axes, len(before))[0])
