"""Rules of fold-control-flow for sequences and optionals whose structure is known."""

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_array, fixed_dims, known_integer, known_shape
from optimizer.rewrite import Patch, Refusal, require, rule

_POSITION_INPUT = {"SequenceAt": 1, "SequenceErase": 1, "SequenceInsert": 2}
_MAX_EDITS = 1000  # each reader retraces the edits of its sequence
_MAX_SPARE_ITEMS = 32  # how many items may get a name or a node of their own without replacing one


def _items(sequence: Value) -> list[Value] | None:
    """The tensors in a sequence that is built from single tensors at known positions."""
    edits = []
    while edit := sequence.made_by("SequenceErase", "SequenceInsert"):
        edits.append(edit)
        require(len(edits) <= _MAX_EDITS, f"its sequence is built in more than {_MAX_EDITS} steps")
        sequence = edit.input()
    source = sequence.made_by("SequenceConstruct", "SequenceEmpty")
    if source is None:
        return None
    items = source.reads()
    for edit in reversed(edits):
        if edit.op == "SequenceInsert":
            items.insert(_position(edit, len(items), last=len(items)), edit.input(1))
        else:
            del items[_position(edit, len(items), last=len(items) - 1)]
    return items


def _position(node: Node, length: int, last: int) -> int:
    given = node.optional_input(_POSITION_INPUT[node.op])
    position = last if given is None else known_integer(given)
    if position is None:
        raise Refusal(f"the position that '{node.label}' takes is not constant")
    require(-length <= position <= last, f"the position that '{node.label}' takes is outside its sequence")
    return position


@rule("SequenceAt")
def pick_sequence_item(node: Node) -> Patch | None:
    """SequenceAt([a, b, ...], 1) = b."""
    items = _items(node.input())
    if items is None:
        return None
    return Patch(node).replace(node.output, items[_position(node, len(items), last=len(items) - 1)])


@rule("SequenceLength")
def count_sequence_items(node: Node) -> Patch | None:
    """SequenceLength([a, b]) = 2."""
    items = _items(node.input())
    return None if items is None else Patch(node).replace(node.output, np.array(len(items), np.int64))


@rule("ConcatFromSequence")
def concat_sequence_items(node: Node) -> Patch | None:
    """ConcatFromSequence([a, b]) = Concat(a, b), of unsqueezed items if the axis is new."""
    items = _items(node.input())
    if not items:
        return None
    patch, axis = Patch(node), node.attr("axis")
    if node.attr("new_axis"):
        require(len(items) <= _MAX_SPARE_ITEMS, f"stacking its {len(items)} items would take a node for each")
        shapes = [item.shape for item in items if item.shape is not None]
        sizes_by_axis = ({size for size in sizes if isinstance(size, int)} for sizes in zip(*shapes, strict=False))
        require(all(len(sizes) < 2 for sizes in sizes_by_axis), "its items differ in shape")
        axes = patch.constant([axis], TensorProto.INT64) if node.opset >= 13 else [axis]
        items = [patch.op("Unsqueeze", item, axes=axes) for item in items]
    return patch.replace(node.output, patch.op("Concat", *items, axis=axis))


@rule("SplitToSequence")
def split_to_known_sequence(node: Node) -> Patch | None:
    """SplitToSequence(x) = the sequence of Split(x), where the rules above then remove the sequence."""
    readers = node.output.readers
    if not readers or not all(map(_is_resolvable, readers)):
        return None
    sizes = _piece_sizes(node, most=2 * len(readers) + _MAX_SPARE_ITEMS)
    patch, axis = Patch(node), node.attr("axis")
    pieces = patch.node("Split", node.input(), outputs=len(sizes), axis=axis, split=sizes).outputs
    if node.optional_input(1) is None and not node.attr("keepdims"):
        pieces = [patch.op("Squeeze", piece, axes=[axis]) for piece in pieces]
    return patch.replace(node.output, patch.op("SequenceConstruct", *pieces))


def _is_resolvable(reader: Node) -> bool:
    if reader.op not in _POSITION_INPUT:
        return reader.op in ("ConcatFromSequence", "SequenceLength")
    position = reader.optional_input(_POSITION_INPUT[reader.op])
    return position is None or known_integer(position) is not None


def _piece_sizes(node: Node, most: int) -> list[int]:
    split = node.optional_input(1)
    given = np.array(1) if split is None else constant_array(split)
    require(given.ndim < 2, "its sizes are not a list")
    if given.ndim:
        require(0 < given.size <= most, f"it makes {given.size} pieces, and few are used")
        return [int(size) for size in given]
    require(split is None or node.attr("keepdims"), "runtimes disagree on keepdims=0 with a size for the pieces")
    [length] = fixed_dims([known_shape(node.input())[node.attr("axis")]], "the number of pieces is dynamic")
    step = int(given)
    require(0 < length <= most * step, f"it cuts {length} elements into pieces of {step}, and few are used")
    return [min(step, length - start) for start in range(0, length, step)]


def _is_plain(value: Value) -> bool:
    """Whether the value is known to be a tensor or a sequence, and so not an optional."""
    return bool(value.dtype) if value.container is None else value.container.HasField("sequence_type")


@rule("OptionalHasElement")
def decide_optional(node: Node) -> Patch | None:
    """OptionalHasElement(Optional(x)) = true, and OptionalHasElement(Optional()) = false."""
    content = node.optional_input(0)
    if content is not None and (wrapper := content.made_by("Optional")):
        content = wrapper.optional_input(0)
    elif content is not None and not _is_plain(content):
        return None
    return Patch(node).replace(node.output, np.array(content is not None))


@rule("OptionalGetElement")
def unwrap_optional(node: Node) -> Patch | None:
    """OptionalGetElement(Optional(x)) = x."""
    given = node.input()
    wrapper = given.made_by("Optional")
    content = wrapper.optional_input(0) if wrapper else given if _is_plain(given) else None
    return None if content is None else Patch(node).replace(node.output, content)
