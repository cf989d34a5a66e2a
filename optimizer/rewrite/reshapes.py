"""Giving a value another shape in a patch, rightly at every dynamic size."""

from contextlib import suppress

from optimizer.graph import Node, Refusal, Shape, Value, require
from optimizer.graph.dims import bounds
from optimizer.graph.operands import operand
from optimizer.graph.tensor import is_float
from optimizer.ops.arguments import reshape_target
from optimizer.ops.traits import has_common_type
from optimizer.rewrite.patch import Patch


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
    own = patch.claimed_shapes.get(source, source.shape)
    if shape is not None and own == shape:
        return source
    require(has_common_type(source), "runtimes have few ops for its type")
    new_axes = inserted_axes(own, shape) if own is not None and shape is not None else None
    if new_axes and (len(new_axes) == 1 or not is_float(source.dtype)):
        return patch.op("Unsqueeze", source, axes=new_axes)
    if own is not None and shape is not None and (axes := inserted_axes(shape, own)):
        return patch.op("Squeeze", source, axes=axes)
    if like is not None and like.op == "Reshape" and _target_suits(like, source):
        return patch.copy(like, [source, *like.inputs[1:]]).output
    if shape is not None:
        with suppress(Refusal):
            target = reshape_target(own, shape, patch.graph)
            if 0 not in target or -1 not in target:  # one with both suits no other input, which blocks later merges
                return patch.op("Reshape", source, shape=target)
    if new_axes:  # only now, since OpenCV 4 takes only one in a tensor that it computes
        return patch.op("Unsqueeze", source, axes=new_axes)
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
