"""The ops that regroup, repeat or create elements."""

import math
from collections import Counter
from collections.abc import Sequence

from onnx import TensorProto

from optimizer.graph import Refusal, require
from optimizer.graph.dims import Dim, Expr, Shape, cancelled, exact_quotient, unknown, unknown_shape
from optimizer.graph.ir import Node, Value
from optimizer.graph.operands import fixed_shape, known_shape
from optimizer.graph.refusal import Contradiction
from optimizer.ops.arguments import checked_axis, permutation
from optimizer.ops.cuts import Cut, Tile, along
from optimizer.ops.elements import dims_operand, elements, floats, named_elements, numbers_operand
from optimizer.ops.equalities import broadcast_shapes, note_equal_products
from optimizer.ops.floors import are_positive, is_certain_to_run, larger, note_floor, ordered
from optimizer.ops.registry import Op, register


def _reshape(node: Node) -> Shape | None:
    target, source = dims_operand(node, "shape"), node.input().shape
    if target is None:
        return None
    is_filled = source is not None and are_positive(node.graph, source)
    dims = [_reshaped_dim(node, target, axis) for axis in range(len(target))]
    open_axes = [axis for axis, dim in enumerate(dims) if dim is None]
    others = [dim for dim in dims if dim is not None]
    if is_filled or (-1 in target and not node.attrs.get("allowzero")):
        for dim in others:
            note_floor(node, dim, 1)
    if source is not None and len(open_axes) <= 1:
        given, wanted = ([dim for dim in each if isinstance(dim, Expr)] for each in (source, others))
        if (not given or 0 in source) and _cannot_hold(math.prod(source), math.prod(others), bool(open_axes)):
            raise Contradiction(f"{list(source)} cannot be reshaped to {list(target)}")
        if not open_axes:
            if given != wanted:
                note_equal_products(node, source, others)
        elif 0 not in others and _settle_the_rest(node, others, target[open_axes[0]] == -1):
            dims[open_axes[0]] = rest = _remaining_size(node, source, others)
            if is_filled:
                note_floor(node, rest, 1)
    return tuple(unknown() if dim is None else dim for dim in dims)


def _settle_the_rest(node: Node, others: Sequence[Dim], is_inferred: bool) -> bool:
    """Whether the input's size divided by these gives the open axis."""
    doubtful = [dim for dim in others if not ordered(node.graph, 1, dim)]
    if not doubtful or not is_inferred:
        return not doubtful
    # Without allowzero, -1 beside a 0 fails. With it, onnxruntime leaves the axes of size 0 out of the division.
    if not node.attrs.get("allowzero"):
        return True
    given, wanted = Counter(node.input().shape), Counter(doubtful)
    return wanted <= given and 0 not in given and are_positive(node.graph, given - wanted)


def _cannot_hold(total: Dim, known: Dim, has_open_axis: bool) -> bool:
    if not (isinstance(total, int) and isinstance(known, int)):
        return False
    return bool(known and total % known) if has_open_axis else total != known


def _remaining_size(node: Node, source: Shape, others: Sequence[Dim]) -> Dim:
    """Cancels equal sizes first, which keeps the products small."""
    total, divisor = map(math.prod, cancelled(source, others))
    size = total // divisor
    if isinstance(divisor, Expr) and exact_quotient(total, divisor) is None and is_certain_to_run(node):
        node.graph.demands.whole_quotients.add(size)
    return size


def _reshaped_dim(node: Node, target: Shape, axis: int) -> Dim | None:
    """The size that one item of the target gives, where 0 copies the input's size. None if the rest settles it."""
    item, source = target[axis], node.input().shape
    if node.attrs.get("allowzero"):
        return item if ordered(node.graph, 0, item) else None
    copied = source[axis] if source is not None and axis < len(source) else None
    if item == 0:
        return copied
    if item == copied or ordered(node.graph, 1, item):
        return item
    if source is None or not ordered(node.graph, 0, item):
        return None
    if copied is None:
        note_floor(node, item, 1)
        return item
    # Where the item is 0, so is the size that it would copy.
    if exact_quotient(copied, item) is not None or (isinstance(times := exact_quotient(item, copied), int) and times):
        return item
    # An item of 0 then asks for a full result from an empty input, which fails unless a second size is 0 as well.
    empties_input = exact_quotient(math.prod(source), item) is not None
    return item if empties_input and are_positive(node.graph, [*target[:axis], *target[axis + 1 :]]) else None


def _flatten(node: Node) -> Shape | None:
    shape, axis = node.input().shape, node.attr("axis")
    return unknown_shape(2) if shape is None else (math.prod(shape[:axis]), math.prod(shape[axis:]))


def _squeeze(node: Node) -> Shape | None:
    shape, axes = known_shape(node.input()), numbers_operand(node, "axes")
    if not axes:
        if any(isinstance(dim, Expr) and not ordered(node.graph, 2, dim) for dim in shape):
            return None
        # Runtimes disagree on whether an empty list means every axis or none.
        return None if axes is not None and 1 in shape else tuple(dim for dim in shape if dim != 1)
    dropped = {checked_axis(axis, len(shape)) for axis in axes}
    if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in dropped):
        raise Contradiction(f"axes {list(axes)} of {list(shape)} cannot be squeezed")
    return tuple(dim for axis, dim in enumerate(shape) if axis not in dropped)


def _unsqueeze(node: Node) -> Shape | None:
    shape, axes = list(known_shape(node.input())), dims_operand(node, "axes") or ()
    rank = len(shape) + len(axes)
    added = {checked_axis(axis, rank) for axis in axes if isinstance(axis, int)}
    if len(added) != len(axes):
        return unknown_shape(rank)
    for axis in sorted(added):
        shape.insert(axis, 1)
    return tuple(shape)


def _cut_reshape(node: Node, axis: int) -> Cut:
    before, after = fixed_shape(node.input()), fixed_shape(node.output)
    outer = math.prod(after[:axis])
    kept = [each for each, size in enumerate(before) if size == after[axis] and math.prod(before[:each]) == outer]
    require(kept, "it merges or divides that axis")

    def build(tile: Tile) -> list[Value]:
        assert tile.inputs[0] is not None
        return [tile.builder.op("Reshape", tile.inputs[0], shape=[*after[:axis], tile.rows.length, *after[axis + 1 :]])]

    return along(node, axis, kept[0])._replace(build=build, keeps_op=False)


def _transpose(node: Node) -> Shape | None:
    shape, perm = node.input().shape, permutation(node)
    if shape is None:
        return unknown_shape(len(perm))
    if len(perm) != len(shape):
        raise Contradiction(f"{list(perm)} is no order for the axes of {list(shape)}")
    return tuple(shape[axis] for axis in perm)


def _given_sizes(node: Node, value: Value) -> Shape:
    """The elements of an input that holds sizes."""
    items = named_elements(value)
    if items is None:
        raise Refusal("the rank is unknown")
    return tuple(larger(node.graph, item, 0) for item in items)


def _expand(node: Node) -> Shape:
    return broadcast_shapes(known_shape(node.input()), _given_sizes(node, node.input(1)))


def _tile(node: Node) -> Shape | None:
    if node.opset < 6:
        return None
    shape, repeats = node.input().shape, named_elements(node.input(1))
    if shape is None or repeats is None:
        return unknown_shape(node.input().rank if repeats is None else len(repeats))
    return tuple(dim * count for dim, count in zip(shape, _given_sizes(node, node.input(1)), strict=True))


def _range(node: Node) -> Shape:
    start, limit, delta = (named_elements(value) for value in node.reads())
    if start and limit and delta and isinstance(step := delta[0], int) and step:
        distance = limit[0] - start[0] if step > 0 else start[0] - limit[0]
        return (larger(node.graph, (distance + abs(step) - 1) // abs(step), 0),)
    given = [array.item() for value in node.reads() if (array := floats(value)) is not None]
    if len(given) == 3 and given[2]:
        length = (given[1] - given[0]) / given[2]
        # Close to a whole number, the length depends on the precision that a runtime divides in.
        if all(number.is_integer() and abs(number) < 2**22 for number in given) or (
            abs(length - round(length)) > 1e-5 * max(abs(given[0] / given[2]), abs(length), 1)
        ):
            return (max(math.ceil(length), 0),)
    return (unknown(),)


def _shape(node: Node) -> Shape:
    shape = node.input().shape
    return (unknown(),) if shape is None else (len(shape[node.attrs.get("start") : node.attrs.get("end")]),)


def _one_hot(node: Node) -> Shape:
    shape, depth = known_shape(node.input()), elements(node.input(1))
    if depth is None and (array := floats(node.input(1))) is not None:
        depth = (int(array.item()),)
    axis = checked_axis(node.attr("axis"), len(shape) + 1)
    return (*shape[:axis], larger(node.graph, depth[0], 0) if depth else unknown(), *shape[axis:])


def _filler_dtype(node: Node) -> int:
    return int(node.attrs["value"].dtype) if "value" in node.attrs else TensorProto.FLOAT


register("Reshape", Op(_reshape, cut=_cut_reshape))
register("Flatten", Op(_flatten, cut=_cut_reshape))
register("Squeeze", Op(_squeeze, cut=_cut_reshape))
register("Unsqueeze", Op(_unsqueeze, cut=_cut_reshape))
register("Transpose", Op(_transpose, cut=lambda node, axis: along(node, axis, permutation(node)[axis])))
register("Expand", Op(_expand))
register("ConstantOfShape", Op(lambda node: _given_sizes(node, node.input()), _filler_dtype))
register("Tile", Op(_tile))
register("Range", Op(_range))
register("Shape", Op(_shape))
register("Size", Op(lambda node: ()))
register("OneHot", Op(_one_hot))
